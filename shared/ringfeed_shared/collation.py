"""Default collation: samples are written into columns, and any change of shape or dtype is refused."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np

from ringfeed_shared.errors import CollationError
from ringfeed_shared.schema import Branch, Column, Field, Schema, field_array, is_text

Write = Callable[[Any, Any], None]

_PYTHON_TYPES = {np.dtype(np.int64): int, np.dtype(np.float64): float, np.dtype(np.bool_): bool}


class Stacked(Sequence[Any]):
    """Samples that are already in columns. `__getitems__` may return one, to skip the work per sample."""

    def __init__(self, schema: Schema, columns: Sequence[Column], rows: int) -> None:
        self.schema, self.columns, self._rows = schema, columns, rows

    def __len__(self) -> int:
        return self._rows

    @overload
    def __getitem__(self, row: int) -> Any: ...
    @overload
    def __getitem__(self, row: slice) -> list[Any]: ...
    def __getitem__(self, row: int | slice) -> Any:
        values = [column[row] for column in self.columns]
        return list(self.schema.assemble(values)) if isinstance(row, slice) else self.schema.build(values)

    def __iter__(self) -> Iterator[Any]:
        return self.schema.assemble(self.columns)

    def batch(self) -> Any:
        return self.schema.build(self.columns)


def sample_writer(schema: Schema, columns: Sequence[Column]) -> Write:
    """A function `write(row, sample)` that copies a sample into one row of `columns`."""
    return _writer(schema.tree, schema, columns)


def write_samples(schema: Schema, columns: Sequence[Column], first_row: int, samples: Sequence[Any]) -> None:
    """Copy `samples` into consecutive rows of `columns`."""
    if isinstance(samples, Stacked) and samples.schema == schema:
        for column, values in zip(columns, samples.columns, strict=True):
            column[first_row : first_row + len(samples)] = values
        return
    write = sample_writer(schema, columns)
    for row, sample in enumerate(samples, first_row):
        write(row, sample)


def stack(samples: Sequence[Any]) -> Stacked:
    """`samples`, of which there is at least one, in new columns."""
    if isinstance(samples, Stacked):
        return samples
    schema = Schema.of_sample(samples[0])
    columns = schema.empty(len(samples))
    write_samples(schema, columns, 0, samples)
    return Stacked(schema, columns, len(samples))


def _writer(node: Branch | int, schema: Schema, columns: Sequence[Column]) -> Write:
    if isinstance(node, int):
        field = schema.fields[node]
        return (_text_writer if field.dtype is None else _array_writer)(field, columns[node])
    is_dict, size = node.kind == "dict", len(node.keys)
    keys = node.keys if is_dict else range(size)
    parts = [(key, _writer(child, schema, columns)) for key, child in zip(keys, node.children, strict=True)]
    kinds: Any = (dict, Mapping) if is_dict else (tuple, list)

    def write(row: int, value: Any) -> None:
        if not isinstance(value, kinds) or len(value) != size:
            raise _structure_error(node, value)
        try:
            for key, write_part in parts:
                write_part(row, value[key])
        except KeyError:
            raise _structure_error(node, value) from None

    return write


def _structure_error(node: Branch, value: Any) -> CollationError:
    found = type(value).__name__
    if isinstance(value, Mapping):
        found += f" with the keys {list(value)}"
    elif isinstance(value, tuple | list):
        found += f" of {len(value)}"
    wanted = (
        f"dict with the keys {list(node.keys)}" if node.kind == "dict" else f"sequence of {len(node.keys)}"
    )
    return CollationError(f"This sample has a {found} where the first sample has a {wanted}.")


def _text_writer(field: Field, column: Column) -> Write:
    def write(row: int, value: Any) -> None:
        if type(value) is not str and not is_text(value):
            raise CollationError(
                f"Field {field.name!r} holds a {type(value).__name__} here, but text or None in the first "
                "sample. Give it one type, or pass a collate_fn."
            )
        column[row] = copy.deepcopy(value) if isinstance(value, list) else value

    return write


def _array_writer(field: Field, column: Column) -> Write:
    name, shape, dtype = field
    assert dtype is not None
    scalars = (dtype.type, _PYTHON_TYPES.get(dtype)) if not shape and dtype.kind in "biufc" else ()
    ndarray = np.ndarray

    def write(row: int, value: Any) -> None:
        kind = type(value)
        if kind not in scalars:
            if kind is not ndarray:
                value = field_array(value, name)
            if value.shape != shape:  # Assignment would broadcast.
                raise CollationError(
                    f"Field {name!r} has the shape {value.shape} here, but {shape} in the first sample. "
                    "For samples of varying length, pass collate_fn=ringfeed.Pad()."
                )
            if value.dtype is not dtype and value.dtype != dtype:
                value = _same_type(field, value)
        column[row] = value

    return write


def _same_type(field: Field, value: Any) -> Any:
    array = field_array(value, field.name)
    if array.dtype.newbyteorder("=") != field.dtype:
        raise CollationError(
            f"Field {field.name!r} has the dtype {Field('', (), array.dtype).type_name} here, but "
            f"{field.type_name} in the first sample. Convert it to one dtype in the dataset."
        )
    return array
