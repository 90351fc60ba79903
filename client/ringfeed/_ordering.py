"""From a loader's options to its recipe and its order."""

from typing import NamedTuple

import numpy as np

from ringfeed import _ranks
from ringfeed._options import Options
from ringfeed._supply import Supply
from ringfeed_shared.hashing import digest
from ringfeed_shared.order import Order, WeightedOrder
from ringfeed_shared.packing import PackedOrder, order_for
from ringfeed_shared.padding import Pad
from ringfeed_shared.plan import Recipe
from ringfeed_shared.tensors import Array


class Table(NamedTuple):
    """What a weighted or packed order looks up, for a dataset of this length."""

    length: int
    array: Array | None = None
    digest: str = ""


class Ordering:
    def __init__(self, supply: Supply, options: Options, pad: Pad | None) -> None:
        self._supply, self._options, self._pad = supply, options, pad
        self.seed = options.choose_seed(others_must_agree=supply.has_neighbours)
        self.shard: tuple[int, int] | None = None
        self._table: Table | None = None
        self._order: Order | None = None
        if options.weights is not None:
            self.table()  # So that bad weights are refused at once.

    def order(self) -> Order:
        """For the dataset as it is now. The first call settles this process's rank."""
        self.shard = self.shard or _ranks.resolve(self._options.shard)
        table, recipe = self.table(), self.recipe(self.shard)
        if self._order is None or (self._order.length, self._order.recipe) != (table.length, recipe):
            self._order = order_for(table.length, recipe, table.array)
        return self._order

    def recipe(self, shard: tuple[int, int]) -> Recipe:
        options = self._options
        return Recipe(
            options.batch_size,
            options.shuffle,
            self.seed,
            *shard,
            options.tail,
            skip_errors=options.on_error == "skip",
            pad=self._pad.encode() if self._pad else "",
            max_tokens=options.max_tokens or 0,
            table=self.table().digest,
        )

    def table(self) -> Table:
        length = self._supply.length()
        if self._table is None or self._table.length != length:
            array = self._table_array(length)
            self._table = Table(length) if array is None else Table(length, array, digest(array.data))
        return self._table

    def name(self) -> str:
        """What a saved position points into. States hold it, so it is a stored format."""
        options = self._options
        if options.weights is not None:
            return f"weights {self.table().digest}"
        name = "shuffled" if options.shuffle else "sequential"
        return f"{name} max_tokens {options.max_tokens} {self.table().digest}" if options.max_tokens else name

    def _table_array(self, length: int) -> Array | None:
        options = self._options
        if options.weights is not None:
            return WeightedOrder.table(options.weights, length)
        if not options.max_tokens:
            return None
        multiple_of = self._pad.multiple_of if self._pad else self._supply.describe().pad_multiple
        return PackedOrder.table(
            np.frombuffer(self._supply.ask("lengths"), np.int64), multiple_of, options.max_tokens
        )
