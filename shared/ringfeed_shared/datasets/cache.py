"""Samples that are computed once, for all workers, epochs, seeds and trainers."""

import io
import pickle
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ringfeed_shared.datasets.adapt import fingerprint_of
from ringfeed_shared.datasets.store import MAX_BUFFERS, RecordStore
from ringfeed_shared.datasets.wrapper import Wrapper
from ringfeed_shared.errors import DatasetError
from ringfeed_shared.memory import Bytes
from ringfeed_shared.permutation import Indices
from ringfeed_shared.schema import Column
from ringfeed_shared.seeding import noting_draws
from ringfeed_shared.sizes import parse_size
from ringfeed_shared.tensors import as_array, as_tensor, is_tensor

_ALIGNMENT = 16  # Bytes; enough for any dtype.
_REMEDY = "Cache only the part that is the same every time: Map(Cache(decode), augment)."


class Cache(Wrapper):
    """Keeps the samples of a deterministic `dataset` in up to `memory` of shared memory.

    Memory is taken as the cache fills. A full cache keeps what it has, and computes the rest each time.
    """

    def __init__(self, dataset: Any, memory: str | int = "4GiB") -> None:
        super().__init__([dataset])
        if self.varies_by_epoch:
            raise DatasetError(f"This dataset changes each epoch, which a Cache would undo. {_REMEDY}")
        self.dataset, self.memory = self.parts[0], parse_size(memory)
        fields = self.schema.fields if self.schema else ()
        if len(fields) > MAX_BUFFERS or any(field.dtype is None for field in fields):
            self.schema = None  # Such rows cannot be read straight into columns.
        self._length = len(self.dataset)
        self._store = RecordStore(self._length, self.memory)
        self._generators = list(_kept_generators(self.dataset, depth=4))

    def __len__(self) -> int:
        if len(self.dataset) != self._length:
            raise DatasetError("The dataset changed its length after it was cached. Make a new Cache.")
        return self._length

    def __getitem__(self, index: int) -> Any:
        index = self.in_range(index)
        if self.schema is not None:
            return self.read(np.array([index]))[0]
        if (size := self._store.size(index)) is not None:
            record = np.empty(size, np.uint8)
            self._store.read(index, [record])
            return _unpack(record)
        with self._refusing_draws():
            sample = self.dataset[index]
        self._store.write(index, _pack(sample))
        return sample

    def gather(self, indices: Indices, out: Sequence[Column]) -> None:
        if not len(indices):
            return
        columns = [np.asarray(column).reshape(len(indices), -1).view(np.uint8) for column in out]
        rows = zip(indices.tolist(), zip(*columns, strict=True), strict=True)
        missed = [row for row, (index, parts) in enumerate(rows) if not self._store.read(index, parts)]
        if len(missed) == len(indices):
            self.dataset.gather(indices, out)
        elif missed:
            for column, values in zip(out, self.dataset.read(indices[missed]).columns, strict=True):
                np.asarray(column)[missed] = values
        for row in missed:
            self._store.write(int(indices[row]), [column[row].data for column in columns])

    def stats(self) -> dict[str, int]:
        """How many samples are kept, and the bytes that they and the index take."""
        return {"samples": len(self._store), "bytes": self._store.used_bytes}

    @property
    def fingerprint(self) -> str:
        """The dataset's own, so that a saved state can be resumed with or without the cache."""
        return fingerprint_of(self.dataset)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.dataset, self.memory), {"collate_fn": self.collate_fn}

    @contextmanager
    def _refusing_draws(self) -> Iterator[None]:
        before = self._generator_states()
        with noting_draws() as drawn:
            yield
        if self._generator_states() != before:
            drawn.add("a generator of its own")
        if drawn:
            raise DatasetError(
                f"This dataset draws random numbers (from {', '.join(sorted(drawn))}), so a Cache would "
                f"freeze its augmentations. {_REMEDY}"
            )

    def _generator_states(self) -> list[bytes]:
        return [b"".join(_pack(g.get_state() if hasattr(g, "get_state") else g)) for g in self._generators]


def _kept_generators(owner: Any, depth: int) -> Iterator[Any]:
    """The generators among the attributes of a dataset, of its parts, and of their transforms."""
    torch = sys.modules.get("torch")
    kinds = (np.random.Generator, np.random.RandomState, *([torch.Generator] if torch else []))
    if isinstance(owner, kinds) or type(owner) is random.Random:
        yield owner
    elif isinstance(owner, Wrapper):
        for inner in (*owner.parts, getattr(owner, "fn", None)):
            yield from _kept_generators(inner, depth)
    elif depth and not isinstance(owner, type | type(sys)):
        is_short_list = isinstance(owner, list | tuple) and len(owner) <= 32  # Transforms, not samples.
        for inner in owner if is_short_list else getattr(owner, "__dict__", {}).values():
            yield from _kept_generators(inner, depth - 1)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # torch's own way is slow, and saves the whole storage of which a sample is one row.
        if is_tensor(value):
            torch = sys.modules["torch"]
            is_plain = value.is_cpu and value.layout is torch.strided and not value.is_quantized
            if type(value) is torch.Tensor and is_plain and not value.requires_grad:
                return as_tensor, (as_array(value),)
        return NotImplemented


def _pack(sample: Any) -> list[bytes | memoryview]:
    """A record: the number of pieces and their sizes, then a pickle and its arrays, each one aligned."""
    stream = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    try:
        _Pickler(stream, protocol=5, buffer_callback=buffers.append).dump(sample)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise DatasetError(f"A Cache keeps only samples that can be pickled: {error}") from error
    pieces = [stream.getbuffer(), *(buffer.raw() for buffer in buffers)]
    sizes = np.array([len(pieces), *(piece.nbytes for piece in pieces)], np.int64)
    record: list[bytes | memoryview] = []
    for piece in (sizes.data, *pieces):
        record += piece, bytes(-piece.nbytes % _ALIGNMENT)
    return record


def _unpack(record: Bytes) -> Any:
    """The sample, with its arrays on the memory of `record`."""
    view = record.data
    words = view.cast("q")
    pieces = []
    end = 8 * (1 + words[0])
    for size in words[1 : 1 + words[0]]:
        start = end + -end % _ALIGNMENT
        end = start + size
        pieces.append(view[start:end])
    return pickle.loads(pieces[0], buffers=pieces[1:])
