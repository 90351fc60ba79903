"""A batch of any form, pickled with its arrays and tensors out of band so that they can live in a slot."""

import io
import pickle
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ringfeed_shared.memory import Bytes
from ringfeed_shared.tensors import Array, as_array, as_tensor


def pack(batch: Any, store: Callable[[pickle.PickleBuffer], object] | None) -> bytes:
    """The pickle of `batch`. `store` is given the bytes of each array, and must return None.

    Without it they stay in the pickle.
    """
    stream = io.BytesIO()
    _Pickler(stream, 5, buffer_callback=store).dump(batch)
    return stream.getvalue()


def unpack(data: bytes, buffers: Iterable[Bytes]) -> Any:
    """The batch, with its arrays on the memory of `buffers`."""
    return pickle.loads(data, buffers=buffers)


class _Pickler(pickle.Pickler):
    # NumPy's own pickles name private modules, which differ between the releases on the two sides.
    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is np.ndarray:
            if not value.dtype.hasobject and value.size:
                return _array, _parts(value)
        elif kind.__name__ == "Tensor":
            if (array := _plain_tensors_array(value)) is not None:
                return (_tensor, _parts(array)) if array.size else NotImplemented
            if "sparse" in str(getattr(value, "layout", "")):
                return _sparse_tensor, value.__reduce_ex__(5)
        return NotImplemented


def _plain_tensors_array(value: Any) -> Array | None:
    torch = sys.modules.get("torch")
    if torch is None or type(value) is not torch.Tensor or value.__dict__:
        return None
    try:
        array: Array = value.numpy()
    except (TypeError, RuntimeError):  # It refuses all that is special, and also types that NumPy lacks.
        special = value.requires_grad or value.is_quantized or value.is_nested
        return as_array(value) if value.is_cpu and value.layout is torch.strided and not special else None
    return array


def _parts(array: Array) -> tuple[Any, ...]:
    """An array's bytes, dtype and shape, and the transposition that keeps a layout such as channels-last."""
    axes, dtype, flags = None, array.dtype, array.flags
    is_numeric = dtype.kind in "biufc"
    if is_numeric and flags.carray and dtype.isnative:
        return pickle.PickleBuffer(array), dtype.str, array.shape, None  # type: ignore[arg-type, unused-ignore]
    if not flags.c_contiguous:
        by_stride = np.argsort([-abs(stride) for stride in array.strides], kind="stable")
        array, axes = np.ascontiguousarray(array.transpose(by_stride)), np.argsort(by_stride).tolist()
    data = array.reshape(-1).view(np.uint8)
    if not data.flags.writeable:
        data = data.copy()  # Pickle would make the trainer's view read-only too.
    return pickle.PickleBuffer(data.data), dtype.str if is_numeric else dtype, array.shape, axes


def _array(data: Bytes, dtype: Any, shape: tuple[int, ...], axes: list[int] | None) -> Array:
    array: Array = np.ndarray(shape, dtype, data)
    return array if axes is None else array.transpose(axes)


def _tensor(*parts: Any) -> Any:
    return as_tensor(_array(*parts))


def _sparse_tensor(rebuild: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    tensor = rebuild(*arguments)
    sys.modules["torch"]._utils._validate_loaded_sparse_tensors()  # Until this call, torch keeps every one.
    return tensor
