"""`pin_memory=True`: copies the next batch to pinned memory on a thread, while the trainer is in its step."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch
from torch.utils.data._utils import pin_memory


class Pinner:
    def __init__(self, device_type: str | None) -> None:
        self._device_type = device_type
        # A new thread would otherwise start a context on the first GPU.
        device = torch.accelerator.current_device_index()
        self._thread = ThreadPoolExecutor(1, "ringfeed-pin", torch.accelerator.set_device_index, (device,))
        self._pending: Future[Any] | None = None

    @property
    def is_busy(self) -> bool:
        return self._pending is not None

    def pin(self, batch: Any) -> Any:
        return pin_memory.pin_memory(batch, self._device_type)  # type: ignore[no-untyped-call]

    def start(self, take: Callable[[], Any]) -> None:
        """`take` is called here. Its batch, or its error, comes from `finish`."""
        try:
            self._pending = self._thread.submit(self.pin, take())
        except Exception as error:
            self._pending = Future()
            self._pending.set_exception(error)

    def finish(self) -> Any:
        pending, self._pending = self._pending, None
        assert pending is not None
        return pending.result()

    def discard(self) -> None:
        self._pending = None

    def close(self) -> None:
        self.discard()
        with suppress(RuntimeError):  # The collector may run this on the thread itself.
            self._thread.shutdown()
