"""The producer's root process. It holds the datasets, runs no thread, and forks everything else.

    supervisor ─┬─ event loop   ZeroMQ, the scheduler and the slots; never runs a dataset's code
                └─ workers      make runs

A worker that dies is replaced. If the event loop dies, all are started afresh and trainers reconnect. If the
supervisor dies, the kernel kills the rest. One that will replace no worker has nothing left to fork, and saves a
process by running the event loop on a thread.
"""

import logging
import os
import select
import signal
import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

from ringfeed_server.jobs import JOBS, Catalog, Exited, Kill, Served, Serving, Spawned
from ringfeed_server.loop import EventLoop
from ringfeed_server.pool import LocalPool
from ringfeed_server.processes import (
    describe_exit,
    fork,
    limit_compute_threads,
    renew_multiprocessing_objects,
)
from ringfeed_server.settings import Settings
from ringfeed_server.stopping import STOP_SIGNALS, stoppable
from ringfeed_server.worker import Worker
from ringfeed_shared.channel import Channel
from ringfeed_shared.errors import DaemonError, WorkerCrashedError
from ringfeed_shared.memory import warm_up_heap
from ringfeed_shared.protocol import Refused
from ringfeed_shared.source import Source

log = logging.getLogger("ringfeed")

Sources = Mapping[str, Source]

_MOST_UNREAD_SPAWNS = 64  # So many `Spawned` messages fit the channel to a loop that has not started.


@dataclass
class Hooks:
    on_serving: Callable[[], object] = lambda: None
    # Runs in each new event-loop process, and may start threads.
    in_loop: Callable[[], object] = lambda: None
    # On SIGHUP: what to serve from now on, or None for no change. A source that stays must be the same object.
    reload: Callable[[], Sources | None] | None = None
    lifeline: socket.socket | None = None  # End-of-file here stops the producer.
    private_fds: Sequence[int] = ()  # No child may keep these open.


class _Child(NamedTuple):
    worker: int
    lane: int
    catalog: Catalog


class Supervisor:
    def __init__(self, sources: Sources, settings: Settings, listener: socket.socket, hooks: Hooks) -> None:
        self._settings, self._listener, self._hooks = settings, listener, hooks
        self._serials = count()
        self._sources: dict[str, Source] = {}  # By key.
        self._catalog = Catalog(())
        self._adopt(sources)
        self._workers: dict[int, _Child] = {}  # By pid.
        self._loop_pid = 0
        self._loop: Channel | None = None
        self._loops_end: Channel | None = None  # Of a loop that runs in this process.
        self._served = self._loop_is_serving = False
        self._signals, self._wakeup = socket.socketpair()

    def run(self) -> None:
        """Serve until told to stop. Raises if the datasets cannot be served."""
        self._wakeup.setblocking(False)
        signal.set_wakeup_fd(self._wakeup.fileno(), warn_on_full_buffer=False)
        embedded = self._hooks.lifeline is not None
        for number in (signal.SIGCHLD, signal.SIGTERM, *(() if embedded else (signal.SIGINT, signal.SIGHUP))):
            signal.signal(number, lambda *_: None)
        limit_compute_threads()
        try:
            self._start_all()
            while self._step():
                pass
        finally:
            self._stop_all()
            signal.set_wakeup_fd(-1)
            self._signals.close()
            self._wakeup.close()

    def _step(self) -> bool:
        assert self._loop is not None
        poller = select.poll()
        for source in (self._signals, self._loop, self._hooks.lifeline):
            if source is not None and source.fileno() >= 0:
                poller.register(source, select.POLLIN)
        ready = dict(poller.poll())
        if self._hooks.lifeline and self._hooks.lifeline.fileno() in ready:
            return False
        signals = self._pending_signals()  # Even if not `ready`: a signal to the group ends the loop first.
        if STOP_SIGNALS.intersection(signals):
            return False
        self._hear_loop(self._loop)
        if self._loop.fileno() < 0 and not self._settings.replaces_workers:
            return False
        self._reap()
        if signal.SIGHUP in signals and self._settings.pool is not LocalPool:
            log.error("A daemon on Ray cannot reload. Restart it: trainers will reconnect and lose nothing.")
        elif signal.SIGHUP in signals and (sources := self._reload()) is not None:
            self._adopt(sources)
            self._start_workers()
        return True

    def _reload(self) -> Sources | None:
        if self._hooks.reload is None:
            return None
        with stoppable():
            # A stop that has come since the hangup must not wait for the load.
            return None if self._is_told_to_stop() else self._hooks.reload()

    def _is_told_to_stop(self) -> bool:
        return not STOP_SIGNALS.isdisjoint(self._pending_signals(socket.MSG_PEEK))

    def _pending_signals(self, flags: int = 0) -> bytes:
        try:
            return self._signals.recv(4096, flags | socket.MSG_DONTWAIT)
        except BlockingIOError:
            return b""

    def _hear_loop(self, loop: Channel) -> None:
        try:
            while loop.fileno() >= 0 and (message := loop.receive()) is not None:
                if isinstance(message, Refused):
                    raise message.exception()
                if isinstance(message, Kill):
                    for pid in [
                        pid for pid, child in self._workers.items() if child.worker == message.worker
                    ]:
                        os.kill(pid, signal.SIGKILL)
                elif isinstance(message, Serving):
                    if not self._served:
                        self._hooks.on_serving()
                    self._served = self._loop_is_serving = True
        except EOFError:
            loop.close()

    def _reap(self) -> None:
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)  # As PID 1 of a container, this reaps orphans too.
            except ChildProcessError:
                return
            if pid == 0:
                return
            cause = describe_exit(status)
            if pid == self._loop_pid:
                self._loop_pid = 0
                if self._is_told_to_stop() or not self._settings.replaces_workers:
                    return
                if not self._loop_is_serving and not os.WIFSIGNALED(status):
                    raise DaemonError(f"The event loop {cause} as it started.")
                log.error("The event loop %s. Starting another; trainers will reconnect.", cause)
                self._stop_all()
                self._start_all()
            elif child := self._workers.pop(pid, None):
                self._worker_exited(pid, child, cause)

    def _worker_exited(self, pid: int, child: _Child, cause: str) -> None:
        if not self._settings.replaces_workers:
            self._tell(Refused.because(WorkerCrashedError(f"Worker {child.lane} {cause}.")))
            return
        self._tell(Exited(child.worker, cause))
        if child.catalog is self._catalog:
            log.info("Worker %d %s. Starting another.", pid, cause)
            self._start_worker(child.lane)

    def _adopt(self, sources: Sources) -> None:
        known = {name: key for name, key in self._catalog.datasets if sources.get(name) is self._sources[key]}
        keys = {name: known.get(name) or f"{name}#{next(self._serials)}" for name in sources}
        self._sources = {keys[name]: source for name, source in sources.items()}
        self._catalog = Catalog(tuple(map(Served._make, keys.items())))

    def _start_all(self) -> None:
        self._loop, theirs = _channel_pair()
        self._loop_is_serving = False

        def run_loop() -> None:
            with closing(theirs):
                self._hooks.in_loop()
                EventLoop(self._settings, self._listener, theirs).run()

        def run_loop_in_child() -> None:
            self._close_private()
            run_loop()

        if self._settings.replaces_workers or self._settings.workers > _MOST_UNREAD_SPAWNS:
            self._loop_pid = fork("ringfeed-loop", run_loop_in_child, dies_with_parent=True)
            theirs.close()
            self._start_workers()
        else:
            self._loops_end = theirs
            self._start_workers()
            threading.Thread(target=run_loop, daemon=True).start()

    def _start_workers(self) -> None:
        self._tell(self._catalog)
        for lane in range(self._settings.local_workers(len(self._sources))):
            self._start_worker(lane)

    def _start_worker(self, lane: int) -> None:
        for_loop, theirs = _channel_pair()

        def run_worker() -> None:
            self._close_private()
            self._listener.close()
            for_loop.close()
            with suppress(OSError):  # A worker that wakes must not take the core from a trainer in next().
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            renew_multiprocessing_objects()
            warm_up_heap()
            Worker(self._sources).serve(theirs)

        pid = fork("ringfeed-worker", run_worker, dies_with_parent=True)
        child = self._workers[pid] = _Child(next(self._serials), lane, self._catalog)
        self._tell(Spawned(child.worker, lane, pid), [for_loop.fileno()])
        for_loop.close()
        theirs.close()

    def _close_private(self) -> None:
        for each in (self._signals, self._wakeup, self._loop, self._loops_end, self._hooks.lifeline):
            if each is not None:
                each.close()
        for fd in self._hooks.private_fds:
            os.close(fd)

    def _tell(self, message: tuple[Any, ...], fds: Sequence[int] = ()) -> None:
        assert self._loop is not None
        with suppress(OSError):  # The loop is dead, and will be reaped.
            self._loop.send(message, fds)

    def _stop_all(self) -> None:
        # The loop goes first, or it would take the deaths of the workers for crashes.
        pids = [pid for pid in (self._loop_pid, *self._workers) if pid]
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        for pid in pids:
            os.waitpid(pid, 0)
        self._loop_pid = 0
        self._workers.clear()
        if self._loop:
            self._loop.close()


def _channel_pair() -> tuple[Channel, Channel]:
    one, other = socket.socketpair()
    return Channel(one, JOBS), Channel(other, JOBS)
