"""Ray's actors, as the event loop sees them. Threads only post reports: all state here is the loop's."""

import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import NamedTuple

from ringfeed_server.config.options import parse_seconds
from ringfeed_server.isolation import Crash
from ringfeed_server.jobs import Catalog, Exited, Job, Spawned
from ringfeed_server.pool import Pool, PoolContext
from ringfeed_server.raypool.cargo import witness
from ringfeed_server.raypool.cluster import JOIN_ADVICE, Cluster, knock
from ringfeed_server.raypool.courier import (
    Command,
    Courier,
    Done,
    Fit,
    Lost,
    Placed,
    Remote,
    Report,
    Unfit,
    Work,
)
from ringfeed_shared import memory
from ringfeed_shared.errors import DaemonError, Error
from ringfeed_shared.source import Source

log = logging.getLogger("ringfeed")

_PATIENCE_VARIABLE = "RINGFEED_RAY_TIMEOUT"
_PATIENCE_SECONDS = 120.0  # With no worker at all. Ray takes up to a minute to give up on a silent node.


def ray_pool(address: str, sources: Mapping[str, Source], workers: int) -> Callable[[PoolContext], Pool]:
    """For `Settings(pool=...)`: `workers` actors on the cluster at `address`, serving `sources` by name."""
    text = os.environ.get(_PATIENCE_VARIABLE) or str(_PATIENCE_SECONDS)
    try:
        patience_s = parse_seconds(text)
    except ValueError as error:
        raise DaemonError(f"{_PATIENCE_VARIABLE}={error}") from None
    return partial(RayPool, address, dict(sources), workers, patience_s)


class _Connected(NamedTuple):
    cluster: Cluster


_Mail = Report | _Connected | Error | threading.Timer  # What other threads post. A timer has run out.


@dataclass
class _Seat:
    """A remote's place in the scheduler."""

    worker: int
    remote: Remote
    offered: bool = False
    busy: bool = False
    fds: list[int] = field(default_factory=list)


class RayPool:
    def __init__(
        self,
        address: str,
        sources: Mapping[str, Source],
        workers: int,
        patience_s: float,
        context: PoolContext,
    ) -> None:
        self._address, self._sources, self._workers, self._patience_s = address, sources, workers, patience_s
        self._events = context.events
        self._cluster: Cluster | None = None
        self._numbers = count()
        self._seats: dict[Remote, _Seat] = {}
        self._by_worker: dict[int, _Seat] = {}
        self._checked: set[Remote] = set()  # Until serving starts.
        self._mapped: dict[int, memory.Mapping] = {}  # By slot.
        self._serving = False
        self._expected = workers
        self._last_problem = ""
        self._timer: threading.Timer | None = None
        self._mail: deque[_Mail] = deque()
        self._bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        context.reactor.watch(self._bell, self._read_mail)

    def supervisor_said(self, message: Catalog | Spawned | Exited) -> None:
        assert isinstance(message, Catalog)  # And the only one: the supervisor refuses to reload.
        self._in_thread(partial(self._connect, {key: name for name, key in message.datasets}))

    def start(self, worker: int, job: Job, fds: Sequence[int]) -> None:
        seat = self._by_worker[worker]
        seat.busy, seat.fds = True, list(map(os.dup, fds))
        seat.remote.inbox.put(Work(job, tuple(seat.fds)))

    def kill(self, worker: int) -> None:
        assert self._cluster is not None
        remote = self._by_worker[worker].remote
        remote.inbox.put(Command.QUIT)  # In case its reply is already on the way.
        self._in_thread(partial(self._cluster.kill, remote.actor))

    def forget(self, slots: Sequence[int]) -> None:
        for slot in slots:
            self._mapped.pop(slot, None)

    # On other threads.

    def _in_thread(self, function: Callable[[], None]) -> None:
        def run() -> None:
            try:
                function()
            except Error as error:
                self._post(error)
            except Exception as error:
                log.exception("Ray failed.")
                self._post(DaemonError(f"The Ray cluster at {self._address} failed: {error!r}"))

        threading.Thread(target=run, name="ringfeed-ray", daemon=True).start()

    def _connect(self, names: Mapping[str, str]) -> None:
        knock(self._address)
        evidence = {name: witness(name, source) for name, source in self._sources.items()}
        self._wait_for_workers()
        self._post(_Connected(Cluster(self._address, names, self._sources, evidence)))

    def _wait_for_workers(self) -> None:
        timer = self._timer = threading.Timer(self._patience_s, lambda: self._post(timer))
        timer.daemon = True
        timer.start()

    def _post(self, mail: _Mail) -> None:
        self._mail.append(mail)
        os.eventfd_write(self._bell, 1)

    # On the loop's thread.

    def _read_mail(self) -> None:
        with suppress(BlockingIOError):
            os.eventfd_read(self._bell)
        while self._mail:
            match mail := self._mail.popleft():
                case Done(remote, Crash(cause)):
                    self._vacate(remote, cause)
                    self._offer(self._seat(remote))
                case Done(remote, reply):
                    assert not isinstance(reply, Crash)
                    self._events.worker_replied(self._end_job(self._seats[remote]), reply)
                case Placed(remote):
                    self._seat(remote)
                case Fit(remote) if self._serving:
                    self._offer(self._seats[remote])
                case Fit(remote):
                    self._checked.add(remote)
                    self._serve_once_checked()
                case Lost(remote, cause):
                    self._lose(remote, cause)
                case Unfit(remote, error) if self._serving:
                    log.error("A Ray worker is left unused. %s", error)
                    self._last_problem = f" {error}"
                    self._vacate(remote, "was unfit")
                case Unfit(_, error):
                    self._events.pool_failed(error)
                case _Connected(cluster):
                    self._start_couriers(cluster)
                case Error():
                    self._events.pool_failed(mail)
                case _ if mail is self._timer:
                    self._time_is_up()
            if not self._seats and self._timer is None and self._cluster:
                self._wait_for_workers()

    def _start_couriers(self, cluster: Cluster) -> None:
        self._cluster, self._expected = cluster, max(min(self._workers, cluster.cpus), 1)
        if cluster.cpus < self._workers:
            log.warning("The Ray cluster has %d CPUs for %d workers.", cluster.cpus, self._workers)
        for number in range(self._workers):
            self._in_thread(Courier(number, cluster, self._mapped, self._post).run)

    def _serve_once_checked(self) -> None:
        """No work is done before every node has been checked, so that a bad one stops the daemon at once."""
        if not self._serving and len(self._checked) >= self._expected:
            self._serving = True
            self._stop_waiting()
            for remote in self._checked:
                self._offer(self._seats[remote])

    def _stop_waiting(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _time_is_up(self) -> None:
        self._timer = None
        if self._seats:
            self._expected = 1
            self._serve_once_checked()
            return
        advice = self._last_problem or " Each worker needs a free CPU: see `ray status`."
        self._events.pool_failed(
            DaemonError(
                f"The Ray cluster at {self._address} gave no worker for {self._patience_s:g} s "
                f"({_PATIENCE_VARIABLE}).{advice if self._cluster else ' ' + JOIN_ADVICE}"
            )
        )

    def _lose(self, remote: Remote, cause: str) -> None:
        log.info("The Ray worker (%s) %s. Starting another.", remote.label or "not placed", cause)
        # Its node may have gone. Idle workers answer a roll call first, or the run could use up its tries on
        # dead neighbours.
        for seat in self._seats.values():
            if seat.offered and not seat.busy and seat.remote is not remote:
                seat.offered = False
                self._events.worker_retired(seat.worker)
                seat.remote.inbox.put(Command.PING)
        self._vacate(remote, cause)

    def _seat(self, remote: Remote) -> _Seat:
        if self._serving:
            self._stop_waiting()
        seat = _Seat(next(self._numbers), remote)
        self._seats[remote] = self._by_worker[seat.worker] = seat
        return seat

    def _offer(self, seat: _Seat) -> None:
        seat.offered = True
        self._events.worker_started(seat.worker, seat.remote.number, seat.remote.label)

    def _vacate(self, remote: Remote, cause: str) -> None:
        self._checked.discard(remote)
        if seat := self._seats.pop(remote, None):
            del self._by_worker[seat.worker]
            self._events.worker_died(self._end_job(seat), cause)

    def _end_job(self, seat: _Seat) -> int:
        seat.busy = False
        while seat.fds:
            os.close(seat.fds.pop())
        return seat.worker
