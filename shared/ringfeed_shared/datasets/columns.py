"""Decoded table columns, in flat arrays, so that any row can be read at once and with NumPy alone."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ringfeed_shared.memory import Bytes
from ringfeed_shared.permutation import Indices
from ringfeed_shared.tensors import Array


@dataclass(frozen=True)
class Numbers:
    """One number, or one array of a fixed shape, for each row."""

    values: Array

    def take(self, indices: Indices) -> Array:
        return self.values[indices]

    def span(self, start: int, end: int) -> Array:
        return self.values[start:end].copy()


@dataclass(frozen=True)
class _Ragged:
    """Row r is the items from `offsets[r]` up to `offsets[r + 1]`, or None if `nulls[r]`."""

    offsets: Indices
    nulls: Array | None

    def take(self, indices: Indices) -> list[Any]:
        rows = self._cut(self.offsets[indices].tolist(), self.offsets[indices + 1].tolist())
        for row in () if self.nulls is None else np.flatnonzero(self.nulls[indices]).tolist():
            rows[row] = None
        return rows

    def span(self, start: int, end: int) -> list[Any]:
        return self.take(np.arange(start, end))

    def _cut(self, starts: list[int], ends: list[int]) -> list[Any]:
        raise NotImplementedError


@dataclass(frozen=True)
class Texts(_Ragged):
    data: Bytes
    is_binary: bool

    def _cut(self, starts: list[int], ends: list[int]) -> list[Any]:
        data, spans = self.data.data, zip(starts, ends, strict=True)
        if self.is_binary:
            return [bytes(data[start:end]) for start, end in spans]
        return [str(data[start:end], "utf-8") for start, end in spans]


@dataclass(frozen=True)
class Lists(_Ragged):
    items: "TableColumn"

    def _cut(self, starts: list[int], ends: list[int]) -> list[Any]:
        return list(map(self.items.span, starts, ends))


TableColumn = Numbers | Texts | Lists


def holds_text(column: TableColumn) -> bool:
    return holds_text(column.items) if isinstance(column, Lists) else isinstance(column, Texts)
