"""PuzzleDataset: the layout of TinyRecursiveModels and HRM."""

import json
import operator
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ringfeed_shared.datasets.casting import DTypes, LossyCastError, caster
from ringfeed_shared.datasets.files import FileDataset, PathLike, SourceFile, absolute, folder_files, watching
from ringfeed_shared.datasets.puzzlefiles import Groups, Integers, Offsets, row_identifiers
from ringfeed_shared.datasets.stored import Part, StoredDataset
from ringfeed_shared.errors import DatasetError, SourceNotFoundError
from ringfeed_shared.hashing import digest
from ringfeed_shared.permutation import Indices
from ringfeed_shared.schema import Column

_INPUTS = "__inputs.npy"
_BLOCK = 65_536  # Labels that are compared at a time, so that the mask stays in the cache.


def puzzle_sets(folder: str) -> list[str]:
    return [os.path.basename(path)[: -len(_INPUTS)] for path in folder_files(folder, (_INPUTS,))]


def puzzle_splits(folder: str) -> list[str]:
    """The subfolders, such as `train` and `test`, that hold a puzzle set."""
    return sorted({str(path.parent) for path in Path(folder).glob(f"[!._]*/[!.]*{_INPUTS}")})


class PuzzleDataset(StoredDataset, FileDataset):
    """A sample is a dict of `inputs`, `labels` and, if the set has them, `puzzle_identifiers`.

    `by="row"` gives every row once an epoch. `by="group"` draws one puzzle from each group, anew each epoch,
    and gives its rows. `ignore_index` replaces the labels that equal `ignore_label_id` in `dataset.json`.
    """

    def __init__(
        self,
        path: PathLike,
        dtype: DTypes = "int32",
        *,
        set: str = "all",
        by: str = "row",
        ignore_index: int | None = None,
    ) -> None:
        if by not in ("row", "group"):
            raise ValueError(f'by must be "row" or "group", not {by!r}.')
        folder = absolute(path)
        super().__init__(path=folder, dtype=dtype, set=set, by=by, ignore_index=ignore_index)
        _require_set(folder, set)
        stem = os.path.join(folder, set)
        inputs, labels = Integers(f"{stem}__inputs.npy"), Integers(f"{stem}__labels.npy")
        shape = inputs.values.shape
        if labels.values.shape != shape:
            raise DatasetError(
                f"{inputs.path} has the shape {shape}, but {labels.path} has {labels.values.shape}."
            )
        parts = {"inputs": [Part(inputs.values, inputs.file)], "labels": [Part(labels.values, labels.file)]}
        sizes = {"seq_len": int(np.prod(shape[1:])), "num_examples": shape[0]}

        puzzles = groups = None
        if os.path.lexists(name := f"{stem}__puzzle_indices.npy") or by == "group":
            puzzles = Offsets(name, shape[0], "rows")
            sizes["total_puzzles"] = puzzles.count
        if puzzles and (os.path.lexists(name := f"{stem}__group_indices.npy") or by == "group"):
            groups = Offsets(name, puzzles.count, "puzzles")
            sizes["total_groups"] = groups.count
        if os.path.lexists(name := f"{stem}__puzzle_identifiers.npy"):
            parts["puzzle_identifiers"] = [row_identifiers(Integers(name, flat=True), puzzles, shape[0])]

        if isinstance(dtype, Mapping):
            dtype = dict.fromkeys(parts, "int32") | dict(dtype)
        self._use(parts, dtype)
        self._offset_files = [puzzles.file] if puzzles else []
        self._groups = Groups(groups, puzzles) if by == "group" and groups and puzzles else None
        self.varies_by_epoch = by == "group"
        described = _description(os.path.join(folder, "dataset.json"))
        self.metadata = {"vocab_size": None, "description": None, **described, **sizes}
        self._ignored = None
        if ignore_index is not None:
            self._ignored = self._replacement(operator.index(ignore_index), folder)

    def _replacement(self, ignore_index: int, folder: str) -> tuple[int, int] | None:
        """The stored label and what it becomes. None where the set says that no label is ignored."""
        label = self.metadata.get("ignore_label_id", "")
        if not isinstance(label, int | None):
            raise DatasetError(f"ignore_index needs an integer ignore_label_id in {folder}/dataset.json.")
        assert self.schema is not None
        value = np.array([ignore_index])
        held = np.empty(1, self.schema.fields[1].dtype)
        try:
            caster(value.dtype, held.dtype)(held, value)
        except LossyCastError:
            raise DatasetError(
                f"ignore_index={ignore_index} does not fit the labels' dtype, {held.dtype}."
            ) from None
        return None if label is None else (label, ignore_index)

    def __len__(self) -> int:
        return self._groups.length if self._groups else super().__len__()

    def gather(self, indices: Indices, out: Sequence[Column]) -> None:
        with watching(self._offset_files):
            super().gather(self._groups.rows(indices) if self._groups else indices, out)
        if self._ignored:
            labels = np.asarray(out[1]).reshape(-1)
            for start in range(0, len(labels), _BLOCK):
                block = labels[start : start + _BLOCK]
                np.putmask(block, block == self._ignored[0], self._ignored[1])

    def locate(self, index: int) -> str | None:
        return super().locate(int(self._groups.rows(np.array([index]))[0]) if self._groups else index)

    @property
    def fingerprint(self) -> str:
        options = repr((self._ignored, self._groups and self._groups.fingerprint()))
        return digest(super().fingerprint.encode(), options.encode())


def _require_set(folder: str, name: str) -> None:
    if os.path.isfile(folder):
        raise DatasetError(f"{folder} is a file: name the folder that holds {name}{_INPUTS}.")
    sets = puzzle_sets(folder)
    if name not in sets:
        splits = puzzle_splits(folder)
        hint = f" Its sets are {sets}." if sets else f" Name {' or '.join(splits)}." if splits else ""
        raise SourceNotFoundError(f"{folder} has no {name}{_INPUTS}.{hint}")


def _description(path: str) -> dict[str, Any]:
    if not os.path.lexists(path):
        return {}
    with SourceFile(path).open() as stream:
        try:
            described = json.load(stream)
        except ValueError as error:
            raise DatasetError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(described, dict):
        raise DatasetError(f"{path} must hold a JSON object.")
    return described
