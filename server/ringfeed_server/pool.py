"""The workers, as the event loop sees them."""

import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Protocol

from ringfeed_server.jobs import JOBS, Catalog, Exited, Forget, Job, Kill, Reply, Spawned
from ringfeed_server.reactor import Reactor
from ringfeed_shared.channel import Channel
from ringfeed_shared.errors import Error


class PoolEvents(Protocol):
    """Call these on the loop's thread, from a callback of the reactor."""

    def worker_started(self, worker: int, lane: int, label: str) -> None: ...

    def worker_replied(self, worker: int, reply: Reply) -> None: ...

    def worker_retired(self, worker: int) -> None:
        """It is to get no further job."""

    def worker_died(self, worker: int, cause: str) -> None:
        """Only once nothing more can be written to the slot of its job."""

    def pool_failed(self, error: Error) -> None:
        """It can give no worker. Trainers are told why, and the producer stops."""


class PoolContext(NamedTuple):
    reactor: Reactor
    events: PoolEvents
    supervisor: Channel


class Pool(Protocol):
    def supervisor_said(self, message: Catalog | Spawned | Exited) -> None: ...

    def start(self, worker: int, job: Job, fds: Sequence[int]) -> None:
        """`fds` are the slot's and the table's, and are only borrowed."""

    def kill(self, worker: int) -> None: ...

    def forget(self, slots: Sequence[int]) -> None:
        """These slots have been closed."""


@dataclass
class _Process:
    channel: Channel
    busy: bool = False
    outdated: bool = False
    closed_slots: list[int] = field(default_factory=list)


class LocalPool:
    """Processes that the supervisor forks. Each has its own channel, so that a stuck one blocks no other."""

    def __init__(self, context: PoolContext) -> None:
        self._reactor, self._events, self._supervisor = context
        self._processes: dict[int, _Process] = {}

    def supervisor_said(self, message: Catalog | Spawned | Exited) -> None:
        if isinstance(message, Spawned):
            channel = Channel(socket.socket(fileno=self._supervisor.fds.popleft()), JOBS)
            self._processes[message.worker] = _Process(channel)
            self._reactor.watch(channel.fileno(), partial(self._hear, message.worker))
            self._events.worker_started(message.worker, message.lane, f"pid {message.pid}")
        elif isinstance(message, Exited):
            self._hear(message.worker)
            self._hang_up(message.worker)
            self._events.worker_died(*message)
        else:
            for worker, process in list(self._processes.items()):
                process.outdated = True
                self._events.worker_retired(worker)
                self._while_idle(worker)

    def start(self, worker: int, job: Job, fds: Sequence[int]) -> None:
        process = self._processes[worker]
        process.busy = True
        with suppress(ConnectionError):  # It has just died, and the supervisor will say so.
            process.channel.send(job, fds)

    def kill(self, worker: int) -> None:
        self._supervisor.send(Kill(worker))

    def forget(self, slots: Sequence[int]) -> None:
        for worker, process in list(self._processes.items()):
            process.closed_slots += slots
            self._while_idle(worker)

    def _hear(self, worker: int) -> None:
        process = self._processes.get(worker)
        try:
            if process and (reply := process.channel.receive()) is not None:
                process.busy = False
                self._events.worker_replied(worker, reply)
                self._while_idle(worker)
        except EOFError:
            self._hang_up(worker)
            self.kill(worker)  # In case it only closed its descriptors.

    def _while_idle(self, worker: int) -> None:
        process = self._processes[worker]
        if process.busy:
            return
        if process.outdated:
            self._hang_up(worker)
        elif process.closed_slots:
            with suppress(OSError):
                process.channel.send(Forget(tuple(process.closed_slots)), wait=False)
                process.closed_slots.clear()

    def _hang_up(self, worker: int) -> None:
        if process := self._processes.pop(worker, None):
            self._events.worker_retired(worker)
            self._reactor.unwatch(process.channel.fileno())
            process.channel.close()
