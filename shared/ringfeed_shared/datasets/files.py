"""Source files: finding them, opening them read-only, and noticing when they change."""

import glob
import os
import re
import stat
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ringfeed_shared.datasets.base import Dataset
from ringfeed_shared.errors import DatasetChangedError, DatasetError, SourceNotFoundError
from ringfeed_shared.hashing import digest
from ringfeed_shared.memory import Bytes, Mapping
from ringfeed_shared.permutation import Indices
from ringfeed_shared.schema import Column

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]  # Files, folders or glob patterns.

# Saved states hold fingerprints, so these never change.
_SAMPLED_ROWS = range(4, 257)
_SAMPLED_BYTES = 2**20

_HELD_OUT = re.compile(r"(?<![a-z])(val|valid|validation|dev|test)(?![a-z])", re.IGNORECASE)


def absolute(path: PathLike) -> str:
    """`path` in a form that survives a change of the working folder. Links are not followed."""
    return str(Path(os.path.expanduser(path)).absolute())


def as_folder(paths: Paths) -> str | None:
    """The absolute path, if `paths` names one folder."""
    return (
        absolute(paths) if isinstance(paths, str | os.PathLike) and os.path.isdir(absolute(paths)) else None
    )


@contextmanager
def reading(path: PathLike) -> Iterator[None]:
    """Turn a failure to read `path` into one line that names it."""
    try:
        yield
    except DatasetError:
        raise
    except (FileNotFoundError, NotADirectoryError):
        raise SourceNotFoundError(f"{path} does not exist.") from None
    except OSError as error:
        raise DatasetError(f"Cannot read {path}: {error.strerror or error}.") from None


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    # Not the change time: chmod and a new hard link move it, and leave the content alone.
    return status.st_ino, status.st_size, status.st_mtime_ns


class SourceFile:
    """A file as it was when first seen. It holds no descriptor."""

    __slots__ = ("_stamp", "path", "size")

    def __init__(self, path: PathLike) -> None:
        self.path = absolute(path)
        with reading(self.path):
            status = os.stat(self.path)
        if not stat.S_ISREG(status.st_mode):
            raise DatasetError(f"{self.path} is not a regular file.")
        self.size = status.st_size
        self._stamp = _stamp(status)

    def check(self) -> None:
        try:
            if _stamp(os.stat(self.path)) == self._stamp:
                return
            change = "rewritten, replaced or truncated"
        except (FileNotFoundError, NotADirectoryError):
            change = "moved or deleted"
        raise DatasetChangedError(f"{self.path} was {change} while in use. Open the dataset again.")

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """The file for reading, checked before and after."""
        with watching([self]), reading(self.path), open(self.path, "rb") as stream:
            yield stream

    def map(self) -> Bytes:
        """The whole file as a read-only array. Read it only inside `watching`."""
        with self.open() as stream:
            return Mapping(stream.fileno(), self.size).bytes()


@contextmanager
def watching(files: Collection[SourceFile]) -> Iterator[None]:
    """Check `files` before a read, since a truncated mapping is a SIGBUS, and after, since it may be torn."""
    for file in files:
        file.check()
    try:
        yield
    finally:  # Also after an error, of which the change would be the real cause.
        for file in files:
            file.check()


def is_hidden(name: str) -> bool:
    """True for what file managers and archivers leave behind, such as `.DS_Store` and `._data.npy`."""
    return name.startswith(".") or name == "__MACOSX"


def natural_key(name: str) -> tuple[list[str | int], str]:
    """Sorts `part_2` before `part_10`, whatever the locale."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"([0-9]+)", name))], name


def folder_files(folder: str, suffixes: tuple[str, ...] = ("",), *, recursive: bool = False) -> list[str]:
    """The files of `folder` that end, in any letter case, in one of `suffixes`, in natural order."""
    with reading(folder), os.scandir(folder) as scan:
        entries = sorted((e for e in scan if not is_hidden(e.name)), key=lambda e: natural_key(e.name))
    found = []
    for entry in entries:
        if entry.is_dir():
            found += folder_files(entry.path, suffixes, recursive=True) if recursive else []
        elif entry.name.lower().endswith(suffixes):
            found.append(entry.path)
    return found


def list_files(paths: Paths, suffixes: tuple[str, ...] = ("",), *, recursive: bool = False) -> list[str]:
    """The absolute paths of the files that `paths` names: at least one. `suffixes` filters folders only."""
    if not isinstance(paths, str | os.PathLike):
        if not len(paths):
            raise DatasetError("The list of paths is empty.")
        return [file for path in paths for file in list_files(path, suffixes, recursive=recursive)]
    path = absolute(paths)
    if os.path.isdir(path):
        if found := folder_files(path, suffixes, recursive=recursive):
            return found
        raise DatasetError(f"The folder {path} has no {' or '.join(f'*{end}' for end in suffixes)} files.")
    if os.path.exists(path):  # A name may hold the characters of a pattern.
        return [path]
    pattern = os.path.expanduser(paths)
    matches = filter(os.path.isfile, glob.glob(pattern, recursive=True))  # `*` passes over hidden names.
    if found := sorted(map(absolute, matches), key=natural_key):
        return found
    raise SourceNotFoundError(
        f"No file matches {path}." if glob.has_magic(pattern) else f"{path} does not exist."
    )


def list_split_files(paths: Paths, suffixes: tuple[str, ...]) -> list[str]:
    """As `list_files`, for files that are joined: a folder that mixes training and held-out data is refused."""
    files = list_files(paths, suffixes)
    if folder := as_folder(paths):
        names = [os.path.basename(file) for file in files]
        held_out = [name for name in names if _HELD_OUT.search(name)]
        training = [name for name in names if "train" in name.lower() and name not in held_out]
        if held_out and training:
            raise DatasetError(
                f"{folder} holds both {training[0]} and {held_out[0]}. Name the files of one split."
            )
    return files


def sampled_digest(
    length: int, row_bytes: int, read: Callable[[Indices], Iterable[Column]], *options: Any
) -> str:
    """A digest of `options`, which are plain Python values, and of evenly spaced rows, given by `read`."""
    count = min(length, max(_SAMPLED_ROWS[0], min(_SAMPLED_ROWS[-1], _SAMPLED_BYTES // max(row_bytes, 1))))
    indices = np.array([n * (length - 1) // max(count - 1, 1) for n in range(count)], np.int64)
    return digest(ascii((length, options)).encode(), *map(_canonical_bytes, read(indices)))


def _canonical_bytes(column: Column) -> bytes:
    if isinstance(column, list):
        return ascii(column).encode()
    if column.dtype.names:  # Field by field, since padding holds anything.
        return b"".join(_canonical_bytes(column[name]) for name in column.dtype.names)
    return column.astype(column.dtype.newbyteorder("<")).tobytes()


class FileDataset(Dataset):
    """A dataset that is pickled as its arguments and public attributes, and opens its files again."""

    frozen = True

    def __init__(self, **arguments: Any) -> None:
        """`arguments` are the keywords that build the direct subclass again, with absolute paths."""
        self._arguments = arguments

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any], str]:
        public = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return self._arguments, public, self.fingerprint

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Any], str]) -> None:
        arguments, public, fingerprint = state
        built_in: Any = next(kind for kind in type(self).__mro__ if FileDataset in kind.__bases__)
        built_in.__init__(self, **arguments)
        if self.fingerprint != fingerprint:
            where = self.locate(0) if len(self) else arguments.get("path")
            raise DatasetChangedError(f"The data at {where} is not what this dataset was pickled with.")
        vars(self).update(public)
