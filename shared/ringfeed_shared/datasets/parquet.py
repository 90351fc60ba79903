"""Rows of Parquet files, in any order.

Parquet can only be decoded a page at a time, so a shuffle straight from the files would decode each page
once for every row in it. The columns are decoded once instead, on the calling thread, into memory that
the workers share. The workers never call pyarrow, so its thread pools are never used across a fork.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import accumulate
from typing import Any

import numpy as np

from ringfeed_shared.arguments import optional_names
from ringfeed_shared.datasets.arrow import ColumnBuilder, NullFound
from ringfeed_shared.datasets.columns import Lists, Numbers, TableColumn, holds_text
from ringfeed_shared.datasets.files import (
    FileDataset,
    PathLike,
    Paths,
    SourceFile,
    absolute,
    reading,
    sampled_digest,
)
from ringfeed_shared.datasets.gather import gather
from ringfeed_shared.datasets.intervals import distinct, interval_of
from ringfeed_shared.datasets.parquetfile import column_types, open_parquet, parquet_files, read_tables
from ringfeed_shared.errors import DatasetError
from ringfeed_shared.limits import memory_to_spare
from ringfeed_shared.permutation import Indices
from ringfeed_shared.schema import Column, Field, Schema

_COLUMNS_AT_ONCE = 64  # Each holds a few descriptors while it is decoded.


class ParquetDataset(FileDataset):
    """A dict by column for each row of a Parquet file, a folder of them, a glob or a list.

    Args:
        path: The files, which must agree on the columns' types.
        columns: The columns to read; by default, all. A struct gives the fields `struct.member`.
        fill_null: What a null number becomes: one value, or a dict by column. Without it, it is an error.
        scratch: A folder on disk to hold the decoded columns, for a table that does not fit in memory.
    """

    def __init__(
        self,
        path: Paths,
        columns: Sequence[str] | None = None,
        *,
        fill_null: Any = None,
        scratch: PathLike | None = None,
    ) -> None:
        chosen = optional_names("columns", columns)
        self._files = [SourceFile(file) for file in parquet_files(path)]
        self._scratch = None if scratch is None else absolute(scratch)
        paths = [file.path for file in self._files]
        super().__init__(path=paths, columns=chosen, fill_null=fill_null, scratch=self._scratch)
        kinds = self._survey(chosen)
        fills = fill_null if isinstance(fill_null, Mapping) else dict.fromkeys(kinds, fill_null)
        if unknown := fills.keys() - kinds.keys():
            raise ValueError(f"fill_null names {sorted(unknown)}, but the columns are {list(kinds)}.")
        self.columns = list(kinds)
        self._columns: list[TableColumn] = []
        for first in range(0, len(kinds), _COLUMNS_AT_ONCE):
            names = self.columns[first : first + _COLUMNS_AT_ONCE]
            self._columns += self._decode({name: kinds[name] for name in names}, fills)
        self._ragged = [c for c in self._columns if isinstance(c, Lists) and not holds_text(c)]
        if not self._ragged:
            self.schema = Schema.of_fields(map(_field, self.columns, self._columns))
        self.metadata = {"columns": list(self.columns)}

    def _survey(self, chosen: list[str] | None) -> dict[str, Any]:
        """Count the rows, and give the type of each column."""
        counts, kinds = [], None
        for file in self._files:
            with open_parquet(file) as parquet:
                counts.append(parquet.metadata.num_rows)
                own = column_types(parquet.schema_arrow, chosen, file.path)
            kinds = kinds or own
            if differing := [name for name in kinds | own if kinds.get(name) != own.get(name)]:
                name = differing[0]
                raise DatasetError(
                    f"Column {name!r} is {kinds.get(name, 'missing')} in {self._files[0].path}, but "
                    f"{own.get(name, 'missing')} in {file.path}. Leave it out with columns=."
                )
        self._starts = [0, *accumulate(counts)]
        return kinds or {}

    def _decode(self, kinds: dict[str, Any], fills: Mapping[str, Any]) -> list[TableColumn]:
        with reading(self._scratch or "shared memory"), ExitStack() as spools:
            builders = {
                n: ColumnBuilder(kind, fills.get(n), self._scratch, spools) for n, kind in kinds.items()
            }
            for file in self._files:
                row = 0
                for table in read_tables(file, list(kinds)):
                    if not self._scratch and memory_to_spare() < table.nbytes:
                        raise DatasetError(
                            f"Memory ran short while decoding {file.path}. Read fewer columns=, or pass "
                            "scratch=FOLDER to keep them on disk."
                        )
                    for name, builder in builders.items():
                        _append(builder, table.column(name).chunk(0), kinds[name], name, file.path, row)
                    row += table.num_rows
            return [builder.finish() for builder in builders.values()]

    def __len__(self) -> int:
        return self._starts[-1]

    def gather(self, indices: Indices, out: Sequence[Column]) -> None:
        self._check_files(indices)
        for column, rows in zip(self._columns, out, strict=True):
            if isinstance(column, Numbers):
                gather(column.values, indices, np.asarray(rows))
            else:
                rows[:] = column.take(indices)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._samples([index])[0]

    @property
    def __getitems__(self) -> Callable[[Sequence[int]], Sequence[Any]] | None:
        return super().__getitems__ or self._samples

    def _samples(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        wanted = np.array(list(map(self.in_range, indices)), np.int64)
        self._check_files(wanted)
        rows = zip(*(column.take(wanted) for column in self._columns), strict=True)
        return [dict(zip(self.columns, row, strict=True)) for row in rows]

    def _check_files(self, indices: Indices) -> None:
        several = len(self._files) > 1
        for number in distinct(interval_of(self._starts, indices)) if several else [0]:
            self._files[number].check()

    @property
    def lengths(self) -> Indices | None:
        """For each row, its longest list among the lists of numbers that vary in length."""
        return np.max([np.diff(column.offsets) for column in self._ragged], axis=0) if self._ragged else None

    def locate(self, index: int) -> str:
        index = self.in_range(index)
        number = bisect_right(self._starts, index) - 1
        return f"{self._files[number].path}, row {index - self._starts[number]}"

    @property
    def fingerprint(self) -> str:
        def read(indices: Indices) -> Iterator[Column]:
            for column in self._columns:
                yield from _flat(column.take(indices))

        return sampled_digest(len(self), 0, read, "parquet", self.columns)


def _append(builder: ColumnBuilder, array: Any, kind: Any, name: str, path: str, first_row: int) -> None:
    try:
        builder.append(array.cast(kind))
    except NullFound as null:
        raise DatasetError(
            f"Column {name!r} has a null in {path}, row {first_row + null.position}. Say what stands in for "
            f"it with fill_null={{{name!r}: VALUE}}, or leave the column out with columns=."
        ) from None
    except (ValueError, TypeError, OverflowError, NotImplementedError) as error:
        raise DatasetError(f"Cannot read or fill column {name!r} of {path} as {kind}: {error}") from None


def _field(name: str, column: TableColumn) -> Field:
    if isinstance(column, Numbers):
        return Field(name, column.values.shape[1:], column.values.dtype)
    return Field(name)


def _flat(rows: Any) -> Iterator[Column]:
    """Nested rows as arrays and lists of plain values, with their sizes."""
    if isinstance(rows, list) and any(isinstance(row, list | np.ndarray) for row in rows):
        yield [None if row is None else len(row) for row in rows]
        for row in rows:
            yield from () if row is None else _flat(row)
    else:
        yield rows
