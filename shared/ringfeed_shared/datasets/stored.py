"""A field as it is stored: rows in one array or in many, and the files to watch while they are read."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple, Protocol

import numpy as np

from ringfeed_shared.datasets.base import Dataset
from ringfeed_shared.datasets.casting import DTypes, LossyCastError, is_castable, types_by_field
from ringfeed_shared.datasets.files import SourceFile, sampled_digest, watching
from ringfeed_shared.datasets.gather import gather
from ringfeed_shared.datasets.intervals import distinct, group_by_interval, interval_of
from ringfeed_shared.datasets.joined import join
from ringfeed_shared.datasets.paging import Pager
from ringfeed_shared.errors import DatasetError
from ringfeed_shared.permutation import Indices
from ringfeed_shared.schema import Column, Field, Schema, is_text
from ringfeed_shared.tensors import Array

_TEXT_KINDS = "OSTU"


class Rows(Protocol):
    """Rows that are not in a NumPy array."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __getitem__(self, indices: Indices, /) -> Array: ...


class Part(NamedTuple):
    rows: Array | Rows
    file: SourceFile | None = None


class StoredField:
    """The rows of `parts`, end to end."""

    def __init__(self, name: str, parts: Sequence[Part]) -> None:
        self.name, self.parts = name, parts
        first = parts[0].rows
        for rows, file in parts:
            if not rows.shape:
                raise DatasetError(f"Field {name!r}{_within(file)} is a single value, not an array of rows.")
            if rows.shape[1:] != first.shape[1:] or rows.dtype.kind != first.dtype.kind:
                raise DatasetError(
                    f"Field {name!r} has rows of {rows.dtype} {rows.shape[1:]}{_within(file)}, "
                    f"but of {first.dtype} {first.shape[1:]}{_within(parts[0].file)}."
                )
        self.shape = first.shape[1:]
        kinds = {rows.dtype for rows, _ in parts}
        dtype = first.dtype if len(kinds) == 1 else np.result_type(*kinds)
        self.dtype: np.dtype[Any] = dtype if dtype.kind == "T" else dtype.newbyteorder("=")
        self._pager = Pager(sum(file.size for _, file in parts if file))
        self.row_bytes = prod(self.shape) * self.dtype.itemsize
        self._starts = np.cumsum([0, *(rows.shape[0] for rows, _ in parts)])
        arrays = [rows for rows, _ in parts if isinstance(rows, np.ndarray)]
        self._joined = join(arrays) if len(arrays) == len(parts) > 1 else None

    def __len__(self) -> int:
        return int(self._starts[-1])

    def delivered_as(self, dtype: np.dtype[Any] | None) -> Field:
        if dtype is None and self.dtype.kind in _TEXT_KINDS:
            return Field(self.name)
        if dtype is None:
            return Field(self.name, self.shape, self.dtype)
        if not is_castable(self.dtype, dtype):
            raise DatasetError(f"Field {self.name!r} holds {self.dtype}, which cannot be cast to {dtype}.")
        return Field(self.name, self.shape, dtype.newbyteorder("="))

    def locate(self, row: int) -> str | None:
        number = int(self._starts.searchsorted(row, "right")) - 1
        file = self.parts[number].file
        return f"{file.path}, row {row - self._starts[number]}" if file else None

    def gather(self, rows: Indices, out: Column, shifted: Array | None = None) -> None:
        check_range(rows, len(self))
        if isinstance(out, list):
            out[:] = self._text(rows)
            return
        source, file = self.parts[0]
        try:
            if len(self.parts) == 1 and isinstance(source, np.ndarray):
                with watching([file] if file else []):
                    self._pager.request(source, rows)
                    gather(source, rows, out, shifted)
            elif self._joined:
                numbers = interval_of(self._starts, rows)
                places = self._joined.places(numbers, rows - self._starts[numbers])
                with watching(self._files(distinct(numbers))):
                    self._pager.request(self._joined.view, places)
                    gather(self._joined.view, places, out, shifted)
            else:
                gather(*self._fetch(rows), out, shifted)
        except LossyCastError as error:
            row = int(rows[error.row])
            raise DatasetError(
                f"Field {self.name!r} has the value {error.value!r} ({self.locate(row) or f'row {row}'}), "
                f"which {out.dtype} cannot hold. Choose another dtype."
            ) from None

    def read(self, rows: Indices) -> Column:
        """The rows in their stored type."""
        (column,) = Schema.of_fields([self.delivered_as(None)]).empty(len(rows))
        self.gather(rows, column)
        return column

    def _text(self, rows: Indices) -> list[Any]:
        fetched, places = self._fetch(rows)
        values: list[Any] = fetched[places].tolist()
        if self.dtype.kind == "O" and not is_text(values):
            raise DatasetError(f"Field {self.name!r} holds objects that are not strings, bytes or None.")
        return values

    def _fetch(self, rows: Indices) -> tuple[Array, Indices]:
        """The rows in ascending order, with one read for each part, and where each of `rows` is in them."""
        ascending, places = np.unique(rows, return_inverse=True)
        fetched = np.empty((len(ascending), *self.shape), self.dtype)
        shares = list(group_by_interval(self._starts, ascending))
        with watching(self._files([number for number, _, _ in shares])):
            for number, span, local in shares:
                fetched[span] = self.parts[number].rows[local]
        return fetched, places

    def _files(self, numbers: list[int]) -> list[SourceFile]:
        return [file for number in numbers if (file := self.parts[number].file)]


def check_range(indices: Indices, length: int) -> None:
    # Seen as unsigned, a negative index is a huge one, so one pass finds both.
    if len(indices) and int(np.asarray(indices, np.int64).view(np.uint64).max()) >= length:
        outside = indices[(indices < 0) | (indices >= length)][0]
        raise IndexError(f"Index {outside} is out of range for a dataset of {length:,} samples.")


def _within(file: SourceFile | None) -> str:
    return f" in {file.path}" if file else ""


class StoredDataset(Dataset):
    """A dataset whose samples are the rows of stored fields."""

    def _use(self, parts: Mapping[str, Sequence[Part]], dtype: DTypes, kind: str = "dict") -> None:
        self._fields = fields = [StoredField(name, field_parts) for name, field_parts in parts.items()]
        if other := next((field for field in fields if len(field) != len(fields[0])), None):
            first, second = (
                f"{f.name!r}{_within(f.parts[0].file)} has {len(f):,}" for f in (fields[0], other)
            )
            raise DatasetError(f"The fields must have equal numbers of rows, but {first} and {second}.")
        asked = types_by_field(dtype, {field.name: field.dtype for field in fields})
        self.schema = Schema.of_fields(map(StoredField.delivered_as, fields, asked), kind)

    def __len__(self) -> int:
        return len(self._fields[0])

    def gather(self, indices: Indices, out: Sequence[Column]) -> None:
        for field, column in zip(self._fields, out, strict=True):
            field.gather(indices, column)

    def locate(self, index: int) -> str | None:
        return self._fields[0].locate(index)

    @property
    def fingerprint(self) -> str:
        # Of stored values, so that a value that cannot be cast fails at its own batch, not at the start.
        row_bytes = sum(field.delivered_as(None).row_bytes for field in self._fields)
        return sampled_digest(
            len(self._fields[0]),
            row_bytes,
            lambda rows: [field.read(rows) for field in self._fields],
            [field.name for field in self._fields],
        )
