"""Casts that never change an integer's value, truncate a fraction or overflow."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ringfeed_shared.errors import DatasetError
from ringfeed_shared.tensors import Array

DTypes = DTypeLike | Mapping[Any, DTypeLike] | None  # One type for every field of numbers, or one by field.
Cast = Callable[[Array, Array], None]  # Called as (out, values).

NUMBER_KINDS = "biufc"


class LossyCastError(Exception):
    """The caller knows which field and file the value is from, and raises the error that the user sees."""

    def __init__(self, row: int, value: Any) -> None:
        self.row, self.value = row, value


def number_type(dtype: Any) -> np.dtype[Any]:
    try:
        found: np.dtype[Any] = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        found = np.dtype(object)
    if found.kind not in NUMBER_KINDS:
        raise DatasetError(
            f"dtype={dtype!r} is not one of NumPy's number types, such as 'int32' or 'float32'."
        )
    return found


def types_by_field(dtype: DTypes, stored: Mapping[str, np.dtype[Any]]) -> Sequence[np.dtype[Any] | None]:
    """The type that `dtype` asks for in each field, or None where the stored type stays."""
    if not isinstance(dtype, Mapping):
        common = None if dtype is None else number_type(dtype)
        return [None if kind.kind in "OSTU" else common for kind in stored.values()]
    asked = {str(name): number_type(kind) for name, kind in dtype.items()}
    if unknown := [name for name in asked if name not in stored]:
        raise DatasetError(f"dtype names the field {unknown[0]!r}, but the fields are {list(stored)}.")
    return [asked.get(name) for name in stored]


def is_castable(source: np.dtype[Any], target: np.dtype[Any]) -> bool:
    return source.kind in "biuf" or source.kind == target.kind


@cache
def caster(source: np.dtype[Any], target: np.dtype[Any]) -> Cast:
    """The cheapest cast from `source` to `target` that raises LossyCastError rather than lose a value."""
    if source.kind in "iu":
        (lowest, highest), (low, high) = _exact_range(source), _exact_range(target)
        # NumPy calls int64 to float64 safe, which it is not.
        return _copy if low <= lowest and highest <= high else partial(_cast_integers, low, high)
    if np.can_cast(source, target):
        return _copy
    return _cast_floats if target.kind in "fc" else _cast_exactly


def _exact_range(dtype: np.dtype[Any]) -> tuple[int, int]:
    """A range in which `dtype` holds every integer."""
    if dtype.kind in "fc":
        limit = 2 ** (int(np.finfo(dtype).nmant) + 1)
        return -limit, limit
    return (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def _copy(out: Array, values: Array) -> None:
    np.copyto(out, values, casting="unsafe")


def _cast_integers(low: int, high: int, out: Array, values: Array) -> None:
    # One pass settles the usual case: the union of all bits bounds every value, if none is negative.
    if 0 <= int(np.bitwise_or.reduce(values, axis=None)) <= high or (
        low <= int(values.min()) and int(values.max()) <= high
    ):
        _copy(out, values)
    else:
        _cast_exactly(out, values)


def _cast_floats(out: Array, values: Array) -> None:
    """Rounding is what a narrower float is asked for; turning a number into infinity is not."""
    try:
        with np.errstate(all="ignore", over="raise"):
            _copy(out, values)
    except FloatingPointError:
        with np.errstate(all="ignore"):
            _refuse(np.isinf(values.astype(out.dtype)) & np.isfinite(values), values)
        raise


def _cast_exactly(out: Array, values: Array) -> None:
    with np.errstate(all="ignore"):
        _copy(out, values)
        lost = out.real.astype(values.dtype) != values
        # A value that wraps or saturates can survive the round trip: it shows only against the range.
        for held, integers in ((values, out.dtype), (out.real, values.dtype)):
            if integers.kind in "iu":
                lost |= _outside(held, *_exact_range(integers))
    _refuse(lost, values)


def _outside(values: Array, low: int, high: int) -> Array:
    outside: Array
    if values.dtype.kind == "f":  # `high + 1` is a power of two, which a float holds exactly.
        outside = (values < float(low)) | (values >= float(high + 1)) | np.isinf(values)
    else:
        lowest, highest = _exact_range(values.dtype)
        outside = (values < max(low, lowest)) | (values > min(high, highest))
    return outside


def _refuse(lost: Array, values: Array) -> None:
    if lost.any():
        first = np.unravel_index(lost.argmax(), lost.shape)
        raise LossyCastError(int(first[0]), values[first].item())
