"""What runs on a Ray node: a `Worker` with one slot of its own, whose bytes go back with each reply."""

import os
import socket
from functools import partial
from typing import NamedTuple

from ringfeed_server.isolation import Crash, isolated
from ringfeed_server.jobs import Fill, Filled, Job, Reply
from ringfeed_server.processes import limit_compute_threads
from ringfeed_server.raypool.cargo import Cargo
from ringfeed_server.worker import Worker, map_slot
from ringfeed_shared.errors import Error
from ringfeed_shared.layout import HEADER
from ringfeed_shared.memory import Bytes, Mapping, create_memfd, warm_up_heap
from ringfeed_shared.protocol import Refused

_TABLES = 8  # Kept, so that a table crosses the network once and not with every job.


class Outcome(NamedTuple):
    reply: Reply | Crash
    data: Bytes | None = None  # The start of the slot: the run, or after a crash the header with its mark.


class Actor:
    def __init__(self) -> None:
        self._worker = Worker({})
        self._slot = create_memfd("slot")
        self._mapping: Mapping | None = None
        self._tables: dict[str, int] = {}

    def label(self) -> str:
        return f"pid {os.getpid()} on {socket.gethostname()}"

    def open(self, cargo: Cargo) -> Refused | None:
        warm_up_heap()
        limit_compute_threads()  # For the libraries that the datasets import, which read the environment.
        try:
            self._worker = Worker(cargo.unpack(socket.gethostname()))
        except Error as error:
            return Refused.because(error)
        return None

    def do(self, job: Job, table: Bytes | None = None) -> Outcome | None:
        """None asks for the job again, with its table."""
        if not isinstance(job, Fill):
            return Outcome(self._worker.do(job, []))
        fds = [self._slot]
        if digest := job.recipe.table:
            if table is not None:
                self._keep_table(digest, table)
            if digest not in self._tables:
                return None
            fds.append(self._tables[digest])
        fill = partial(self._worker.do, job._replace(slot=0), fds)
        reply: Reply | Crash
        if job.task.careful:
            # A worker died on this run. If it dies again, someone must be left to read the mark.
            os.pwrite(self._slot, bytes(HEADER.size), 0)
            reply = isolated(fill)
        else:
            reply = fill()
        if isinstance(reply, Crash):
            return Outcome(reply, self._read(HEADER.size))
        return Outcome(reply, self._read(reply.used) if isinstance(reply, Filled) else None)

    def _read(self, size: int) -> Bytes:
        """A view: Ray copies it before the next job starts."""
        if self._mapping is None or self._mapping.size < size:
            self._mapping = Mapping(self._slot, os.fstat(self._slot).st_size)
        return self._mapping.bytes()[:size]

    def _keep_table(self, digest: str, table: Bytes) -> None:
        if len(self._tables) >= _TABLES:
            os.close(self._tables.pop(next(iter(self._tables))))
        self._tables[digest] = create_memfd("table")
        map_slot({}, 0, self._tables[digest], len(table))[:] = table
