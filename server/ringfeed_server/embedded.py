"""Starts a private producer for one loader."""

import os
import secrets
import select
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from multiprocessing.context import BaseContext
from typing import Any

from ringfeed_server.processes import detach, flush_output, fork
from ringfeed_server.settings import Settings
from ringfeed_server.supervisor import Hooks, Supervisor
from ringfeed_shared.limits import memory_limit
from ringfeed_shared.source import Source

DATASET = "embedded"
_NAME = "ringfeed"


@cache
def embedded_settings(workers: int, *, replaces_workers: bool) -> Settings:
    # The ring takes only what the trainer's window needs; this is the ceiling.
    return Settings(workers, memory_limit() // 2, replaces_workers=replaces_workers)


class EmbeddedProducer:
    """It stops at end-of-file on its lifeline: on `stop`, or when this process dies."""

    def __init__(self) -> None:
        self.address = f"\0ringfeed-{secrets.token_hex(12)}"
        self.lifeline, self._their_end = socket.socketpair()
        self._join: Callable[[], object] = lambda: None

    def start(self, source: Source, settings: Settings, context: BaseContext | None = None) -> None:
        """Fork, or start in the way of a multiprocessing `context`. A forked child must close `lifeline`."""
        with self._their_end, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(self.address)
            listener.listen(socket.SOMAXCONN)
            arguments = source, settings, listener, self._their_end
            if context is None or context.get_start_method() == "fork":
                pid = fork(_NAME, lambda: _supervise(*arguments), dies_with_parent=False)
                self._join = lambda: os.waitpid(pid, 0)
            else:
                process = context.Process(target=_detach_and_supervise, args=arguments, daemon=True)  # type: ignore[attr-defined]
                process.start()
                self._join = lambda: (process.join(), process.close())

    def has_died(self) -> bool:
        poller = select.poll()
        poller.register(self.lifeline, select.POLLIN)
        return bool(poller.poll(0))

    def stop(self) -> None:
        with suppress(OSError):
            self.lifeline.shutdown(socket.SHUT_RDWR)  # Reaches it even if a copy of the descriptor lives on.
        self.lifeline.close()

    def join(self) -> None:
        """Wait until a stopped producer and its workers are gone."""
        join, self._join = self._join, lambda: None
        with suppress(ChildProcessError):
            join()


def _supervise(source: Source, settings: Settings, listener: socket.socket, lifeline: socket.socket) -> None:
    Supervisor({DATASET: source}, settings, listener, Hooks(lifeline=lifeline)).run()


def _detach_and_supervise(*arguments: Any) -> None:
    detach(_NAME)
    _supervise(*arguments)
    flush_output()
    os._exit(0)  # As a forked one does. The event loop's thread may still be running.
