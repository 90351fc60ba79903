"""Datasets that the Ray tests serve. Paths are relative to the daemon's folder, as users write them."""

import os
import random
import signal
import socket
import threading
from pathlib import Path

import numpy as np

import ringfeed
from support import wait_until


class Noisy:
    def __len__(self):
        return 300

    def __getitem__(self, index):
        noise = [random.random(), np.random.random(), ringfeed.rng().random()]
        return {"index": index, "noise": np.array(noise), "name": f"sample {index}"}


class Ragged:
    """Later samples are far larger than the first, so slots have to grow."""

    def __len__(self):
        return 60

    def __getitem__(self, index):
        return np.full(1 + index**3, index, np.int32)


class Gated(Noisy):
    """While the file `gate` exists, a worker on south that gets to sample 100 leaves its pid in `held` and waits."""

    def __getitem__(self, index):
        if index >= 100 and Path("gate").exists():
            if socket.gethostname() == "south":
                Path("held", str(os.getpid())).touch()
                wait_until(lambda: not Path("gate").exists(), timeout=170)
            else:
                wait_until(lambda: any(Path("held").iterdir()), timeout=170)  # Leave some work for south.
        return super().__getitem__(index)


class Faulty(Noisy):
    def __getitem__(self, index):
        if index == 13:
            os.kill(os.getpid(), signal.SIGSEGV)
        if index == 27:
            raise KeyError("no such record")
        return super().__getitem__(index)


class FromFiles:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return np.load("local/x.npy")[index]


class Unpicklable(Noisy):
    def __init__(self):
        self.lock = threading.Lock()


def rows():
    return ringfeed.NpyDataset("rows.npy")


def local_file():
    return ringfeed.NpyDataset("local/x.npy")


def cached():
    return ringfeed.Map(ringfeed.Cache(range(100), "1MiB"), lambda value: value * ringfeed.rng().random())


def drawn_at_start():
    return ringfeed.ArrayDataset(np.random.default_rng().random(4000))
