"""Sizes in bytes, as people write them."""

import operator
import re
from fractions import Fraction

_PREFIXES = "KMGTP"
_SIZE = re.compile(rf"(\d+(?:\.\d+)?) *(?:([{_PREFIXES}])(iB?|B)?|B)?", re.IGNORECASE)


def parse_size(size: str | int) -> int:
    """Bytes, from a count or from text. "1GiB" and "1G" are 2**30; "1GB" is 10**9."""
    if not isinstance(size, str):
        size = str(operator.index(size))
    match = _SIZE.fullmatch(size.strip())
    if match is None:
        raise ValueError(f"{size!r} is not a size. Give a number of bytes, or text such as '512MiB'.")
    number, prefix, unit = match.groups(default="")
    base = 1000 if unit.upper() == "B" else 1024
    return int(Fraction(number) * base ** (_PREFIXES.index(prefix.upper()) + 1 if prefix else 0))


def format_size(size: int) -> str:
    """A count of bytes in the largest binary unit that fits: "1.5 GiB"."""
    power = min(max(int(size).bit_length() - 1, 0) // 10, len(_PREFIXES))
    return f"{round(size / 1024**power, 1):g} {_PREFIXES[power - 1] + 'i' if power else ''}B"
