"""A batch of any form, pickled with its arrays and tensors out of band so that they can live in a slot."""

import io
import pickle
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ringfeed_shared.memory import Bytes
from ringfeed_shared.tensors import Array, as_array, as_tensor


def pack(batch: Any, store: Callable[[pickle.PickleBuffer], object]) -> bytes:
    """The pickle of `batch`. `store` is given the bytes of each array, and must return None."""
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
        elif kind.__name__ == "Tensor" and _is_plain_tensor(value):
            return _tensor, _parts(as_array(value))
        return NotImplemented


def _is_plain_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    if torch is None or type(value) is not torch.Tensor:
        return False
    special = value.requires_grad or value.is_quantized or value.is_nested or value.__dict__
    return bool(value.is_cpu and value.layout is torch.strided and not special and value.numel())


def _parts(array: Array) -> tuple[Any, ...]:
    """An array's bytes, dtype and shape, and the transposition that keeps a layout such as channels-last."""
    axes = None
    if not array.flags.c_contiguous:
        by_stride = np.argsort([-abs(stride) for stride in array.strides], kind="stable")
        array, axes = np.ascontiguousarray(array.transpose(by_stride)), np.argsort(by_stride).tolist()
    dtype = array.dtype
    data = array.reshape(-1).view(np.uint8)
    if not data.flags.writeable:
        data = data.copy()  # Pickle would make the trainer's view read-only too.
    return pickle.PickleBuffer(data.data), dtype.str if dtype.kind in "biufc" else dtype, array.shape, axes


def _array(data: Bytes, dtype: Any, shape: tuple[int, ...], axes: list[int] | None) -> Array:
    array: Array = np.asarray(data).view(dtype).reshape(shape)
    return array if axes is None else array.transpose(axes)


def _tensor(*parts: Any) -> Any:
    return as_tensor(_array(*parts))
