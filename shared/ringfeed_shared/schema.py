"""The structure, shapes and dtypes that the samples of a dataset have in common."""

import ast
import sys
from collections import namedtuple
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from itertools import repeat
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from ringfeed_shared.errors import CollationError
from ringfeed_shared.tensors import Array, as_array, carried_type

Column = Array | list[Any]  # The rows of one field: a list for text, else an array.

_NUMBERS = (int, float, complex, np.number, np.bool_)


class Field(NamedTuple):
    name: str
    shape: tuple[int, ...] = ()
    dtype: np.dtype[Any] | None = None  # None is text: strings, bytes, None, or lists of these.

    @property
    def row_bytes(self) -> int:
        return 0 if self.dtype is None else prod(self.shape) * self.dtype.itemsize

    @property
    def type_name(self) -> str:
        return "text" if self.dtype is None else carried_type(self.dtype) or str(self.dtype)


class Branch(NamedTuple):
    """A container within a sample. A child is another branch, or the number of a field."""

    kind: str  # "dict", "tuple", "list", or "module:Name" for a named tuple.
    keys: tuple[Any, ...]
    children: tuple["Branch | int", ...]


@dataclass(frozen=True)
class Schema:
    tree: Branch | int
    fields: tuple[Field, ...]

    @classmethod
    def of_fields(cls, fields: Iterable[Field], kind: str = "dict") -> "Schema":
        """The schema of flat samples: a dict by field name, or a tuple."""
        fields = tuple(fields)
        numbers = tuple(range(len(fields)))
        keys = tuple(field.name for field in fields) if kind == "dict" else numbers
        return cls(Branch(kind, keys, numbers), fields)

    @classmethod
    def of_sample(cls, sample: Any) -> "Schema":
        fields: list[Field] = []
        tree = _walk(sample, "", fields)
        if not fields:
            raise CollationError(f"The sample {sample!r} holds nothing to stack.")
        return cls(tree, tuple(fields))

    @cached_property
    def row_bytes(self) -> int:
        return sum(field.row_bytes for field in self.fields)

    def empty(self, rows: int) -> list[Column]:
        """Unfilled columns for `rows` samples, one for each field."""
        return [
            [None] * rows if field.dtype is None else np.empty((rows, *field.shape), field.dtype)
            for field in self.fields
        ]

    def assemble(self, values: Sequence[Iterable[Any]]) -> Iterator[Any]:
        """Zip one iterable per field into structures shaped like a sample, at the least cost per item."""
        return _assemble(self.tree, values)

    def build(self, values: Sequence[Any]) -> Any:
        """One structure shaped like a sample, from one value per field."""
        return next(self.assemble([(value,) for value in values]))

    def encode(self) -> str:
        """The schema as a Python literal. Fingerprints include it, so it is a stored format."""
        fields = [
            (f.name, f.shape, None if f.dtype is None else dtype_to_descr(f.dtype)) for f in self.fields
        ]
        return repr((_plain(self.tree), fields))

    @staticmethod
    @lru_cache(maxsize=64)
    def decode(text: str) -> "Schema":
        tree, fields = ast.literal_eval(text)
        return Schema(
            _branches(tree),
            tuple(Field(name, shape, descr and descr_to_dtype(descr)) for name, shape, descr in fields),
        )


def is_text(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(is_text, value))
    return value is None or isinstance(value, str | bytes)


def is_number_list(value: Any) -> bool:
    """Lists of numbers, nested or not, count as arrays; other lists are containers."""
    return isinstance(value, list) and all(isinstance(v, _NUMBERS) or is_number_list(v) for v in value)


def field_array(value: Any, name: str) -> Array:
    """The value of one field as an array."""
    try:
        array = as_array(value)
    except ValueError as error:
        raise CollationError(f"Field {name!r} is ragged, so it cannot be stacked: {error}") from None
    if array.dtype.hasobject:
        raise CollationError(
            f"Field {name!r} holds a value of type {type(value).__name__}, which is not an array of numbers, "
            "a number or a string. Convert it in the dataset, or pass a collate_fn."
        )
    return array


def split(value: Any) -> tuple[str, tuple[Any, ...]] | None:
    """The kind and the keys of a container, or None for the value of a field."""
    if isinstance(value, Mapping):
        return "dict", tuple(value)
    if isinstance(value, tuple):
        if names := getattr(value, "_fields", None):
            return f"{type(value).__module__}:{type(value).__name__}", tuple(names)
        return "tuple", tuple(range(len(value)))
    if isinstance(value, list) and not is_number_list(value) and not is_text(value):
        return "list", tuple(range(len(value)))
    return None


def _walk(value: Any, path: str, fields: list[Field]) -> Branch | int:
    if container := split(value):
        kind, keys = container
        keys = tuple(key.item() if isinstance(key, np.generic) else key for key in keys)
        if odd := [key for key in keys if type(key) not in (str, int, bool, bytes)]:
            raise CollationError(f"The key {odd[0]!r} is not a string or an integer: pass a collate_fn.")
        items = value.values() if kind == "dict" else value
        paths = (f"{path}.{key}" if path else str(key) for key in keys)
        return Branch(kind, keys, tuple(map(_walk, items, paths, repeat(fields))))
    name = path or "sample"
    if is_text(value) and not is_number_list(value):
        fields.append(Field(name))
    else:
        array = field_array(value, name)
        fields.append(Field(name, array.shape, array.dtype.newbyteorder("=")))
    return len(fields) - 1


def _assemble(node: Branch | int, values: Sequence[Iterable[Any]]) -> Iterator[Any]:
    if isinstance(node, int):
        return iter(values[node])
    children = [_assemble(child, values) for child in node.children]
    if node.kind == "dict":
        return map(_dict_maker(len(children))(*node.keys), *children) if children else iter(dict, None)
    rows: Iterator[Any] = zip(*children, strict=False) if children else repeat(())
    if node.kind == "tuple":
        return rows
    return map(list if node.kind == "list" else _named_tuple(node.kind, node.keys)._make, rows)


@cache
def _dict_maker(size: int) -> Any:
    """`maker(*keys)(*values)` is a dict. A literal is three times as fast as `dict(zip(keys, values))`."""
    keys, values = ([f"{letter}{number}" for number in range(size)] for letter in "kv")
    items = map("{}: {}".format, keys, values)
    return eval(f"lambda {', '.join(keys)}: lambda {', '.join(values)}: {{{', '.join(items)}}}")


@cache
def _named_tuple(kind: str, keys: tuple[str, ...]) -> Any:
    """The sample's own class where this process has it, else one with the same name and fields."""
    module, name = kind.split(":")
    found = getattr(sys.modules.get(module), name, None)
    return found if getattr(found, "_fields", None) == keys else namedtuple(name, keys, rename=True)


def _plain(node: Branch | int) -> Any:
    return node if isinstance(node, int) else (node.kind, node.keys, tuple(map(_plain, node.children)))


def _branches(node: Any) -> Branch | int:
    return node if isinstance(node, int) else Branch(node[0], node[1], tuple(map(_branches, node[2])))
