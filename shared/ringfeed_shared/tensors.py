"""Between NumPy arrays and framework tensors, with no copy and without importing a framework.

NumPy has no bfloat16 or float8. Such values travel in a *carrier*: a structured dtype with one unsigned
field of the same width, named after the real type.
"""

import sys
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_CARRIER = "ringfeed:"


def _carrier(name: str, itemsize: int) -> np.dtype[Any]:
    return np.dtype([(_CARRIER + name, f"u{itemsize}")])


def carried_type(dtype: np.dtype[Any]) -> str | None:
    """The name of the type that `dtype` carries, if it is a carrier."""
    if dtype.names and dtype.names[0].startswith(_CARRIER):
        return dtype.names[0].removeprefix(_CARRIER)
    return None


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def as_array(value: Any) -> Array:
    """Any array-like as a plain array, sharing its memory where that is possible."""
    if is_tensor(value):
        return _tensor_as_array(value)
    array = np.asarray(value)
    if array.dtype.isbuiltin == 2 and array.dtype.type.__module__ == "ml_dtypes":
        array = array.view(_carrier(array.dtype.name, array.itemsize))
    return array


def _tensor_as_array(tensor: Any) -> Array:
    try:
        return cast(Array, tensor.numpy(force=True))
    except TypeError:
        if not tensor.is_floating_point():
            raise
        width = tensor.element_size()
        bits = tensor.detach().view(getattr(sys.modules["torch"], f"int{8 * width}"))
        return _tensor_as_array(bits).view(_carrier(str(tensor.dtype).removeprefix("torch."), width))


def as_tensor(array: Array) -> Any:
    """A torch tensor on the memory of `array`."""
    import torch

    name = carried_type(array.dtype)
    if name is None:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, name))


def without_carrier(array: Array) -> Array:
    """`array` in the type that it carries, for NumPy and JAX."""
    name = carried_type(array.dtype)
    if name is None:
        return array
    try:
        import ml_dtypes
    except ImportError:
        raise TypeError(f'NumPy has no {name}: pass framework="torch", or install ml_dtypes.') from None
    viewed: Array = array.view(getattr(ml_dtypes, name))
    return viewed
