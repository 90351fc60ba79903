"""Makes a run from a dataset. Workers, Ray actors and in-process loaders all come through here."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from itertools import count
from time import monotonic
from typing import Any, NamedTuple, Protocol

import numpy as np

from ringfeed_shared.collation import Stacked, sample_writer, stack, write_samples
from ringfeed_shared.datasets.adapt import gathers
from ringfeed_shared.datasets.base import Dataset
from ringfeed_shared.errors import DatasetChangedError, DatasetError, SampleError, WorkerCrashedError
from ringfeed_shared.failure import blame, name_batch
from ringfeed_shared.hashing import derive_key
from ringfeed_shared.layout import BATCH, COLLATION, SAMPLE, Run, Sink, Skip, mark_for
from ringfeed_shared.order import Order
from ringfeed_shared.padding import Pad
from ringfeed_shared.plan import Plan
from ringfeed_shared.protocol import Description
from ringfeed_shared.schema import Column, Schema
from ringfeed_shared.seeding import Seeder, seeded

MAX_REPLACEMENTS = 32  # Tries for one skipped sample: enough unless most of the dataset is bad.

Collate = Callable[[list[Any]], Any]


class Fatal(NamedTuple):
    mark: int  # A sample or batch that has killed its worker every time, and is not to be tried again.
    cause: str


class Task(NamedTuple):
    plan: Plan
    begin: int
    end: int
    seconds: float  # After this long, end the run at the next batch.
    careful: bool = False  # A worker died on it: read sample by sample, so that the mark is exact.
    fatal: tuple[Fatal, ...] = ()
    inputs: tuple[bytes, ...] = ()


class Maker(Protocol):
    def make(self, task: Task, sink: Sink) -> Run:
        """Make at least one unit of the task. A failure is returned in the run, not raised."""


class DatasetMaker:
    def __init__(self, dataset: Any, collate: Collate | None, description: Description, order: Order) -> None:
        self.dataset, self.order = dataset, order
        self.collate: Collate = collate or (lambda samples: stack(samples).batch())
        self.gathers = gathers(dataset)
        self.read_batch = None if self.gathers else getattr(dataset, "__getitems__", None)
        in_rows = description.makes_for(order.recipe) != "objects"
        self.schema = Schema.decode(description.schema) if in_rows else None
        self._draws = set(description.draws)

    def make(self, task: Task, sink: Sink) -> Run:
        if self.gathers and self.schema and not task.careful:
            try:
                return self._gather(self.schema, task, sink)
            except Exception:  # Going sample by sample finds the one at fault.
                if sink.in_trainer and self._can_gather(self.schema, task):
                    raise  # None is: a signal handler raised it.
        while True:
            sink.clear()
            with seeded(self.order.recipe.seed, task.plan.epoch, self._draws) as seeder:
                run = _Attempt(self, task, sink, seeder).make()
            if seeder.missed <= self._draws:
                return run
            self._draws |= seeder.missed

    def _can_gather(self, schema: Schema, task: Task) -> bool:
        with suppress(Exception):
            return bool(self._gather(schema, task, Sink()))
        return False

    def _gather(self, schema: Schema, task: Task, sink: Sink) -> Run:
        plan, begin, end = task[:3]
        columns = sink.columns(schema, end - begin)
        with seeded(self.order.recipe.seed, plan.epoch) if self.dataset.varies_by_epoch else nullcontext():
            self.dataset.gather(self.order.indices_in(plan, begin, end), columns)
        return Run(begin, end, columns)


class _Attempt:
    """One go at a run, batch by batch. `self._run.end` is always the unit being made."""

    def __init__(self, maker: DatasetMaker, task: Task, sink: Sink, seeder: Seeder) -> None:
        self._maker, self._task, self._sink, self._seeder = maker, task, sink, seeder
        self._dataset, self._order = maker.dataset, maker.order
        self._fatal = dict(task.fatal)
        self._run = Run(task.begin, task.begin)

    def make(self) -> Run:
        task, run, schema = self._task, self._run, self._maker.schema
        cuts, deadline = task.plan.cuts, monotonic() + task.seconds
        if schema:
            run.columns = self._sink.columns(schema, task.end - task.begin)
            self._put = self._row_reader(schema, run.columns)
        packed = bool(self._order.recipe.max_tokens)
        positions, indices = ([], []) if packed else self._samples_in(task.begin, task.end)
        for step in count(cuts.step_at(task.begin) + 1):
            end = min(cuts.edge(step), task.end)
            rows = slice(run.end - run.begin, end - run.begin)
            batch = self._samples_in(run.end, end) if packed else (positions[rows], indices[rows])
            try:
                if schema:
                    self._make_rows(schema, *batch)
                else:
                    run.batches.append(self._make_batch(*batch))
            except Exception as error:
                run.failure = error
                if schema and not self._maker.read_batch:
                    end = run.end + 1  # The rest of the batch may be another trainer's next one.
            run.end = end
            if end == task.end or run.failure or self._sink.full or monotonic() > deadline:
                break
        return run

    def _samples_in(self, begin: int, end: int) -> tuple[list[int], list[int]]:
        interval = self._task.plan, begin, end
        return self._order.positions(*interval).tolist(), self._order.indices_in(*interval).tolist()

    def _row_reader(self, schema: Schema, columns: list[Column]) -> Callable[[int, int], None]:
        """A function that reads the sample at an index into a row."""
        write, dataset = sample_writer(schema, columns), self._dataset
        if self._maker.read_batch or not hasattr(dataset, "write_sample"):
            read = self._reader()
            return lambda row, index: write(row, read(index))

        def write_in_place(row: int, index: int) -> None:
            views = [None if isinstance(column, list) else column[row, ...] for column in columns]
            for view in views:
                if view is not None:
                    view.reshape(-1).view(np.uint8).fill(0)
            out = schema.build(views)
            dataset.write_sample(index, out)
            write(row, out)  # Copies only what the dataset rebound, as in `out["label"] = 3`.

        return write_in_place

    def _reader(self) -> Callable[[int], Any]:
        read_batch = self._maker.read_batch
        return (lambda index: read_batch([index])[0]) if read_batch else self._dataset.__getitem__

    def _make_rows(self, schema: Schema, positions: list[int], indices: list[int]) -> None:
        run = self._run
        first_row = run.end - run.begin
        if not self._maker.read_batch:
            self._each_sample(positions, indices, first_row, self._put)
            return
        try:
            write_samples(schema, run.columns, first_row, self._read_at_once(positions, indices))
        except Exception as error:
            self._find_culprit(error, positions, indices, first_row, self._put)

    def _make_batch(self, positions: list[int], indices: list[int]) -> Any:
        samples: list[Any] = [None] * len(indices)
        read = self._reader()

        def put(row: int, index: int) -> None:
            samples[row] = read(index)

        if self._maker.read_batch or (self._maker.gathers and not self._task.careful):
            try:
                fetched = self._read_at_once(positions, indices)
                samples = list(fetched) if isinstance(fetched, Stacked) else fetched
            except Exception as error:
                self._find_culprit(error, positions, indices, 0, put)
        else:
            self._each_sample(positions, indices, 0, put)
        self._seeder.start_collation(positions[0])
        try:
            self._mark(mark_for(COLLATION, indices[0]))
            batch = self._maker.collate(samples)
            is_fresh = self._sink.in_trainer and type(self._maker.collate) is Pad
            return batch if is_fresh else self._sink.batch(batch)
        except Exception as error:
            raise blame(error, f"collating {name_batch(indices)}")  # noqa: B904

    def _read_at_once(self, positions: list[int], indices: list[int]) -> Any:
        self._mark(mark_for(BATCH, indices[0]))
        self._seeder.start(positions[0])
        samples = self._dataset.__getitems__(list(indices))
        if self._maker.schema and (not isinstance(samples, Sequence) or len(samples) != len(indices)):
            raise DatasetError(
                f"__getitems__ must return a list of {len(indices)} samples, one for each index."
            )
        return samples

    def _find_culprit(
        self, error: Exception, positions: list[int], indices: list[int], first_row: int, put: Any
    ) -> None:
        """After a whole batch failed: raise for the sample at fault, or replace it."""
        skipped = len(self._run.skips)
        self._each_sample(positions, indices, first_row, put)
        if len(self._run.skips) == skipped:
            raise blame(error, name_batch(indices))

    def _each_sample(
        self, positions: list[int], indices: list[int], first_row: int, put: Callable[[int, int], None]
    ) -> None:
        mark, fatal, start = self._sink.mark, self._fatal, self._seeder.start
        for row, position, index in zip(count(first_row), positions, indices):
            try:
                mark[0] = mark_for(SAMPLE, index)
                if fatal:
                    self._mark(mark[0])
                start(position)
                put(row, index)
            except Exception as error:
                if self._maker.schema:
                    self._run.end = self._run.begin + row
                self._replace(error, row, position, index, put)

    def _replace(
        self, error: Exception, row: int, position: int, index: int, put: Callable[[int, int], None]
    ) -> None:
        place = self._dataset.locate(index) if isinstance(self._dataset, Dataset) else None
        error = blame(error, f"sample {index}, in {place}" if place else f"sample {index}")
        if not self._order.recipe.skip_errors or isinstance(error, DatasetChangedError):
            raise error
        for attempt in range(MAX_REPLACEMENTS):
            key = derive_key("replacement", self._order.recipe.seed, self._task.plan.epoch, position, attempt)
            with suppress(Exception):
                other = self._order.stand_in(self._task.plan.epoch, position, key)
                self._mark(mark_for(SAMPLE, other))
                self._seeder.start(position)
                put(row, other)
                self._run.skips.append(Skip(self._run.end, index, f"{type(error).__name__}: {error}"))
                return
        raise SampleError(
            f"Sample {index} failed, and so did {MAX_REPLACEMENTS} replacements: {error}"
        ) from error

    def _mark(self, mark: int) -> None:
        if mark in self._fatal:
            raise WorkerCrashedError(self._fatal[mark])
        self._sink.mark[0] = mark
