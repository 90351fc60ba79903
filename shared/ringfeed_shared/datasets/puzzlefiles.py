"""The index files of a puzzle set.

Rows belong to puzzles, and puzzles to groups. `puzzle_indices` holds row offsets, `group_indices` holds
puzzle offsets, and `puzzle_identifiers` has one entry for each puzzle, not for each row.
"""

from collections.abc import Iterator

import numpy as np

from ringfeed_shared.datasets.files import SourceFile, sampled_digest, watching
from ringfeed_shared.datasets.intervals import interval_of
from ringfeed_shared.datasets.npyfile import in_row_order, load_npy
from ringfeed_shared.datasets.spill import spill
from ringfeed_shared.datasets.stored import Part, check_range
from ringfeed_shared.errors import DatasetError
from ringfeed_shared.hashing import uniform
from ringfeed_shared.permutation import Indices
from ringfeed_shared.seeding import epoch_key
from ringfeed_shared.tensors import Array

_BLOCK = 65_536  # Offsets at a time, so that start-up needs little memory.


class Integers:
    """One file of a set."""

    def __init__(self, path: str, *, flat: bool = False) -> None:
        self.file, self.path = SourceFile(path), path
        self.values = in_row_order(load_npy(self.file), self.file)
        if self.values.dtype.kind not in "iu" or (self.values.ndim == 1) != flat or not self.values.ndim:
            wanted = "a flat list" if flat else "rows"
            raise DatasetError(
                f"{path} must hold {wanted} of integers, not {self.values.shape} of {self.values.dtype}."
            )


class Offsets(Integers):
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


class Groups:
    """Maps a sample to a row of the puzzle that this epoch draws for the sample's group."""

    def __init__(self, groups: Offsets, puzzles: Offsets) -> None:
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
        group = indices if one_each else interval_of(self._starts, indices)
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


def row_identifiers(identifiers: Integers, puzzles: Offsets | None, rows: int) -> Part:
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
