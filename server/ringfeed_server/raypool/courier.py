"""A thread that keeps one actor alive, takes it jobs, and lands what it makes in the local slots."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from queue import SimpleQueue
from typing import Any, NamedTuple

from ringfeed_server.isolation import Crash
from ringfeed_server.jobs import Fill, Filled, Job, Reply
from ringfeed_server.raypool.actor import Outcome
from ringfeed_server.raypool.cluster import Cluster
from ringfeed_server.scheduler import TRIES
from ringfeed_server.worker import map_slot
from ringfeed_shared.errors import Error, MemoryBudgetError, WorkerCrashedError
from ringfeed_shared.memory import Mapping
from ringfeed_shared.protocol import Refused


class Work(NamedTuple):
    job: Job
    fds: Sequence[int]  # Open until the courier has answered.


class Command(Enum):
    PING = auto()
    QUIT = auto()


@dataclass(eq=False)
class Remote:
    """One actor, from its placement to its death."""

    number: int
    actor: Any
    label: str = ""
    inbox: SimpleQueue[Work | Command] = field(default_factory=SimpleQueue)


# What a courier reports. Whenever it does, it has finished writing to the slot.


class Placed(NamedTuple):
    remote: Remote


class Fit(NamedTuple):
    """It has the daemon's data, and has just answered."""

    remote: Remote


class Unfit(NamedTuple):
    remote: Remote
    error: Error


class Done(NamedTuple):
    remote: Remote
    reply: Reply | Crash  # After a crash the actor lives on.


class Lost(NamedTuple):
    remote: Remote
    cause: str


Report = Placed | Fit | Unfit | Done | Lost


class Courier:
    def __init__(
        self, number: int, cluster: Cluster, mapped: dict[int, Mapping], report: Callable[[Report], None]
    ) -> None:
        self._number, self._cluster, self._report = number, cluster, report
        self._mapped = mapped  # Shared by all couriers, of which one at a time has a given slot.
        self._false_starts = 0

    def run(self) -> None:
        while True:
            remote = Remote(self._number, self._cluster.new_actor())
            try:
                self._drive(remote)
                cause = "was stopped"
            except self._cluster.Failure as error:
                last_line = str(error).strip().rpartition("\n")[2]
                cause = f"was lost by Ray ({type(error).__name__}: {last_line:.300})"
            self._report(Lost(remote, cause))
            self._cluster.kill(remote.actor)
            if self._false_starts >= TRIES:
                problem = f"A Ray worker {cause} as it started, in each of {TRIES} tries."
                self._report(Unfit(remote, WorkerCrashedError(f"{problem} Does every node have ringfeed?")))
                return

    def _drive(self, remote: Remote) -> None:
        get, actor = self._cluster.get, remote.actor
        self._false_starts += 1
        remote.label = get(actor.label.remote())  # Waits for as long as the cluster has no free CPU.
        self._report(Placed(remote))
        refusal = get(actor.open.remote(self._cluster.cargo))
        self._false_starts = 0
        # An unfit actor keeps its CPU, or Ray would place one after another on the same node.
        self._report(Unfit(remote, refusal.exception()) if refusal else Fit(remote))
        while (command := remote.inbox.get()) is not Command.QUIT:
            if isinstance(command, Work):
                self._report(Done(remote, self._do(actor, *command)))
            else:
                get(actor.label.remote())
                self._report(Fit(remote))

    def _do(self, actor: Any, job: Job, fds: Sequence[int]) -> Reply | Crash:
        outcome: Outcome | None = self._cluster.get(actor.do.remote(job))
        if outcome is None:
            table = Mapping(fds[1], os.fstat(fds[1]).st_size).bytes()
            outcome = self._cluster.get(actor.do.remote(job, table))
        reply, data = outcome
        if data is not None and isinstance(job, Fill):
            size = reply.size if isinstance(reply, Filled) else job.size
            try:
                map_slot(self._mapped, job.slot, fds[0], size)[: len(data)] = data  # Without the GIL.
            except MemoryBudgetError as error:
                return Refused.because(error)
        return reply
