"""`framework="torch"`: tensors on the batch's own memory, or copies of them on a device."""

from typing import Any

import numpy as np
import torch

from ringfeed._convert import Convert, FrameworkConverter, map_leaves
from ringfeed_shared.tensors import as_tensor, carried_type


def torch_converter(device: Any) -> "TorchConverter":
    device = None if device is None else torch.device(device)
    return CudaConverter(device) if device and device.type == "cuda" else TorchConverter(device)


class TorchConverter(FrameworkConverter):
    def __init__(self, device: torch.device | None) -> None:
        self._device = device

    def for_numbers(self, dtype: np.dtype[Any]) -> Convert:
        # One tensor per batch, never views of one per run: those would share a storage and a version counter.
        wrap: Convert = as_tensor if carried_type(dtype) else torch.from_numpy
        return wrap if self._device is None else lambda array: self._move(wrap(array))

    def leaf(self, value: Any) -> Any:
        if self._device is not None and _moves_itself(value):
            return self._move(value)
        return value if isinstance(value, torch.Tensor) else super().leaf(value)

    def _move(self, value: Any) -> Any:
        return value.to(self._device)


class CudaConverter(TorchConverter):
    """Copies through pinned memory on a side stream, and waits for the copy on the thread that began it.

    So a slot is never read after its arrays have died, and the trainer's stream has nothing to wait for.
    """

    works_ahead = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream: Any = None

    def start_pass(self) -> None:
        if not torch.cuda.is_available():
            raise RuntimeError(
                f"device={str(self._device)!r} needs a GPU, and torch finds none. Leave device out."
            )
        # "cuda" means the trainer's current GPU, which launchers choose after the loader is made.
        assert self._device is not None
        index = torch.cuda.current_device() if self._device.index is None else self._device.index
        if self._stream is None or self._stream.device.index != index:
            self._stream = torch.cuda.Stream(index)  # type: ignore[no-untyped-call]

    def _move(self, value: Any) -> Any:
        if not _is_dense_tensor(value) or not value.is_cpu:
            return value  # It is moved on the trainer's stream, in hand_over.
        stream = self._stream
        with torch.cuda.stream(stream):
            pinned = value.pin_memory()
            moved = pinned.to(stream.device, non_blocking=True)
        stream.synchronize()
        return moved

    def hand_over(self, batch: Any) -> Any:
        return map_leaves(self._adopt, batch)

    def _adopt(self, value: Any) -> Any:
        device = self._stream.device
        if _is_dense_tensor(value) and value.device == device:
            # Or the allocator could give its memory to the next copy while the step still reads it.
            value.record_stream(torch.cuda.current_stream(device))
            return value
        return value.to(device) if _moves_itself(value) else value


def _moves_itself(value: Any) -> bool:
    return callable(getattr(value, "to", None))


def _is_dense_tensor(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout is torch.strided and not value.is_nested
