"""Code that the daemons of these tests are pointed at."""

import ctypes
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

import ringfeed


def numbers(count=100, start=0):
    return ringfeed.ArrayDataset(n=np.arange(start, start + count))


def ragged():
    return [{"tokens": np.arange(1, length + 1)} for length in (1, 3, 2)]


def double(sample):
    return {"n": 2 * sample["n"]}


def total(samples):
    return sum(int(sample["n"]) for sample in samples)


def chatty():
    print("Loading...")
    return numbers()


def raising():
    raise KeyError("no such split")


class Costly:
    """A millisecond and 64 KiB for each sample."""

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        time.sleep(0.001)
        return np.full(2**14, index, np.int32)


class Unreadable(Costly):
    def __getitem__(self, index):
        raise OSError("the disk is gone")


class Crashing(Costly):
    def __getitem__(self, index):
        os.kill(os.getpid(), signal.SIGSEGV)


class Exiting(Costly):
    def __getitem__(self, index):
        sys.exit(0)


class Stuck(Costly):
    def __getitem__(self, index):
        if index == 5:
            signal.pause()
        return index


def _begin():
    print("The load has begun.", file=sys.stderr, flush=True)


def loads_for_ever():
    _begin()
    while True:
        with suppress(BaseException):
            signal.pause()


def loads_for_ever_in_native_code():
    # The second lock never returns, and no signal ends it.
    libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    _begin()
    libc.pthread_mutex_lock(mutex)


def loads_until(gate):
    _begin()
    Path(gate).read_bytes()  # A named pipe.
    return numbers()
