"""Calls back when a descriptor is readable."""

import select
from collections.abc import Callable


class Reactor:
    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._callbacks: dict[int, Callable[[], object]] = {}

    def watch(self, fd: int, callback: Callable[[], object]) -> None:
        """`callback` must not block, and may be called when there is nothing to read."""
        self._epoll.register(fd, select.EPOLLIN)
        self._callbacks[fd] = callback

    def unwatch(self, fd: int) -> None:
        if self._callbacks.pop(fd, None):
            self._epoll.unregister(fd)

    def run_once(self, timeout_s: float | None) -> None:
        for fd, _ in self._epoll.poll(timeout_s):
            if callback := self._callbacks.get(fd):
                callback()
