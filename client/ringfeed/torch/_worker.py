"""The workers' side of the drop-in: each plays one of torch's workers, with the same seeds and the same calls."""

import enum
import pickle
import random
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import IterDataPipe, _DatasetKind
from torch.utils.data._utils import worker as torch_worker
from torch.utils.data.graph_settings import apply_random_seed

from ringfeed.torch._fetch import Fetch, Reading
from ringfeed.torch._stacking import Stacker
from ringfeed_shared.layout import Run, Sink
from ringfeed_shared.maker import Maker, Task
from ringfeed_shared.plan import Recipe
from ringfeed_shared.protocol import CODEC, Description, Topic
from ringfeed_shared.tensors import Array


@dataclass(frozen=True)
class NewPass:
    """Sent in the place of a batch's indices. Its answer is no batch."""

    datapipe_seed: int | None


class Signal(enum.Enum):
    EXHAUSTED = enum.auto()  # The answer of a worker whose IterableDataset has ended.


class Script(NamedTuple):
    """What all workers of one iterator are started with."""

    reading: Reading
    workers: int
    base_seed: int
    init_fn: Any


class TorchSource:
    def __init__(self, script: Script | bytes) -> None:
        self._script = script

    def __reduce__(self) -> tuple[Any, ...]:
        # Under spawn each worker unpickles for itself, or they would share the files that a dataset reopens.
        return TorchSource, (bytes(ForkingPickler.dumps(self._script)),)

    def answer(self, topic: Topic) -> bytes:
        return CODEC.encode(Description(0, "", makes="objects"))

    def maker(self, description: Description, recipe: Recipe, table: Array | None) -> Maker:
        assert recipe.lane is not None
        script = pickle.loads(self._script) if isinstance(self._script, bytes) else self._script
        return _TorchWorker(script, recipe.lane)


class _TorchWorker:
    def __init__(self, script: Script, worker_id: int) -> None:
        self._script, self._id = script, worker_id
        self._stacker = Stacker()
        self._datapipe_generator = torch.Generator()
        self._fetch: Fetch | None = None
        self._standing_answer: ExceptionWrapper | Signal | None = None  # For the rest of the pass.

    def make(self, task: Task, sink: Sink) -> Run:
        run, deadline = Run(task.begin, task.begin), monotonic() + task.seconds
        self._stacker.sink = sink
        for request in task.inputs:
            try:
                run.batches.append(sink.batch(self._answer(pickle.loads(request))))
            except Exception:
                run.batches.append(sink.batch(self._caught()))
            if sink.full or monotonic() > deadline:
                break
        run.end = run.begin + len(run.batches)
        return run

    def _answer(self, request: Any) -> Any:
        if type(request) is NewPass:
            self._start_pass(request.datapipe_seed)
            return None
        if self._standing_answer is not None:
            return self._standing_answer
        assert self._fetch is not None
        try:
            return self._fetch(request)
        except StopIteration:
            if self._script.reading.kind != _DatasetKind.Iterable:
                raise
            self._standing_answer = Signal.EXHAUSTED
            return Signal.EXHAUSTED

    def _start_pass(self, datapipe_seed: int | None) -> None:
        reading, first = self._script.reading, self._fetch is None
        try:
            if first:
                self._become_a_torch_worker()
            if isinstance(reading.dataset, IterDataPipe) and datapipe_seed is not None:
                apply_random_seed(reading.dataset, self._datapipe_generator.manual_seed(datapipe_seed))
            if first and self._script.init_fn is not None:
                self._script.init_fn(self._id)
            self._fetch, self._standing_answer = reading.fetcher(self._stacker), None
        except Exception:
            self._standing_answer = self._caught()

    def _become_a_torch_worker(self) -> None:
        reading, workers, base_seed, _ = self._script
        seed = base_seed + self._id
        random.seed(seed)
        # torch.manual_seed spends 4 ms here on devices, also on those that this build of torch cannot have.
        has_devices = torch.accelerator.current_accelerator() is not None
        (torch.manual_seed if has_devices else torch.default_generator.manual_seed)(seed)
        np.random.seed(torch_worker._generate_state(base_seed, self._id))  # type: ignore[no-untyped-call]
        torch_worker._worker_info = torch_worker.WorkerInfo(
            id=self._id, num_workers=workers, seed=seed, dataset=reading.dataset
        )
        self._stacker.install()

    def _caught(self) -> ExceptionWrapper:
        """The exception being handled, in the form in which torch sends it."""
        wrapper = ExceptionWrapper(where=f"in DataLoader worker process {self._id}")  # type: ignore[no-untyped-call]
        try:
            pickle.dumps(wrapper)
        except Exception:
            wrapper.exc_type = RuntimeError  # A local class cannot travel. The traceback still names it.
        return wrapper
