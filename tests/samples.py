"""Datasets for tests. A daemon serves one as `samples:Name`."""

import os
import random
import signal
import time
from pathlib import Path

import numpy as np

import ringfeed


class Numbers:
    """Sample i says i, so any batch can be checked on its own."""

    def __init__(self, length=1000, width=4):
        self.length, self.width = length, width

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return {"id": index, "x": np.full(self.width, index, np.float32)}


class Noisy(Numbers):
    """Draws from every generator that is seeded per sample."""

    def __getitem__(self, index):
        draws = [random.random(), np.random.random(), ringfeed.rng().random()]
        return {**super().__getitem__(index), "draws": np.array(draws), "name": f"row {index}"}


class InBatches(Numbers):
    def __getitems__(self, indices):
        draw = np.random.random()
        return [{**Numbers.__getitem__(self, i), "draw": draw, "size": len(indices)} for i in indices]

    def __getitem__(self, index):
        return self.__getitems__([index])[0]


class Collated(Noisy):
    @staticmethod
    def collate_fn(samples):
        ids = np.array([sample["id"] for sample in samples])
        return {
            "id": ids,
            "ragged": np.repeat(ids, ids % 5),
            "draws": np.stack([s["draws"] for s in samples]),
        }


class Swollen(Numbers):
    @staticmethod
    def collate_fn(samples):
        return np.zeros(2**24, np.uint8)


class Blobs(Numbers):
    def __len__(self):
        return 3000

    def __getitem__(self, index):
        return bytes(100 if index < 2800 else 200_000)


class Sentences(Numbers):
    def __getitem__(self, index):
        return {"id": index, "tokens": np.full(1 + index * 7919 % 40, index)}


class Recorded(Numbers):
    """Appends to a file, for each read in any process, a number that only that sample of that epoch draws."""

    def __init__(self, length=1000, width=4, path=None, seconds=0.0):
        super().__init__(length, width)
        self.path, self.seconds = Path(path or os.environ["SAMPLES_RECORD"]), seconds
        self.path.touch()

    def __getitem__(self, index):
        with self.path.open("ab") as file:
            file.write(np.float64(ringfeed.rng().random()).tobytes())
        if self.seconds:
            time.sleep(self.seconds)
        return super().__getitem__(index)

    def reads(self):
        return self.path.stat().st_size // 8


class Broken(Numbers):
    """`fault` runs in place of the samples in `bad`."""

    def __init__(self, fault, bad, length=100):
        super().__init__(length)
        self.fault, self.bad = fault, bad

    def __getitem__(self, index):
        if index in self.bad:
            self.fault()
        return super().__getitem__(index)


def fail():
    raise ZeroDivisionError("no luck")


def crash():
    import faulthandler

    faulthandler.disable()
    os.kill(os.getpid(), signal.SIGSEGV)


def hang():
    time.sleep(10_000)


def costly():
    return Recorded(768, seconds=0.001)


def crashing():
    return Broken(crash, {37})


def hanging():
    return Broken(hang, {37})


def table(length=20_000, width=64):
    ids = np.arange(length)
    return ringfeed.ArrayDataset(id=ids, x=np.repeat(ids.astype(np.float32)[:, None], width, 1))


def wide_table():
    return table(4096, 8192)  # A batch of 256 is large enough to be copied ahead by a thread.


def billion():
    return Numbers(10**9)


def sized_by_environment():
    return Numbers(int(os.environ["SAMPLES_LENGTH"]))


def ids(batches):
    """The ids in the batches, in order, after checking that each row is whole."""
    found = []
    for batch in batches:
        if "x" in batch:
            assert (batch["x"] == batch["id"].astype(np.float32)[:, None]).all()
        found += batch["id"].tolist()
    return found
