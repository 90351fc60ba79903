"""Parquet files: finding them, the types of their columns, and their rows as Arrow tables."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ringfeed_shared.datasets.arrow import plain_type
from ringfeed_shared.datasets.base import is_within
from ringfeed_shared.datasets.files import Paths, SourceFile, as_folder, list_files
from ringfeed_shared.errors import DatasetError
from ringfeed_shared.extras import require

SUFFIXES = (".parquet", ".parq", ".pq")
_BATCH_BYTES = 16 * 2**20  # Roughly what is decoded at a time,
_BATCH_ROWS = 2**16  # but repeated values take far more room than the file says.


def parquet_files(path: Paths) -> list[str]:
    files = list_files(path, SUFFIXES, recursive=True)
    if root := as_folder(path):
        # Spark keeps logs and unfinished output under names such as `_temporary`.
        files = [
            f for f in files if not any(part.startswith("_") for part in Path(f).relative_to(root).parts)
        ]
        if not files:
            raise DatasetError(f"The folder {root} has no Parquet files, other than under names with a '_'.")
    return files


@contextmanager
def open_parquet(file: SourceFile) -> Iterator[Any]:
    arrow, parquet = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")
    with file.open() as stream:
        try:
            yield parquet.ParquetFile(
                stream, pre_buffer=False, buffer_size=2**18, page_checksum_verification=True
            )
        except (arrow.ArrowException, OSError) as error:
            raise DatasetError(f"Cannot read {file.path} as Parquet: {error}") from None


def _flat_table(batches: list[Any], schema: Any = None) -> Any:
    """A table with the column `struct.member` for each member of a struct."""
    arrow = require("pyarrow", "parquet")
    table = arrow.Table.from_batches(batches, schema)
    while any(map(arrow.types.is_struct, table.schema.types)):
        table = table.flatten()
    return table


def column_types(schema: Any, chosen: list[str] | None, path: str) -> dict[str, Any]:
    flat = _flat_table([], schema).schema
    if chosen is None:
        names = [name for name in flat.names if not name.startswith("__index_level_")]  # Added by pandas.
    else:
        names = []
        for column in chosen:
            found = [column] if column in flat.names else [n for n in flat.names if is_within(n, column)]
            if not found:
                raise DatasetError(f"{path} has no column {column!r}. It has {flat.names}.")
            names += found
    if not names:
        raise DatasetError(f"{path} has no columns.")
    kinds = {}
    for name in names:
        if len(flat.get_all_field_indices(name)) > 1:
            raise DatasetError(f"{path} has several columns named {name!r}.")
        try:
            kinds[name] = plain_type(flat.field(name).type)
        except TypeError:
            raise DatasetError(
                f"Column {name!r} of {path} is {flat.field(name).type}, but only numbers, times, strings, "
                "bytes and lists of these can be read. Leave it out with columns=."
            ) from None
    return kinds


def read_tables(file: SourceFile, names: list[str]) -> Iterator[Any]:
    """The columns `names` of a file, a few megabytes at a time."""
    with open_parquet(file) as parquet:
        for group in range(parquet.num_row_groups):
            facts = parquet.metadata.row_group(group)
            rows = min(max(_BATCH_BYTES * facts.num_rows // max(facts.total_byte_size, 1), 1), _BATCH_ROWS)
            for batch in parquet.iter_batches(rows, [group], names, use_threads=False):
                yield _flat_table([batch])
