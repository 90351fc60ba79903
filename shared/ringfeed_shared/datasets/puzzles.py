"""PuzzleDataset: the layout of TinyRecursiveModels and HRM.

Rows belong to puzzles, and puzzles to groups. `puzzle_indices` holds row offsets, `group_indices` holds
puzzle offsets, and `puzzle_identifiers` has one entry for each puzzle, not for each row.
"""

import json
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ringfeed_shared.datasets.casting import DTypes, LossyCastError, caster
from ringfeed_shared.datasets.files import (
    FileDataset,
    PathLike,
    SourceFile,
    absolute,
    folder_files,
    sampled_digest,
    watching,
)
from ringfeed_shared.datasets.npyfile import in_row_order, load_npy
from ringfeed_shared.datasets.spill import spill
from ringfeed_shared.datasets.stored import Part, StoredDataset, check_range
from ringfeed_shared.errors import DatasetError, SourceNotFoundError
from ringfeed_shared.hashing import digest, uniform
from ringfeed_shared.permutation import Indices
from ringfeed_shared.schema import Column
from ringfeed_shared.seeding import epoch_key
from ringfeed_shared.tensors import Array

_INPUTS = "__inputs.npy"
_BLOCK = 65_536  # Offsets at a time, so that start-up needs little memory.


def puzzle_sets(folder: str) -> list[str]:
    return [os.path.basename(path)[: -len(_INPUTS)] for path in folder_files(folder, (_INPUTS,))]


def puzzle_splits(folder: str) -> list[str]:
    """The subfolders, such as `train` and `test`, that hold a puzzle set."""
    return sorted({str(path.parent) for path in Path(folder).glob(f"[!._]*/[!.]*{_INPUTS}")})


class _Integers:
    """One file of a set."""

    def __init__(self, path: str, *, flat: bool = False) -> None:
        self.file, self.path = SourceFile(path), path
        self.values = in_row_order(load_npy(self.file), self.file)
        if self.values.dtype.kind not in "iu" or (self.values.ndim == 1) != flat or not self.values.ndim:
            wanted = "a flat list" if flat else "rows"
            raise DatasetError(
                f"{path} must hold {wanted} of integers, not {self.values.shape} of {self.values.dtype}."
            )


class _Offsets(_Integers):
    """Where each of `count` spans starts, and where the last one ends."""

    def __init__(self, path: str, end: int, unit: str) -> None:
        super().__init__(path, flat=True)
        self.count = len(self.values) - 1
        with watching([self.file]):
            self.shortest = min((int(sizes.min()) for _, sizes in self.sizes()), default=1)
            if self.count < 0 or self.values[0] != 0 or self.values[-1] != end or self.shortest < 0:
                raise DatasetError(
                    f"The offsets in {path} must rise from 0 to {end:,}, the number of {unit}."
                )

    def at(self, spans: Indices | slice) -> Indices:
        return self.values[spans].astype(np.int64)

    def sizes(self) -> Iterator[tuple[int, Indices]]:
        for start in range(0, self.count, _BLOCK):
            yield start, np.diff(self.at(slice(start, start + _BLOCK + 1)))


class _Groups:
    """Maps a sample to a row of the puzzle that this epoch draws for the sample's group."""

    def __init__(self, groups: _Offsets, puzzles: _Offsets) -> None:
        for offsets, unit in ((groups, "group"), (puzzles, "puzzle")):
            if offsets.shortest == 0:
                raise DatasetError(f'{offsets.path} has an empty {unit}, from which by="group" cannot draw.')
        self._groups, self._puzzles = groups, puzzles
        with watching([groups.file, puzzles.file]):
            self._starts = spill(self._sample_offsets(), np.int64)
        self.length = int(self._starts[-1])

    def _sample_offsets(self) -> Iterator[Indices]:
        """Each group gives as many samples as its smallest puzzle has rows."""
        ends = np.zeros(1, np.int64)
        yield ends
        step = max(1, _BLOCK * self._groups.count // max(self._puzzles.count, 1))
        for start in range(0, self._groups.count, step):
            bounds = self._groups.at(slice(start, start + step + 1))
            sizes = np.diff(self._puzzles.at(slice(bounds[0], bounds[-1] + 1)))
            ends = ends[-1] + np.cumsum(np.minimum.reduceat(sizes, bounds[:-1] - bounds[0]))
            yield ends

    def rows(self, indices: Indices) -> Indices:
        check_range(indices, self.length)
        one_each = self.length == self._groups.count
        group = indices if one_each else self._starts.searchsorted(indices, "right") - 1
        with watching([self._groups.file, self._puzzles.file]):
            first = self._groups.at(group)
            puzzle = first + _draw("puzzle", group, self._groups.at(group + 1) - first)
            first = self._puzzles.at(puzzle)
            size = self._puzzles.at(puzzle + 1) - first
        # A puzzle with rows to spare starts at a random one, so that every row is seen over the epochs.
        start = self._starts[group]
        turn = np.where(size > self._starts[group + 1] - start, _draw("puzzle row", group, size), 0)
        rows: Indices = first + (indices - start + turn) % size
        return rows

    def fingerprint(self) -> str:
        with watching([self._groups.file, self._puzzles.file]):
            groups, puzzles = self._groups, self._puzzles
            return sampled_digest(
                groups.count, 16, lambda n: [groups.at(n), puzzles.at(groups.at(n))], self.length
            )


def _draw(purpose: str, groups: Indices, choices: Indices) -> Indices:
    return (uniform(epoch_key(purpose), groups) * choices).astype(np.int64)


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
        named = f"{os.path.join(folder, set)}__".__add__
        inputs, labels = _Integers(named("inputs.npy")), _Integers(named("labels.npy"))
        shape = inputs.values.shape
        if labels.values.shape != shape:
            raise DatasetError(
                f"{inputs.path} has the shape {shape}, but {labels.path} has {labels.values.shape}."
            )
        parts = {"inputs": [Part(inputs.values, inputs.file)], "labels": [Part(labels.values, labels.file)]}
        sizes = {"seq_len": int(np.prod(shape[1:])), "num_examples": shape[0]}

        puzzles = groups = None
        if os.path.lexists(name := named("puzzle_indices.npy")) or by == "group":
            puzzles = _Offsets(name, shape[0], "rows")
            sizes["total_puzzles"] = puzzles.count
        if puzzles and (os.path.lexists(name := named("group_indices.npy")) or by == "group"):
            groups = _Offsets(name, puzzles.count, "puzzles")
            sizes["total_groups"] = groups.count
        if os.path.lexists(name := named("puzzle_identifiers.npy")):
            parts["puzzle_identifiers"] = [_row_identifiers(_Integers(name, flat=True), puzzles, shape[0])]

        self._use(parts, dict.fromkeys(parts, "int32") | dict(dtype) if isinstance(dtype, Mapping) else dtype)
        self._offset_files = [puzzles.file] if puzzles else []
        self._groups = _Groups(groups, puzzles) if by == "group" and groups and puzzles else None
        self.varies_by_epoch = by == "group"
        described = _description(os.path.join(folder, "dataset.json"))
        self.metadata = {"vocab_size": None, "description": None, **described, **sizes}
        self._ignored = (
            None if ignore_index is None else self._replacement(operator.index(ignore_index), folder)
        )

    def _replacement(self, ignore_index: int, folder: str) -> tuple[int, int] | None:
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


def _row_identifiers(identifiers: _Integers, puzzles: _Offsets | None, rows: int) -> Part:
    values: Array = identifiers.values
    if len(values) != (puzzles.count if puzzles else rows):
        wanted = f"{puzzles.count:,} puzzles" if puzzles else f"{rows:,} rows, and no puzzle_indices file"
        raise DatasetError(f"{identifiers.path} has {len(values):,} entries, but there are {wanted}.")
    if puzzles and (puzzles.count != rows or puzzles.shortest != 1):
        # Spelled out once, since a binary search for each sample would cost more than the sample.
        with watching([identifiers.file, puzzles.file]):
            by_row = (
                np.repeat(values[start : start + len(sizes)], sizes) for start, sizes in puzzles.sizes()
            )
            return Part(spill(by_row, values.dtype), identifiers.file)
    return Part(values, identifiers.file)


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
