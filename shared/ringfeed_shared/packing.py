"""The order behind `max_tokens`: batches of similar length, under a budget that counts padding.

Samples are sorted by length and cut into batches once, so every epoch has the same number of them. Each epoch
shuffles the batches, and the samples of equal length among them. An epoch's positions run through its batches
one after another, whatever the world size, so a saved position resumes at any.
"""

from functools import lru_cache

import numpy as np

from ringfeed_shared.errors import ShardingError
from ringfeed_shared.hashing import derive_key
from ringfeed_shared.order import Order, WeightedOrder, permutation
from ringfeed_shared.permutation import Indices
from ringfeed_shared.plan import Cuts, Plan, Recipe
from ringfeed_shared.tensors import Array


class PackedOrder(Order):
    def __init__(self, length: int, recipe: Recipe, table: Array) -> None:
        super().__init__(length, recipe)
        # Lengths are negated, so that the longest comes first and they still ascend.
        self._by_length, self._negated = table.view(np.int64).reshape(2, length)
        self._sorted_edges = self._cut_sorted()
        self._epoch = lru_cache(maxsize=2)(self._shuffle_batches)
        self._edges = lru_cache(maxsize=4)(self._even_out)

    @staticmethod
    def table(lengths: Indices, multiple_of: int, max_tokens: int) -> Array:
        padded = -(-np.maximum(lengths, 1) // multiple_of) * multiple_of
        by_length = np.argsort(-padded, kind="stable")
        if len(padded) and (longest := padded[by_length[0]]) > max_tokens:
            raise ValueError(
                f"Sample {by_length[0]} takes {longest:,} tokens, more than max_tokens={max_tokens:,}. "
                "Raise max_tokens, or shorten the sample."
            )
        return np.concatenate([by_length, -padded[by_length]])

    def plan(self, epoch: int, start: int = 0) -> Plan:
        return Plan(epoch, start, Cuts.each((len(self._edges(epoch, start)) - 1) // self.recipe.world))

    def position(self, plan: Plan, step: int) -> int:
        if step >= plan.cuts.steps:
            return self.length
        return int(self._edges(plan.epoch, plan.start)[step * self.recipe.world])

    def positions(self, plan: Plan, begin: int, end: int) -> Indices:
        batch = begin * self.recipe.world + self.recipe.rank  # One unit is asked for at a time.
        return np.arange(*self._edges(plan.epoch, plan.start)[batch : batch + 2])

    def real_rows(self, plan: Plan, first_step: int, end_step: int) -> int:
        edges, world = self._edges(plan.epoch, plan.start), self.recipe.world
        batches = np.arange(first_step, end_step) * world + self.recipe.rank
        return int((edges[batches + 1] - edges[batches]).sum())

    def indices(self, epoch: int, positions: Indices) -> Indices:
        ranks = self._ranks(epoch, positions)
        if self.recipe.shuffle:
            lengths = self._negated[ranks]
            for length in set(lengths.tolist()):
                begin, end = np.searchsorted(self._negated, (length, length + 1)).tolist()
                among_equals = permutation(end - begin, derive_key("ties", self.recipe.seed, epoch, begin))
                chosen = lengths == length
                ranks[chosen] = begin + among_equals(ranks[chosen] - begin)
        indices: Indices = self._by_length[ranks]
        return indices

    def indices_in(self, plan: Plan, begin: int, end: int) -> Indices:
        return self.indices(plan.epoch, self.positions(plan, begin, end))

    def stand_in(self, epoch: int, position: int, key: int) -> int:
        """Never a longer sample, which could break the budget."""
        length = self._negated[self._ranks(epoch, np.array([position]))[0]]
        first = int(np.searchsorted(self._negated, length))
        return int(self._by_length[first + key % (self.length - first)])

    def _ranks(self, epoch: int, positions: Indices) -> Indices:
        """Where positions fall in the sorted order, before samples of equal length are shuffled."""
        sources, edges = self._epoch(epoch)
        batch = np.searchsorted(edges, positions, "right") - 1
        ranks: Indices = self._sorted_edges[sources[batch]] + positions - edges[batch]
        return ranks

    def _cut_sorted(self) -> Indices:
        starts, at = [], 0
        while at < self.length:
            longest = self._negated[at]
            size = self.recipe.max_tokens // -int(longest)
            starts.append(np.arange(at, np.searchsorted(self._negated, longest, "right"), size))
            at = int(starts[-1][-1]) + size
        return np.concatenate([*starts, [self.length]])

    def _shuffle_batches(self, epoch: int) -> tuple[Indices, Indices]:
        """Which sorted batch each of the epoch's batches is, and the positions at which they begin."""
        sources = np.arange(len(self._sorted_edges) - 1)
        if self.recipe.shuffle:
            sources = permutation(len(sources), derive_key("batches", self.recipe.seed, epoch))(sources)
        return sources, np.concatenate([[0], np.cumsum(np.diff(self._sorted_edges)[sources])])

    def _even_out(self, epoch: int, start: int) -> Indices:
        """The edges of the batches from `start` on, with the last ones split until all ranks have as many."""
        edges = self._epoch(epoch)[1]
        edges = np.concatenate([[start], edges[edges > start]])
        missing = -(len(edges) - 1) % self.recipe.world
        if not missing or self.recipe.tail == "drop":
            return edges
        reach = len(edges) + missing  # Among this many positions, enough are not edges yet.
        splits = np.setdiff1d(np.arange(max(start, self.length - reach), self.length), edges)[-missing:]
        if len(splits) < missing:
            raise ShardingError(
                f"{self.length - start:,} samples in {len(edges) - 1:,} batches cannot give "
                f"{self.recipe.world} ranks the same number of steps. Pass drop_last=True."
            )
        return np.union1d(edges, splits)


def order_for(length: int, recipe: Recipe, table: Array | None) -> Order:
    if table is None:
        return Order(length, recipe)
    return (PackedOrder if recipe.max_tokens else WeightedOrder)(length, recipe, table)
