"""Which sample stands at each position of an epoch, and which positions a rank takes."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ringfeed_shared.hashing import derive_key
from ringfeed_shared.permutation import Indices, Permutation
from ringfeed_shared.plan import Plan, Recipe, cut
from ringfeed_shared.tensors import Array, as_array

ORDER_VERSION = 1  # Part of every fingerprint: a saved position means nothing in another order.

_UNITS_AT_ONCE = 4096  # Shuffling a few costs as much as shuffling this many.

permutation = lru_cache(maxsize=256)(Permutation)


class _Known(NamedTuple):
    plan: Plan | None
    begin: int
    indices: Indices


class Order:
    """Every sample once, in sequence or shuffled."""

    def __init__(self, length: int, recipe: Recipe) -> None:
        self.length, self.recipe = length, recipe
        self._known = _Known(None, 0, np.empty(0, np.int64))

    def plan(self, epoch: int, start: int = 0) -> Plan:
        return Plan(epoch, start, cut(self.length, start, self.recipe))

    def position(self, plan: Plan, step: int) -> int:
        """The global position that all ranks have reached after `step` batches."""
        if step >= plan.cuts.steps:
            return self.length
        return plan.start + (plan.cuts.edge(step) - plan.cuts.first) * self.recipe.world

    def positions(self, plan: Plan, begin: int, end: int) -> Indices:
        """The global positions of the samples in an interval of units."""
        rank, world = self.recipe.rank, self.recipe.world
        positions = np.arange(rank + begin * world, rank + end * world, world)
        if len(positions) and positions[-1] >= self.length:
            positions %= self.length  # Padding wraps around.
        return positions

    def real_rows(self, plan: Plan, first_step: int, end_step: int) -> int:
        """How many samples these steps hold for this rank, padding aside."""
        stream_end = -((self.recipe.rank - self.length) // self.recipe.world)
        return max(0, min(plan.cuts.edge(end_step), stream_end) - plan.cuts.edge(first_step))

    def indices(self, epoch: int, positions: Indices) -> Indices:
        if not self.recipe.shuffle:
            return positions
        return permutation(self.length, derive_key("order", self.recipe.seed, epoch))(positions)

    def indices_in(self, plan: Plan, begin: int, end: int) -> Indices:
        """The samples in an interval of units. The array may be given out again: never write to it."""
        known = self._known
        if known.plan != plan or not known.begin <= begin <= end <= known.begin + len(known.indices):
            positions = self.positions(plan, begin, max(end, min(begin + _UNITS_AT_ONCE, plan.cuts.end)))
            known = self._known = _Known(plan, begin, self.indices(plan.epoch, positions))
        return known.indices[begin - known.begin : end - known.begin]

    def stand_in(self, epoch: int, position: int, key: int) -> int:
        """A sample, chosen by `key`, that could take the place of the one at `position`."""
        return int(self.indices(epoch, np.array([key % self.length]))[0])


class WeightedOrder(Order):
    """Systematic sampling: a sample with a share w of the weight comes w * length times, rounded up or down."""

    def __init__(self, length: int, recipe: Recipe, table: Array) -> None:
        super().__init__(length, recipe)
        self._cumulative = table.view(np.float64)
        self._last_drawn = int(np.searchsorted(self._cumulative, self._cumulative[-1]))

    @staticmethod
    def table(weights: Any, length: int) -> Array:
        values = as_array(weights).astype(np.float64)
        if values.shape != (length,):
            raise ValueError(f"weights needs one number for each of {length:,} samples, not {values.shape}.")
        cumulative = np.cumsum(values)
        if not length or not (values >= 0).all() or not 0 < cumulative[-1] < np.inf:
            raise ValueError("weights must be finite, not negative, and not all zero.")
        return cumulative

    def indices(self, epoch: int, positions: Indices) -> Indices:
        offset = (derive_key("weights", self.recipe.seed, epoch) >> 11) * 2.0**-53
        draws = super().indices(epoch, positions)
        ascending, indices = (
            draws.argsort(),
            np.empty_like(draws),
        )  # In order, the searches stay in the cache.
        points = (draws[ascending] + offset) * (self._cumulative[-1] / self.length)
        # Rounding can put a point at the total, past the last sample that has any weight.
        indices[ascending] = np.minimum(np.searchsorted(self._cumulative, points, "right"), self._last_drawn)
        return indices
