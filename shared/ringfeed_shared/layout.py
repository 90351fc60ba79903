"""How a run lies in a slot. One worker writes it, and has finished before anyone is told to read it.

    header   3 x uint64: the mark, and the offset and size of the trailer
    body     each array field as one block of rows; or the arrays of each batch. 64-byte aligned
    trailer  a pickle: text fields, the batches without their arrays, skipped samples, a failure

The mark tells what the worker is making, so that the producer can name the sample if the worker dies.
"""

import pickle
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ringfeed_shared import parcel
from ringfeed_shared.failure import pack_error, unpack_error
from ringfeed_shared.memory import Bytes
from ringfeed_shared.plan import Cuts
from ringfeed_shared.schema import Column, Schema

HEADER = struct.Struct("<3Q")
ALIGNMENT = 64
NO_MARK, SAMPLE, BATCH, COLLATION = range(4)  # A batch is marked by its first sample.
_TEXT_ALLOWANCE = 2**18  # Text may double a slot, or add this much to a small one.
SPARE_BYTES = 4096  # Room for the header, alignment and the trailer of a usual run.


def mark_for(activity: int, index: int) -> int:
    return 4 * index + activity


def name_mark(mark: int) -> str:
    index, activity = divmod(mark, 4)
    if activity == NO_MARK:
        return "a whole run"
    return f"sample {index}" if activity == SAMPLE else f"the batch that starts with sample {index}"


class Skip(NamedTuple):
    unit: int
    sample: int
    reason: str


@dataclass
class Run:
    """Units `begin` to `end` of a stream: rows in `columns`, or whole batches."""

    begin: int
    end: int
    columns: list[Column] = field(default_factory=list)
    batches: list[Any] = field(default_factory=list)
    skips: list[Skip] = field(default_factory=list)
    failure: Exception | None = None  # Of the last unit: a run ends at its first failure.


class Parcel(NamedTuple):
    """A batch that is still in a slot."""

    data: bytes
    spans: list[tuple[int, int]]

    def open(self, slot: Bytes, *, copy: bool) -> Any:
        views = (slot[begin:end] for begin, end in self.spans)
        return parcel.unpack(self.data, (view.copy() for view in views) if copy else views)


class Sink:
    """Where a maker puts a run. This one is private memory."""

    full = False
    in_trainer = True

    def __init__(self) -> None:
        self.mark: Any = [NO_MARK]

    def clear(self) -> None:
        pass

    def columns(self, schema: Schema, rows: int) -> list[Column]:
        return schema.empty(rows)

    def space(self, size: int) -> Bytes:
        """Memory for an array of the next batch, which then need not be copied. Keep no reference to it."""
        return np.empty(size, np.uint8)

    def batch(self, batch: Any) -> Any:
        """A copy, as from a worker: a collate_fn may return the dataset's arrays, or a buffer that it reuses."""
        buffers: list[Bytes] = []
        return parcel.unpack(parcel.pack(batch, lambda data: buffers.append(np.array(data.raw()))), buffers)


class SlotSink(Sink):
    """Writes into a slot, which `grow(size)` enlarges and returns when a batch or the trailer does not fit."""

    in_trainer = False

    def __init__(self, slot: Bytes, grow: Callable[[int], Bytes]) -> None:
        self._slot, self._grow = slot, grow
        self.mark = slot[:8].data.cast("Q")
        self.clear()

    def clear(self) -> None:
        self.used = ALIGNMENT
        self.full = False
        self._rows = self._pickled_bytes = self._largest_batch = 0
        self._placed: dict[tuple[int, int], int] = {}  # The offset of each space, by its address and size.

    def columns(self, schema: Schema, rows: int) -> list[Column]:
        self._rows = rows
        spans = _column_spans(schema, rows)
        self._reserve(max((end for _, end in spans), default=self.used) - self.used)
        return _columns(
            self._slot, schema, spans, rows, [[None] * rows for f in schema.fields if f.dtype is None]
        )

    def space(self, size: int) -> Bytes:
        begin = self._reserve(size)
        space = self._slot[begin : begin + size]
        self._placed[space.ctypes.data, size] = begin
        return space

    def batch(self, batch: Any) -> Parcel:
        placed, self._placed = self._placed, {}
        before, spans = min(placed.values(), default=self.used), []

        def store(buffer: pickle.PickleBuffer) -> None:
            raw = buffer.raw()
            begin = placed.pop((np.asarray(raw).ctypes.data, len(raw)), None) if placed else None
            spans.append(self._append(raw) if begin is None else (begin, begin + len(raw)))

        data = parcel.pack(batch, store)
        self._pickled_bytes += len(data)
        self._largest_batch = max(self._largest_batch, self.used - before + len(data))
        self.full = self.used + self._pickled_bytes + self._largest_batch > len(self._slot)
        return Parcel(data, spans)

    def seal(self, run: Run, cuts: Cuts) -> None:
        """Write the trailer. Text has no size until it is read, so this may end the run early to fit it."""
        while True:
            text = [column[: run.end - run.begin] for column in run.columns if isinstance(column, list)]
            batches, skips = list(map(tuple, run.batches)), list(map(tuple, run.skips))
            trailer = pickle.dumps(
                (self._rows, text, batches, skips, run.failure and pack_error(run.failure)), 5
            )
            middle = cuts.edge((cuts.step_at(run.begin) + cuts.step_at(run.end - 1) + 1) // 2)
            if not text or len(trailer) <= max(len(self._slot), _TEXT_ALLOWANCE) or middle <= run.begin:
                break
            run.end, run.failure, run.skips = middle, None, [skip for skip in run.skips if skip.unit < middle]
        begin, end = self._append(memoryview(trailer))
        HEADER.pack_into(self._slot.data, 0, NO_MARK, begin, end - begin)

    def _append(self, data: memoryview) -> tuple[int, int]:
        begin = self._reserve(data.nbytes)
        self._slot.data[begin : begin + data.nbytes] = data
        return begin, begin + data.nbytes

    def _reserve(self, size: int) -> int:
        begin = self.used
        if begin + size > len(self._slot):
            self._slot = self._grow(begin + size)
        self.used = _aligned(begin + size)
        return begin


def read_run(slot: Bytes, schema: Schema | None, begin: int, end: int) -> Run:
    """The run in `slot`. Its columns are views of `slot`, and its batches are parcels."""
    _, offset, size = HEADER.unpack_from(slot.data)
    rows, text, batches, skips, failure = pickle.loads(slot.data[offset : offset + size])
    columns = _columns(slot, schema, _column_spans(schema, rows), rows, text) if schema and rows else []
    parcels, skipped = list(map(Parcel._make, batches)), list(map(Skip._make, skips))
    return Run(begin, end, columns, parcels, skipped, failure and unpack_error(failure))


def _aligned(offset: int) -> int:
    return -(-offset // ALIGNMENT) * ALIGNMENT


def _column_spans(schema: Schema, rows: int) -> list[tuple[int, int]]:
    spans, offset = [], ALIGNMENT
    for column in schema.fields:
        spans.append((offset, offset + rows * column.row_bytes))
        offset = _aligned(spans[-1][1])
    return spans


def _columns(
    slot: Bytes, schema: Schema, spans: list[tuple[int, int]], rows: int, text: list[Any]
) -> list[Column]:
    lists = iter(text)
    return [
        next(lists) if dtype is None else slot[begin:end].view(dtype).reshape(rows, *shape)
        for (_, shape, dtype), (begin, end) in zip(schema.fields, spans, strict=True)
    ]
