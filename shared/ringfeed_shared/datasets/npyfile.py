"""The arrays of `.npy` and `.npz` files, mapped and never unpickled."""

import io
import struct
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy_format

from ringfeed_shared import progress
from ringfeed_shared.datasets.files import SourceFile, is_hidden, watching
from ringfeed_shared.datasets.spill import spill
from ringfeed_shared.errors import DatasetError
from ringfeed_shared.memory import Bytes
from ringfeed_shared.tensors import Array

_MAX_HEADER_BYTES = 2**20  # NumPy's own limit refuses a structured dtype of a few hundred fields.
_BLOCK_BYTES = 2**20
# A shuffled row in Fortran order costs a cache miss for each item, so such a file is rewritten in C order.
# Above this size, the wait and the disk space would be the greater surprise.
_REORDER_UP_TO_BYTES = 2**31


def load_npy(file: SourceFile) -> Array:
    data = file.map()
    with file.open() as stream:
        return _array(stream, data, file.path)


def npz_members(file: SourceFile) -> dict[str, Callable[[], Array]]:
    """A function for each array of the archive, which loads it."""
    with file.open() as stream, _archive(stream, file) as archive:
        members = [m for m in archive.infolist() if not any(map(is_hidden, m.filename.split("/")))]
    arrays = [member for member in members if member.filename.endswith(".npy")]
    if not arrays:
        raise DatasetError(f"{file.path} holds no arrays.")
    return {member.filename.removesuffix(".npy"): partial(_load_member, file, member) for member in arrays}


def _archive(stream: IO[bytes], file: SourceFile) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(stream)
    except zipfile.BadZipFile:
        raise DatasetError(f"{file.path} is truncated, or is not an .npz file.") from None


def _load_member(file: SourceFile, member: zipfile.ZipInfo) -> Array:
    name = f"{member.filename} in {file.path}"
    with file.open() as stream, _archive(stream, file) as archive:
        try:
            with archive.open(member) as content:
                if member.compress_type == zipfile.ZIP_STORED:
                    data = file.map()
                    # The local header is 30 bytes, and ends in the lengths of the two fields that follow it.
                    header = member.header_offset
                    start = header + 30 + sum(struct.unpack_from("<HH", data.data, header + 26))
                    return _array(content, data[start : start + member.file_size], name)
                data = spill(_unpacked(content, member.file_size, name), np.uint8)
                content.seek(0)
                return _array(content, data, name)
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise DatasetError(f"Cannot unpack {name}: {error}.") from None


def _unpacked(content: IO[bytes], size: int, name: str) -> Iterator[Array]:
    while block := content.read(_BLOCK_BYTES):
        yield np.frombuffer(block, np.uint8)
        progress.report(f"Unpacking {name}", content.tell(), size)


def _array(stream: IO[bytes], data: Bytes, name: str) -> Array:
    """The array in `data`, the bytes of an `.npy` file whose start `stream` is at."""
    try:
        shape, fortran_order, dtype = _header(stream)
    except (ValueError, SyntaxError, TokenError, struct.error):
        raise DatasetError(f"{name} is not an .npy file, or its header is cut short.") from None
    if dtype.hasobject:
        raise DatasetError(f"{name} holds pickled objects, which are never loaded. Save numbers or strings.")
    start, size = stream.tell(), prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or len(data) < start + size:
        raise DatasetError(
            f"{name} is truncated: {shape} of {dtype} needs {start + size:,} bytes, not {len(data):,}."
        )
    # As after repeated np.save calls on one open file, of which np.load would read only the first.
    if len(data) > start + size:
        raise DatasetError(
            f"{name} has {len(data) - start - size:,} bytes after its array. Save one array per file."
        )
    return np.ndarray(shape, dtype, data, start, order="F" if fortran_order else "C")


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    version = npy_format.read_magic(stream)
    if version not in ((1, 0), (2, 0), (3, 0)):
        raise ValueError(version)
    if version == (3, 0):  # Version 2 in UTF-8, with no public reader. The header is a literal, so escape it.
        (length,) = struct.unpack("<I", stream.read(4))
        escaped = stream.read(min(length, _MAX_HEADER_BYTES)).decode().encode("ascii", "backslashreplace")
        stream = io.BytesIO(struct.pack("<I", len(escaped)) + escaped)
    read: Any = npy_format.read_array_header_1_0 if version == (1, 0) else npy_format.read_array_header_2_0
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # About files from Python 2.
        header: tuple[tuple[int, ...], bool, np.dtype[Any]] = read(stream, max_header_size=_MAX_HEADER_BYTES)
    return header


def in_row_order(array: Array, file: SourceFile) -> Array:
    """`array`, or a C-ordered copy of it in a temporary file if it is in Fortran order."""
    if array.flags.c_contiguous or array.nbytes > _REORDER_UP_TO_BYTES:
        return array
    with watching([file]):
        return spill(_row_blocks(array, file.path), array.dtype).reshape(array.shape)


def _row_blocks(array: Array, name: str) -> Iterator[Array]:
    step = max(64, _BLOCK_BYTES // array[:1].nbytes)  # At least a cache line of each column.
    for start in range(0, len(array), step):
        yield array[start : start + step]
        progress.report(f"Reordering {name}", array[: start + step].nbytes, array.nbytes)
