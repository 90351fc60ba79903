"""Collation for samples of varying length."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass
from numbers import Integral, Real
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from ringfeed_shared.collation import stack
from ringfeed_shared.errors import CollationError
from ringfeed_shared.schema import Branch, Field, Schema, field_array, is_text, split
from ringfeed_shared.tensors import Array

_dtype_and_axes = attrgetter("dtype", "ndim")


@dataclass(frozen=True)
class Pad:
    """A `collate_fn` that pads arrays, lists and tensors to the longest of the batch, and stacks the rest.

    Fields are named by key or by position, with dots where they are nested.

    Args:
        value: What to pad with: one number, or a dict by field, in which a missing field means 0.
        multiple_of: The padded length is rounded up to a multiple of this.
        lengths: Add each padded field's true lengths. A dict gets `<field>_lengths`; anything else becomes
            a tuple with them at its end. A string names one entry for fields that are all equally long.
        mask: The same for a boolean mask that is true at real items, after the lengths.
        fields: The fields to pad. By default, all that have an axis.
        axis: The axis of a sample along which its length varies.
        side: "right" or "left".
    """

    value: float | Mapping[Any, float] = 0
    multiple_of: int = 1
    _: KW_ONLY
    lengths: bool | str = False
    mask: bool | str = False
    fields: Sequence[str | int] | None = None
    axis: int = 0
    side: str = "right"

    def __post_init__(self) -> None:
        _require(isinstance(self.multiple_of, Integral), "multiple_of", "an integer", self.multiple_of)
        _require(isinstance(self.axis, Integral), "axis", "an integer", self.axis)
        _require(isinstance(self.lengths, bool | str), "lengths", "a bool or a name", self.lengths)
        _require(isinstance(self.mask, bool | str), "mask", "a bool or a name", self.mask)
        _require(isinstance(self.fields, list | tuple | None), "fields", "a list of names", self.fields)
        _require(self.multiple_of >= 1, "multiple_of", "at least 1", self.multiple_of, ValueError)
        _require(self.side in ("left", "right"), "side", "'left' or 'right'", self.side, ValueError)
        value = self.value
        plain = {
            "value": {str(k): _number(v) for k, v in value.items()}
            if isinstance(value, Mapping)
            else _number(value),
            "multiple_of": int(self.multiple_of),
            "axis": int(self.axis),
            "fields": None if self.fields is None else tuple(map(str, self.fields)),
        }
        vars(self).update(plain)

    def encode(self) -> str:
        """The options as JSON. Equal options give equal text."""
        return json.dumps(asdict(self), sort_keys=True)

    @classmethod
    def decode(cls, text: str) -> "Pad":
        """The inverse of `encode`. Any other text is a ValueError."""
        try:
            return cls(**json.loads(text))
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"These are not the options of a Pad: {error}") from None

    def __hash__(self) -> int:
        return hash(self.encode())

    def __call__(self, samples: Sequence[Any]) -> Any:
        if not len(samples):
            raise CollationError("Pad needs at least one sample.")
        columns: list[tuple[str, list[Any]]] = []
        tree = _transpose(list(samples), "", columns)
        sizes: dict[str, tuple[Array, int]] = {}  # Each padded field's true lengths and its padded length.
        batch = Schema(tree, ()).build([self._collate(name, values, sizes) for name, values in columns])
        named = {*(self.value if isinstance(self.value, Mapping) else ()), *(self.fields or ())}
        if unknown := named - sizes.keys():
            raise CollationError(f"Pad names {sorted(unknown)}, but the padded fields are {list(sizes)}.")
        if not self.lengths and not self.mask:
            return batch
        extras = [(name, lengths) for name, (lengths, _) in _name_extras(self.lengths, "lengths", sizes)]
        extras += [(name, self._mask(*size)) for name, size in _name_extras(self.mask, "mask", sizes)]
        if not isinstance(batch, dict):
            return (*((batch,) if isinstance(tree, int) else batch), *(extra for _, extra in extras))
        for name, extra in extras:
            if name in batch:
                raise CollationError(f"Pad would overwrite the field {name!r}: choose another name for it.")
            batch[name] = extra
        return batch

    def _collate(self, name: str, values: list[Any], sizes: dict[str, tuple[Array, int]]) -> Any:
        example = _telling(values)
        is_empty = _is_empty_list(example)
        if is_text(example) and not is_empty:
            return stack([{name: value} for value in (example, *values)]).columns[0][1:]
        fill = self.value.get(name, 0) if isinstance(self.value, Mapping) else self.value
        first = np.full(0, fill) if is_empty else field_array(example, name)
        if not first.ndim or (self.fields is not None and name not in self.fields):
            return stack([{name: value} for value in values]).columns[0]
        if not -first.ndim <= self.axis < first.ndim:
            raise CollationError(f"Field {name!r} has no axis {self.axis}: its shape is {first.shape}.")
        axis, dtype = self.axis % first.ndim, first.dtype.newbyteorder("=")
        before, after = first.shape[:axis], first.shape[axis + 1 :]
        empty = np.empty((*before, 0, *after), dtype)  # An empty list has no dtype and no shape of its own.
        arrays = values
        if set(map(type, values)) != {np.ndarray}:
            arrays = [empty if _is_empty_list(value) else field_array(value, name) for value in values]
        # With one axis, the shapes cannot differ in anything but the length.
        alike = set(map(_dtype_and_axes, arrays)) == {(dtype, 1)} and first.ndim == 1
        for array in () if alike else arrays:
            same_dtype = array.dtype == dtype or array.dtype.newbyteorder("=") == dtype
            shape = array.shape
            if not same_dtype or (len(shape), shape[:axis], shape[axis + 1 :]) != (first.ndim, before, after):
                raise CollationError(
                    f"Field {name!r} is {_describe(first)} in one sample and {_describe(array)} in another, "
                    f"but only the length of axis {axis} may vary."
                )
        items = [array.swapaxes(0, axis) for array in arrays] if axis else arrays
        lengths = list(map(len, items))
        width = -(-max(lengths) // self.multiple_of) * self.multiple_of
        padded = np.full((len(arrays), *before, width, *after), _exactly(fill, dtype, name), dtype)
        by_item = padded.swapaxes(1, axis + 1)
        is_left = self.side == "left"
        for row, item, length in zip(by_item, items, lengths, strict=True):
            if is_left:
                row[width - length :] = item
            else:
                row[:length] = item
        sizes[name] = np.array(lengths, np.int64), width
        return padded

    def _mask(self, lengths: Array, width: int) -> Array:
        places = np.arange(width)
        return (places[::-1] if self.side == "left" else places) < lengths[:, None]


def _require(holds: bool, name: str, rule: str, value: Any, error: type[Exception] = TypeError) -> None:
    if not holds:
        raise error(f"Pad's {name} must be {rule}, not {value!r}.")


def _number(value: Any) -> float:
    _require(isinstance(value, Real | np.bool_), "value", "a number or a dict of numbers", value)
    return int(value) if isinstance(value, Integral | np.bool_) else float(value)


def _exactly(fill: float, dtype: np.dtype[Any], name: str) -> Array:
    """`fill` in `dtype`. A float may be rounded; nothing may wrap around, overflow or lose a fraction."""
    if fill == 0:
        return np.zeros((), dtype)
    if dtype.kind in "biufc" and (isinstance(fill, float) or -(2**63) <= fill < 2**64):
        with np.errstate(all="ignore"):
            cast: Array = np.array(fill).astype(dtype)
        if np.isfinite(cast) == np.isfinite(fill) if dtype.kind in "fc" else cast.item() == fill:
            return cast
    raise CollationError(
        f"Field {name!r} is {Field('', (), dtype).type_name}, which cannot be padded with {fill}. "
        "Convert the field, or give Pad a value for each field."
    )


def _describe(array: Array) -> str:
    return f"{Field('', (), array.dtype).type_name} of shape {array.shape}"


def _is_empty_list(value: Any) -> bool:
    return isinstance(value, list) and not value


def _telling(values: list[Any]) -> Any:
    """The first value that shows its field's type."""
    return next((value for value in values if not _is_empty_list(value)), values[0])


def _transpose(values: list[Any], path: str, columns: list[tuple[str, list[Any]]]) -> Branch | int:
    """The structure of the samples. Each field's name and values are appended to `columns`."""
    container = split(_telling(values))
    if container is None:
        columns.append((path or "sample", values))
        return len(columns) - 1
    kind, keys = container
    allowed = Mapping if kind == "dict" else (tuple, list)
    alike = all(issubclass(each, allowed) for each in set(map(type, values)))
    alike = alike and set(map(len, values)) == {len(keys)}
    if not alike or (kind == "dict" and set().union(*values) != set(keys)):
        raise CollationError(
            f"The samples differ in the structure of {path or 'the sample'!r}, where one has the entries "
            f"{list(keys)}. Only arrays, tensors and lists of numbers are padded."
        )
    children = [
        _transpose(list(map(itemgetter(at), values)), f"{path}.{key}" if path else str(key), columns)
        for at, key in zip(keys if kind == "dict" else range(len(keys)), keys, strict=True)
    ]
    return Branch(kind, keys, tuple(children))


def _name_extras(
    option: bool | str, suffix: str, sizes: dict[str, tuple[Array, int]]
) -> list[tuple[str, tuple[Array, int]]]:
    if not option:
        return []
    if option is True:
        return [(f"{name}_{suffix}", size) for name, size in sizes.items()]
    if len({lengths.tobytes() for lengths, _ in sizes.values()}) != 1:
        raise CollationError(
            f"{suffix}={option!r} needs padded fields of equal length, which {list(sizes)} are not. "
            f"Pass {suffix}=True for one entry per field."
        )
    return [(option, next(iter(sizes.values())))]
