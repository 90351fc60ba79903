"""Picks the dataset class for a path on the command line."""

import os
from typing import Any

from ringfeed_shared.datasets import images, npy, parquetfile
from ringfeed_shared.datasets.base import Dataset
from ringfeed_shared.datasets.corpus import TEXT_SUFFIXES
from ringfeed_shared.datasets.files import PathLike, SourceFile, absolute, list_files
from ringfeed_shared.datasets.npyfile import load_npy
from ringfeed_shared.datasets.parquet import ParquetDataset
from ringfeed_shared.datasets.puzzles import PuzzleDataset, puzzle_sets, puzzle_splits
from ringfeed_shared.datasets.text import TextDataset
from ringfeed_shared.datasets.tokens import TokenDataset, described_tokens, is_megatron_prefix, token_files
from ringfeed_shared.errors import DatasetError

_TOKEN_SUFFIXES = (".bin", ".idx")
# In order of precedence: a folder of arrays or images often has a text file beside them.
_KINDS = (_TOKEN_SUFFIXES, npy.SUFFIXES, parquetfile.SUFFIXES, images.SUFFIXES, TEXT_SUFFIXES)


def open_source(
    path: PathLike,
    *,
    seq_len: int | None = None,
    dtype: Any = None,
    vocab: Any = None,
    encoding: str | None = None,
    size: Any = None,
) -> Dataset:
    """`dtype` is the stored type of bare token files, and the delivered type of other tokens and of arrays."""
    if os.path.isdir(folder := absolute(path)) and (puzzle_sets(folder) or puzzle_splits(folder)):
        return PuzzleDataset(folder, dtype or "int32")
    files = token_files(path) if is_megatron_prefix(path) else list_files(path, recursive=True)
    kind = next((kind for kind in _KINDS if any(file.lower().endswith(kind) for file in files)), None)
    if kind is None:
        known = " ".join(kind[0] for kind in _KINDS)
        raise DatasetError(f"Cannot tell what {path} holds. The known endings include {known}.")
    if dtype is not None and kind in (parquetfile.SUFFIXES, images.SUFFIXES):
        raise DatasetError(
            f"dtype does not apply to {path}: images and tables keep their types. Cast them in a Map, "
            "or give the other sources their dtype in a --config file."
        )
    if kind is parquetfile.SUFFIXES:
        return ParquetDataset(path)
    if kind is images.SUFFIXES:
        if size is None:
            raise DatasetError(f"{path} holds images: give their size with --size.")
        return images.ImageFolder(path, size)
    if kind is npy.SUFFIXES and (seq_len is None or not _are_tokens(files)):
        return npy.NpyDataset(path, dtype)
    if seq_len is None:
        raise DatasetError(f"{path} is read in windows of tokens: give their length with --seq-len.")
    if kind is TEXT_SUFFIXES:
        return TextDataset(path, vocab, seq_len, encoding=encoding, out_dtype=dtype or "int64")
    if described_tokens(SourceFile(token_files(path)[0])) is not None:
        return TokenDataset(path, seq_len, out_dtype=dtype or "int64")
    if dtype is None:
        raise DatasetError(f"{path} has no header: give the type of its tokens, such as --dtype uint16.")
    return TokenDataset(path, seq_len, dtype)


def _are_tokens(files: list[str]) -> bool:
    arrays = [load_npy(SourceFile(file)) for file in files if file.lower().endswith(".npy")]
    return bool(arrays) and all(array.ndim == 1 and array.dtype.kind in "iu" for array in arrays)
