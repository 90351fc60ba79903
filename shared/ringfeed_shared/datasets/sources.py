"""Tells from a path which kind of dataset reads it."""

import os
from collections.abc import Mapping

from ringfeed_shared.datasets import images, npy, parquet
from ringfeed_shared.datasets.corpus import TEXT_SUFFIXES
from ringfeed_shared.datasets.files import Paths, absolute, list_files
from ringfeed_shared.datasets.puzzles import puzzle_sets, puzzle_splits
from ringfeed_shared.datasets.tokens import is_megatron_prefix
from ringfeed_shared.errors import DatasetError

# In order of precedence: a folder of arrays or images often has a text file beside them.
_SUFFIXES = {
    "tokens": (".bin", ".idx"),
    "npy": npy.SUFFIXES,
    "parquet": parquet.SUFFIXES,
    "images": images.SUFFIXES,
    "text": TEXT_SUFFIXES,
}


def kind_of(path: Paths | Mapping[str, Paths]) -> str:
    """One of "puzzles", "tokens", "npy", "parquet", "images" and "text". Only names are looked at."""
    if isinstance(path, Mapping):
        return "npy"
    if isinstance(path, str | os.PathLike):
        if os.path.isdir(folder := absolute(path)) and (puzzle_sets(folder) or puzzle_splits(folder)):
            return "puzzles"
        if is_megatron_prefix(path):
            return "tokens"
    files = list_files(path, recursive=True)
    for kind, suffixes in _SUFFIXES.items():
        if any(file.lower().endswith(suffixes) for file in files):
            return kind
    known = " ".join(suffixes[0] for suffixes in _SUFFIXES.values())
    raise DatasetError(f"Cannot tell what {path} holds. The known endings include {known}.")
