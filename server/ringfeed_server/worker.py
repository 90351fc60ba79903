"""A worker: does one job at a time, straight into the slot that comes with it."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from time import perf_counter

from ringfeed_server.jobs import Answered, Fill, Filled, Forget, Job, Question, Reply
from ringfeed_server.processes import flush_output
from ringfeed_server.ring import slot_size
from ringfeed_shared import memory
from ringfeed_shared.channel import Channel
from ringfeed_shared.errors import DatasetError, Error, MemoryBudgetError
from ringfeed_shared.layout import SlotSink
from ringfeed_shared.maker import Maker
from ringfeed_shared.protocol import Refused
from ringfeed_shared.sizes import format_size
from ringfeed_shared.source import Source

_MAKERS = 128  # Recipes remembered.
_TRAILER_ALLOWANCE = 2**20  # So that a slot at its limit can still say why it failed.


class Worker:
    def __init__(self, sources: Mapping[str, Source]) -> None:
        self._sources = sources
        self._makers: dict[object, Maker] = {}
        self._slots: dict[int, memory.Mapping] = {}

    def serve(self, channel: Channel) -> None:
        with suppress(EOFError, BrokenPipeError):
            while True:
                job = channel.receive(wait=True)
                if isinstance(job, Forget):
                    for slot in job.slots:
                        self._slots.pop(slot, None)
                    continue
                reply = self.do(job, list(channel.fds))
                while channel.fds:
                    os.close(channel.fds.pop())
                flush_output()  # Workers end by SIGKILL, which would lose what the dataset printed.
                channel.send(reply)

    def do(self, job: Job, fds: Sequence[int]) -> Reply:
        """`fds` are the slot's and the table's."""
        try:
            if isinstance(job, Question):
                return Answered(self._sources[job.dataset].answer(job.topic))
            return self._fill(job, fds)
        except Error as error:
            return Refused.because(error)
        except Exception as error:
            notes = getattr(error, "__notes__", [])
            return Refused.because(DatasetError(" ".join([f"{type(error).__name__}: {error}", *notes])))

    def _fill(self, job: Fill, fds: Sequence[int]) -> Filled:
        maker = self._maker(job, fds)
        sink = SlotSink(map_slot(self._slots, job.slot, fds[0], job.size), partial(self._grow, job, fds[0]))
        started = perf_counter()
        run = maker.make(job.task, sink)
        sink.seal(run, job.task.plan.cuts)
        seconds = perf_counter() - started
        return Filled(run.end, self._slots[job.slot].size, sink.used, seconds, run.failure is not None)

    def _maker(self, job: Fill, fds: Sequence[int]) -> Maker:
        key = job.dataset, job.recipe
        maker = self._makers.pop(key, None)
        if maker is None:
            table = memory.Mapping(fds[1], os.fstat(fds[1]).st_size).bytes() if job.recipe.table else None
            maker = self._sources[job.dataset].maker(job.description, job.recipe, table)
        self._makers[key] = maker
        if len(self._makers) > _MAKERS:
            del self._makers[next(iter(self._makers))]
        return maker

    def _grow(self, job: Fill, fd: int, needed: int) -> memory.Bytes:
        if needed > job.size_limit + _TRAILER_ALLOWANCE:
            raise MemoryBudgetError(
                f"One batch needs at least {format_size(needed)}, but a slot may take {format_size(job.size_limit)},"
                " half of the ring. Raise the daemon's --memory, or lower batch_size."
            )
        return map_slot(self._slots, job.slot, fd, slot_size(needed))


def map_slot(mapped: dict[int, memory.Mapping], slot: int, fd: int, size: int) -> memory.Bytes:
    """The slot at this size, for writing. `mapped` keeps the mapping for its next run."""
    mapping = mapped.get(slot)
    if mapping is None or mapping.size != size:
        try:
            memory.reserve(fd, size)
            mapping = mapped[slot] = memory.Mapping(fd, size, writable=True, populate=True)
        except OSError as error:
            raise MemoryBudgetError(f"Cannot reserve {format_size(size)} for a batch: {error}") from None
    return mapping.bytes()
