"""Datasets for the drop-in's tests, importable by spawned workers, and the comparison with torch."""

import random
from collections import OrderedDict, UserDict, deque, namedtuple
from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass
from multiprocessing import resource_sharer

import numpy as np
import torch
from torch.utils import data

from ringfeed.torch import DataLoader
from support import assert_same

Pair = namedtuple("Pair", "left right")


@dataclass
class Record:
    rows: object
    note: object


def draws():
    return random.random(), np.random.random(), torch.rand(()).item()


def worker_facts():
    info = data.get_worker_info()
    return (info.id, info.num_workers, info.seed % 2**31, info.dataset.offset) if info else (-1, 0, 0, 0)


class Noisy(data.Dataset):
    """Each sample shows every generator, its worker, and how many samples that worker has read."""

    def __init__(self, length):
        self.length, self.reads, self.offset = length, 0, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.reads += 1
        return {"index": index, "reads": self.reads, "draws": draws(), "worker": worker_facts()}


class NoisyBatches(Noisy):
    def __getitems__(self, indices):
        shared = np.random.random()
        return [(self[index], shared) for index in indices]


class NoisyStream(data.IterableDataset):
    """Worker i yields `lengths[i]` samples."""

    def __init__(self, lengths):
        self.lengths, self.offset = lengths, 0

    def __iter__(self):
        first = draws()  # Drawn when the pass starts, and not at its first batch.
        length = self.lengths[max(worker_facts()[0], 0)]
        return ((number, first, draws(), worker_facts()) for number in range(length))


class LazySampler(data.Sampler):
    """Draws from the trainer's generator as it goes, so its order depends on when it is read."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return (int(torch.randint(self.length, ())) for _ in range(self.length))


def set_offset(worker_id):
    data.get_worker_info().dataset.offset = worker_id + random.randrange(1000)


def collate_to_record(samples):
    return Record(data.default_collate(samples), [np.random.rand(2, 3).T, {"set"}, None])


def sample_forms(i):
    """One sample for each rule of default_collate."""
    image = torch.arange(24.0).view(2, 4, 3).permute(2, 0, 1) + i
    return {
        "tensor": image,
        "bfloat16": image.bfloat16(),
        "empty": torch.empty(0, 2),
        "narrowing": torch.tensor([i], dtype=torch.float32 if i % 2 else torch.float16),
        "array": np.arange(6, dtype=np.uint8).reshape(2, 3).T + i,
        "mixed arrays": np.array([i], np.int64 if i % 2 else np.int16),
        "array then tensor": torch.ones(2, dtype=torch.float64) if i % 2 else np.zeros(2),
        "zero-dimensional": np.array(i * 1j),
        "scalars": (np.float16(i), np.bool_(i % 2), i / 3, i, i % 2 == 0),
        "text": [str(i), (b"x" * i,)],
        "name": str(i),
        "pair": Pair(i, [i, i + 1]),
        "ordered": OrderedDict(b=i, a=i),
        "user": UserDict(a=i),
        "deque": deque([i, i]),
        "range": range(i, i + 2),
    }


def assert_same_batches(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.layout, actual.requires_grad) == (
            expected.dtype,
            expected.layout,
            expected.requires_grad,
        )
        assert torch.equal(actual.to_dense(), expected.to_dense())
        if expected.layout is torch.strided:
            assert actual.is_contiguous() == expected.is_contiguous()
    elif is_dataclass(expected):
        assert_same_batches(vars(actual), vars(expected))
    elif isinstance(expected, Mapping):
        assert_same_batches(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple | deque):
        for one, other in zip(actual, expected, strict=True):
            assert_same_batches(one, other)
    else:
        assert_same(actual, expected)


def history(kind, arguments, stops=(None,)):
    """All that a trainer sees over one pass for each stop: batches, and its own draws between them."""
    random.seed(1)
    np.random.seed(2)
    torch.manual_seed(3)
    loader, seen = kind(**arguments()), []
    for stop in stops:
        for step, batch in enumerate(loader):
            seen.append((batch, draws(), torch.rand((), generator=loader.generator)))
            if step == stop:
                break
        seen.append(draws())
    resource_sharer.stop()  # torch starts this thread to send tensors as indices.
    return seen


def assert_like_torch(arguments, stops=(None,)):
    """`arguments()` makes a loader's keywords afresh."""
    assert_same_batches(history(DataLoader, arguments, stops), history(data.DataLoader, arguments, stops))
