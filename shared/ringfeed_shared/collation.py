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
    if isinstance(schema.tree, Branch):
        return _writer(schema.tree, schema, columns)
    write = _writer(Branch("tuple", (0,), (schema.tree,)), schema, columns)
    return lambda row, sample: write(row, (sample,))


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


def _writer(node: Branch, schema: Schema, columns: Sequence[Column]) -> Write:
    is_dict, size, ndarray = node.kind == "dict", len(node.keys), np.ndarray
    kinds: Any = (dict, Mapping) if is_dict else (tuple, list)
    leaves, branches = [], []
    for key, child in zip(node.keys if is_dict else range(size), node.children, strict=True):
        if isinstance(child, int):
            field = schema.fields[child]
            leaves.append((key, columns[child], field.shape, field.dtype, _plain_types(field), field))
        else:
            branches.append((key, _writer(child, schema, columns)))

    def write(row: int, sample: Any) -> None:
        if not isinstance(sample, kinds) or len(sample) != size:
            raise _structure_error(node, sample)
        try:
            for key, column, shape, dtype, plain_types, field in leaves:
                value = sample[key]
                if type(value) is ndarray:
                    fits = dtype is not None and value.dtype == dtype and value.shape == shape
                else:
                    fits = type(value) in plain_types
                column[row] = value if fits else _checked(field, value)
            for key, write_branch in branches:
                write_branch(row, sample[key])
        except KeyError:
            raise _structure_error(node, sample) from None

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


def _plain_types(field: Field) -> tuple[type | None, ...]:
    """The types of which any value fits the field."""
    if field.dtype is None:
        return (str,)
    is_number = not field.shape and field.dtype.kind in "biufc"
    return (_PYTHON_TYPES.get(field.dtype), field.dtype.type) if is_number else ()


def _checked(field: Field, value: Any) -> Any:
    """`value` in a form that may be assigned to a row of the field."""
    name, shape, dtype = field
    if dtype is None:
        if not is_text(value):
            raise CollationError(
                f"Field {name!r} holds a {type(value).__name__} here, but text or None in the first "
                "sample. Give it one type, or pass a collate_fn."
            )
        return copy.deepcopy(value) if isinstance(value, list) else value
    array = field_array(value, name)
    if array.shape != shape:  # Assignment would broadcast.
        raise CollationError(
            f"Field {name!r} has the shape {array.shape} here, but {shape} in the first sample. "
            "Resize them (an ImageFolder takes size=), or pad their length with collate_fn=ringfeed.Pad()."
        )
    if array.dtype != dtype and array.dtype.newbyteorder("=") != dtype:
        raise CollationError(
            f"Field {name!r} has the dtype {Field('', (), array.dtype).type_name} here, but "
            f"{field.type_name} in the first sample. Convert it to one dtype in the dataset."
        )
    return array
