"""Which sample of which dataset stands at each index of a Mix. Saved states rely on these choices."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from ringfeed_shared.datasets.intervals import group_by_interval
from ringfeed_shared.hashing import derive_key
from ringfeed_shared.permutation import Indices, Permutation

_MAX_TABLE = 2**23  # Samples; the table is private to each worker.
_SAMPLES_PER_LOOKUP = 2048  # Working out one index alone costs about as much as this many in a table.


class Mixture:
    """One epoch. Dataset n gives the samples between `exact_starts[n]` and the next, before interleaving."""

    def __init__(self, key: int, exact_starts: Sequence[Fraction], sizes: Sequence[int]) -> None:
        self.key, self._sizes = key, sizes
        # One random offset rounds every boundary, so that a share below one sample still gets its turn.
        offset = Fraction(derive_key("mix offset", key), 2**64)
        self._starts = [math.floor(start + offset) for start in exact_starts]
        self._interleave = Permutation(self._starts[-1], key)
        self._orders = [Permutation(size, derive_key("mix part", key, n)) for n, size in enumerate(sizes)]
        self._lookups = 0
        self._table: Any = None

    def shares(self, indices: Indices) -> Iterator[tuple[int, Indices, Indices]]:
        """For each dataset that `indices` touch: its number, their places, and their indices in it."""
        for number, rows, turns in group_by_interval(self._starts, self._interleave(indices)):
            yield number, rows, self._orders[number](turns % self._sizes[number])

    def source(self, index: int) -> tuple[int, int]:
        """One sample's dataset and its index there. A table is made once that would have been cheaper."""
        length, count = self._starts[-1], len(self._sizes)
        if self._table is None:
            self._lookups += 1
            if length > min(_MAX_TABLE, self._lookups * _SAMPLES_PER_LOOKUP):
                number, _, inner = next(self.shares(np.array([index])))
                return number, int(inner[0])
            table = np.empty(length, np.min_scalar_type(max(self._sizes) * count))
            for first in range(0, length, 2**16):
                for number, rows, inner in self.shares(np.arange(first, min(first + 2**16, length))):
                    table[first + rows] = inner * count + number
            self._table = table
        packed = int(self._table[index])
        return packed % count, packed // count
