"""Text for people: names made safe, numbers made short, tables and bars."""

import sys
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from ringfeed_shared.sizes import format_size

ERASE_LINE = "\r\x1b[K"
_BAR_CELLS = 12


def plain(text: str) -> str:
    """`text` on one line, with every control or invisible character spelled out."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def shorten(text: str, most: int) -> str:
    """Cut from the middle: names tend to differ at their ends."""
    return text if len(text) <= most else f"{text[: (most - 1) // 2]}…{text[-(most // 2) :]}"


def bar(done: float, total: float) -> str:
    full = round(_BAR_CELLS * min(max(done / total, 0), 1)) if total else 0
    return "█" * full + "░" * (_BAR_CELLS - full)


def format_rate(rate: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if rate >= size:
            return f"{rate / size:.1f}{suffix}"
    return f"{rate:.0f}" if rate >= 10 else f"{rate:.2g}"


def table(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> list[str]:
    """Lines with aligned columns. `right` holds the numbers of the columns that are aligned to the right."""
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [max(map(_cells_wide, column)) for column in zip(*cells, strict=True)]

    def padded(column: int, cell: str) -> str:
        gap = " " * (widths[column] - _cells_wide(cell))
        return gap + cell if column in right else cell + gap

    return ["  ".join(padded(*each) for each in enumerate(row)).rstrip() for row in cells]


def _cells_wide(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text if not unicodedata.combining(c))


def show_progress(task: str, done: int, total: int) -> None:
    """A `progress.Reporter`. The line is gone when the task is done."""
    _note(f"{task} {bar(done, total)} {format_size(done)} of {format_size(total)}" if done < total else "")


@contextmanager
def passing_note(text: str) -> Iterator[None]:
    _note(f"{text}... ")
    try:
        yield
    finally:
        _note("")


def _note(text: str) -> None:
    """Replace the terminal's last line."""
    if sys.stderr.isatty():
        print(ERASE_LINE, plain(text), sep="", end="", file=sys.stderr, flush=True)
