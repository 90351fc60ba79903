"""TokenDataset: bare token files, and those of llm.c, Megatron and NumPy."""

import os
import struct
from typing import Any

import numpy as np
from numpy.lib.format import MAGIC_PREFIX
from numpy.typing import DTypeLike

from ringfeed_shared.datasets.casting import number_type
from ringfeed_shared.datasets.files import FileDataset, Paths, SourceFile, absolute, list_split_files
from ringfeed_shared.datasets.npyfile import load_npy
from ringfeed_shared.datasets.windows import WindowDataset
from ringfeed_shared.errors import DatasetError
from ringfeed_shared.tensors import Array

_LLMC_HEADER_BYTES = 1024
_LLMC_TYPES = {(20240520, 1): "u2", (20240801, 7): "u4"}  # By magic number and version.
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # Magic, version, dtype code, sequences, document entries.
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # 6 and 7 are floats.


class TokenDataset(WindowDataset, FileDataset):
    """Windows of `seq_len` tokens, one every `stride`, from a file, a folder, a glob or a list of shards.

    `dtype` is the stored type, which a file with no header needs; `out_dtype` is the delivered one.
    `random_offset` moves the windows of each file by a seeded amount, anew each epoch.
    """

    def __init__(
        self,
        path: Paths,
        seq_len: int,
        dtype: DTypeLike | None = None,
        *,
        stride: int | None = None,
        random_offset: bool = False,
        out_dtype: DTypeLike = "int64",
    ) -> None:
        self._configure(seq_len, stride, random_offset, out_dtype)
        paths = token_files(path)
        super().__init__(
            path=paths,
            seq_len=seq_len,
            dtype=dtype,
            stride=stride,
            random_offset=random_offset,
            out_dtype=out_dtype,
        )
        stored = None if dtype is None else number_type(dtype)
        if stored is not None and stored.kind not in "iu":
            raise DatasetError(f"Tokens are stored as integers, not as dtype={stored}.")
        self._use([(_tokens(file, stored), file) for file in map(SourceFile, paths)])


def token_files(path: Paths) -> list[str]:
    """The token files of `path`. A Megatron pair may be named by its `.bin`, its `.idx` or its prefix."""
    if isinstance(path, str | os.PathLike) and is_megatron_prefix(path):
        return [f"{absolute(path)}.bin"]
    files = list_split_files(path, (".bin", ".npy"))
    named = set(files)
    files = [file for file in files if not (file.endswith(".idx") and f"{file[:-4]}.bin" in named)]
    return [f"{file[:-4]}.bin" if file.endswith(".idx") else file for file in files]


def is_megatron_prefix(path: str | os.PathLike[str]) -> bool:
    return not os.path.exists(absolute(path)) and os.path.exists(f"{absolute(path)}.idx")


def _tokens(file: SourceFile, dtype: np.dtype[Any] | None) -> Array:
    tokens = described_tokens(file)
    if tokens is None:
        if dtype is None:
            raise DatasetError(
                f'{file.path} has no header: give the type of its tokens, such as dtype="uint16".'
            )
        if file.size % dtype.itemsize:
            raise DatasetError(
                f"{file.path} has {file.size:,} bytes, which is not a whole number of {dtype}."
            )
        return file.map().view(dtype)
    if dtype is not None and dtype.name != tokens.dtype.name:
        raise DatasetError(
            f"The header of {file.path} says {tokens.dtype.name}, but dtype, the stored type, is {dtype.name}. "
            "Leave dtype out; out_dtype sets the delivered type."
        )
    return tokens


def described_tokens(file: SourceFile) -> Array | None:
    """The tokens of a file whose header or index gives their type; None for a bare file."""
    with file.open() as stream:
        head = stream.read(12)
    if head.startswith(MAGIC_PREFIX) or file.path.lower().endswith((".npy", ".npz")):
        tokens = load_npy(file)
        if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
            raise DatasetError(
                f"{file.path} holds {tokens.shape} of {tokens.dtype}, not a flat array of integers. "
                "NpyDataset reads rows."
            )
        return tokens
    if file.path.endswith(".bin") and os.path.lexists(index := f"{file.path[:-4]}.idx"):
        return _megatron_tokens(file, SourceFile(index))
    for order in "<>":
        magic, version, count = struct.unpack(f"{order}3i", head.ljust(12, b"\0"))
        if any(magic == known for known, _ in _LLMC_TYPES):
            if (magic, version) not in _LLMC_TYPES:
                raise DatasetError(f"{file.path} has an llm.c header of the unknown version {version}.")
            dtype = np.dtype(order + _LLMC_TYPES[magic, version])
            return _sized(file, _LLMC_HEADER_BYTES, count * dtype.itemsize, dtype, "its header")
    return None


def _megatron_tokens(file: SourceFile, index: SourceFile) -> Array:
    with index.open() as stream:
        head = stream.read(_MEGATRON_HEADER.size).ljust(_MEGATRON_HEADER.size, b"\0")
        magic, version, code, sequences, documents = _MEGATRON_HEADER.unpack(head)
        if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_TYPES:
            raise DatasetError(f"{index.path} is not a version 1 Megatron index of integer tokens.")
        if index.size < len(head) + 12 * sequences + 8 * documents:
            raise DatasetError(f"{index.path} is truncated: it is too short for {sequences:,} sequences.")
        lengths = index.map()[len(head) : len(head) + 4 * sequences].view("<i4")
        count = int(lengths.sum(dtype=np.int64))
    dtype = np.dtype(_MEGATRON_TYPES[code])
    return _sized(file, 0, count * dtype.itemsize, dtype, index.path)


def _sized(file: SourceFile, start: int, size: int, dtype: np.dtype[Any], authority: str) -> Array:
    if file.size != start + size:
        fault = "is truncated" if file.size < start + size else "is too long"
        raise DatasetError(
            f"{file.path} {fault}: it has {file.size:,} bytes, but {authority} says {start + size:,}."
        )
    return file.map()[start:].view(dtype)
