"""The drop-in's iterators. torch's base class draws the seeds and starts the sampler, exactly when torch would."""

import multiprocessing
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any, TypeVar

import torch
from torch._utils import ExceptionWrapper
from torch.autograd import profiler
from torch.utils.data import IterDataPipe, MapDataPipe, dataloader

from ringfeed.torch._fetch import Reading
from ringfeed.torch._lanes import Crew, Lane, first_ready
from ringfeed.torch._pace import Pace, settled_items
from ringfeed.torch._pinning import Pinner
from ringfeed.torch._worker import NewPass, Script, Signal, TorchSource
from ringfeed_shared.connection import Overdue, Unreachable
from ringfeed_shared.errors import ClosedError, WorkerCrashedError

T = TypeVar("T")


class _Iterator(dataloader._BaseDataLoaderIter):
    def __next__(self) -> Any:
        # torch's own opens a profiler range, which costs more than a small batch, and checks a stream's length.
        if self._IterableDataset_len_called is not None or profiler._is_profiler_enabled:
            return super().__next__()
        batch: Any = self._next_data()
        self._num_yielded += 1
        return batch

    def _reading(self) -> Reading:
        return Reading(
            self._dataset_kind, self._dataset, self._auto_collation, self._collate_fn, self._drop_last
        )


class InProcessIterator(_Iterator, dataloader._SingleProcessDataLoaderIter):
    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        if (reading := self._reading()).only_gathers:
            self._dataset_fetcher.fetch = reading.fetcher()


class WorkerIterator(_Iterator):
    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        if loader.prefetch_factor <= 0:
            raise AssertionError("prefetch_factor must be greater than 0 with workers")
        self._depth: int = loader.prefetch_factor * self._num_workers
        self._in_order: bool = loader.in_order
        init_fn = loader.worker_init_fn
        if isinstance(self._dataset, IterDataPipe | MapDataPipe):
            init_fn = partial(dataloader._sharding_worker_init_fn, init_fn, self._world_size, self._rank)
        script = Script(self._reading(), self._num_workers, int(self._base_seed), init_fn)
        self._crew = Crew(TorchSource(script), self._num_workers, _context_of(loader))
        self._pinner = Pinner(self._pin_memory_device) if self._pin_memory else None
        self._shutdown_workers = weakref.finalize(self, _stop, self._crew, self._pinner)
        self._turns: deque[Lane] = deque()  # The lane of each batch that is still to come, in order.
        try:
            self._wait(lambda _: self._crew.start(loader.prefetch_factor))
            self._reset(loader, first_iter=True)
        except BaseException:
            self._shutdown_workers()
            raise

    @property
    def has_workers(self) -> bool:
        return self._crew.is_running

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        first_seed = self._shared_seed
        super()._reset(loader, first_iter)
        self._drain()  # As in torch, workers finish what they were asked for, which moves their generators.
        self._active = deque(self._crew.lanes)  # The one whose turn it is comes first.
        self._exhausted: set[Lane] = set()
        self._starting = set(self._active)  # Their first answer is to the NewPass.
        for lane in self._active:
            lane.request(NewPass(first_seed if first_iter else self._shared_seed))
        keeps_state = self._persistent_workers and not self._reading().only_gathers
        self._pace = Pace(self._depth, 0 if keeps_state else settled_items(self._index_sampler))
        self._request(self._depth)

    def _next_data(self) -> Any:
        try:
            return self._next_batch()
        except (KeyboardInterrupt, SystemExit):
            self._shutdown_workers()  # It may have come between a request and its record.
            raise

    def _next_batch(self) -> Any:
        while self._turns:
            lane, answer = self._next_answer()
            if answer is Signal.EXHAUSTED and lane not in self._exhausted:
                self._exhausted.add(lane)
                self._active.remove(lane)
            if due := self._pace.due_after_answer():
                self._request(due)
            if isinstance(answer, ExceptionWrapper):
                answer.reraise()  # type: ignore[no-untyped-call]
            if answer is not Signal.EXHAUSTED:
                self._pin_ahead()
                if not (self._turns or self._persistent_workers or any(e.owed for e in self._crew.lanes)):
                    self._crew.stop()  # They exit during the trainer's last step.
                return answer
        if self.has_workers:
            self._drain()  # A worker that got no batch must still have run its worker_init_fn.
        if not self._persistent_workers:
            self._shutdown_workers()
        raise StopIteration

    def _next_answer(self) -> tuple[Lane, Any]:
        if self._pinner and self._pinner.is_busy:
            return self._turns.popleft(), self._pinner.finish()
        lane = self._wait(self._lane_with_answer)
        self._turns.remove(lane)
        return lane, self._pinner.pin(lane.take()) if self._pinner else lane.take()

    def _lane_with_answer(self, deadline: float | None) -> Lane:
        if not self.has_workers:
            raise ClosedError(
                "This iterator's workers have stopped, or are another process's. Call iter() again."
            )
        while True:
            lane = self._turns[0]
            if not self._in_order and not lane.is_ready():
                lane = first_ready([each for each in self._crew.lanes if each.owed], deadline)
            lane.wait(deadline)
            if lane not in self._starting:
                return lane
            self._starting.remove(lane)
            lane.take(unread=True)

    def _pin_ahead(self) -> None:
        """If the next batch is here already, pin it during the trainer's step."""
        if self._pinner and self._turns and (lane := self._turns[0]) not in self._starting and lane.poll():
            self._pinner.start(lane.take)

    def _request(self, batches: int) -> None:
        active = self._active
        try:
            for _ in range(batches if active else 0):
                indices = next(self._sampler_iter)
                if not self._in_order:
                    active.rotate(-active.index(min(active, key=lambda lane: lane.owed)))
                active[0].request(indices)
                self._turns.append(active[0])
                active.rotate(-1)
        except StopIteration:
            pass
        finally:
            for lane in active:
                lane.flush(only_requests=True)

    def _drain(self) -> None:
        if self._pinner:
            self._pinner.discard()
        for lane in self._crew.lanes:
            while lane.owed:
                self._wait(lane.wait)
                lane.take(unread=True)
        self._turns.clear()

    def _wait(self, action: Callable[[float | None], T]) -> T:
        """Do `action` with a deadline. After a timeout the pass can go on; anything else ends the workers."""
        try:
            return action(monotonic() + self._timeout if self._timeout else None)
        except BaseException as error:
            if isinstance(error, Overdue):
                raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds") from None
            self._shutdown_workers()
            if isinstance(error, Unreachable | WorkerCrashedError):
                cause = str(error) or "The process that supervises the workers died."
                raise WorkerCrashedError(f"DataLoader worker exited unexpectedly. {cause}") from None
            raise


def _context_of(loader: Any) -> Any:
    """The loader's, else the one that the program has chosen, else fork."""
    method = multiprocessing.get_start_method(allow_none=True)
    return loader.multiprocessing_context or (method and torch.multiprocessing.get_context(method))


def _stop(crew: Crew, pinner: Pinner | None) -> None:
    if pinner:
        pinner.close()
    crew.close()
