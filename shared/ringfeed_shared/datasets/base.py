"""The one interface between a dataset and the code that makes runs from it."""

import operator
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from ringfeed_shared.collation import Stacked
from ringfeed_shared.permutation import Indices
from ringfeed_shared.schema import Column, Schema


class Dataset:
    """The base of the built-in datasets.

    A dataset that can read many rows at once sets `schema` and implements `gather`. Any other leaves
    `schema` as None and implements `__getitem__`.
    """

    schema: Schema | None = None
    frozen = False  # True if the user cannot change it, so that workers can be kept between passes.
    varies_by_epoch = False  # True if it uses `seeding.epoch_key`.
    metadata: Mapping[str, Any] = MappingProxyType({})  # JSON-able; trainers get a copy.

    def __len__(self) -> int:
        raise NotImplementedError

    def gather(self, indices: Indices, out: Sequence[Column]) -> None:
        """Write the samples at `indices`, which are in range, into one column for each field of `schema`.

        Each column has `len(indices)` rows and is C-contiguous. A row depends on its index and on
        `seeding.epoch_key` alone: not on the other indices, nor on any random generator.
        """
        raise NotImplementedError

    @property
    def fingerprint(self) -> str:
        """A digest of sampled content and of the options that shape it. It holds no path and no time."""
        raise NotImplementedError

    def locate(self, index: int) -> str | None:
        """Where a sample is stored, for error messages."""
        return None

    def __getitem__(self, index: int) -> Any:
        return self.read(np.array([self.in_range(index)]))[0]

    @property
    def __getitems__(self) -> Callable[[Sequence[int]], Sequence[Any]] | None:
        """PyTorch's hook for reading one batch at once; None where there is no such way."""
        return None if self.schema is None else self._read_checked

    def read(self, indices: Indices) -> Stacked:
        """Gather into new columns."""
        assert self.schema is not None
        columns = self.schema.empty(len(indices))
        self.gather(indices, columns)
        return Stacked(self.schema, columns, len(indices))

    def in_range(self, index: int) -> int:
        """`index` counted from the start, or an IndexError."""
        index, length = operator.index(index), len(self)
        if not -length <= index < length:
            raise IndexError(f"Index {index} is out of range for a dataset of {length:,} samples.")
        return index % length

    def _read_checked(self, indices: Sequence[int]) -> Stacked:
        wanted = np.asarray(indices).astype(np.int64, casting="same_kind" if len(indices) else "unsafe")
        if len(wanted):
            self.in_range(wanted.max())
            if wanted.min() < 0:
                self.in_range(wanted.min())
                wanted %= len(self)
        return self.read(wanted)


def is_within(name: str, field: str) -> bool:
    """Whether `name` is `field` or, as `point.x` is of `point`, one of its members."""
    return name == field or name.startswith(f"{field}.")
