"""Text files, read a piece at a time."""

import codecs
import io
import re
from collections.abc import Iterator, Sequence

from ringfeed_shared import progress
from ringfeed_shared.datasets.files import Paths, SourceFile, list_split_files
from ringfeed_shared.errors import DatasetError

TEXT_SUFFIXES = (".txt", ".text", ".md")
_PIECE_CHARACTERS = 2**16  # The words of a piece stay in the cache while they are looked up.


def text_files(path: Paths) -> list[SourceFile]:
    return list(map(SourceFile, list_split_files(path, TEXT_SUFFIXES)))


def read_corpus(
    files: Sequence[SourceFile], encoding: str | None, boundary: re.Pattern[str], task: str
) -> Iterator[tuple[int, str]]:
    """The text, with "\\n" for line ends, in pieces cut at `boundary`, each with the number of its file."""
    codec = _codec(encoding)
    done, total = 0, sum(file.size for file in files)
    for number, file in enumerate(files):
        with file.open() as stream, io.TextIOWrapper(stream, codec) as text:
            held: list[str] = []
            try:
                while block := text.read(_PIECE_CHARACTERS):
                    if held and (cut := boundary.search(block)):
                        yield number, "".join([*held, block[: cut.start()]])
                        held, block = [], block[cut.start() :]
                        progress.report(task, min(done + stream.tell(), total - 1), total)
                    held.append(block)
            except UnicodeError as error:
                raise DatasetError(
                    f"{file.path} is not {encoding or 'UTF-8'} text ({getattr(error, 'reason', error)}). "
                    'Give its encoding, such as encoding="cp1252" or encoding="utf-16".'
                ) from None
            yield number, "".join(held)
        done += file.size
    progress.report(task, total, total)


def _codec(encoding: str | None) -> str:
    try:
        name = codecs.lookup(encoding or "utf-8").name
        "".encode(name)  # Refuses the codecs that are not for text.
    except LookupError:
        raise DatasetError(f"encoding={encoding!r} is not a text encoding that Python knows.") from None
    return "utf-8-sig" if name == "utf-8" else name
