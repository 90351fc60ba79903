"""The work that no loader in Python can leave out, run alone on every core: no messages, no checks, no reader."""

import multiprocessing
from itertools import cycle
from time import perf_counter

import numpy as np

from contenders import WORKERS

RING_BYTES = 64 * 2**20  # For each process. Batches that are made ahead do not stay in the CPU's cache.
BLOCK_BYTES = 2**18


def only_read(workload, indices, out):
    for array in workload.arrays:
        array.take(indices, 0, mode="clip")


def copy_rows(workload, indices, out):
    for array, column in zip(workload.arrays, out, strict=True):
        array.take(indices, 0, column, "clip")


def widen(workload, indices, out):
    rows = workload.windows[indices]
    out[0][...], out[1][...] = rows[:, :-1], rows[:, 1:]


def call_getitem(workload, indices, out):
    images, labels = out
    for row, index in enumerate(indices.tolist()):
        images[row], labels[row] = workload[index]


def seed_and_call_getitem(workload, indices, out):
    images, labels = out
    for row, index in enumerate(indices.tolist()):
        np.random.seed(index)
        images[row], labels[row] = workload[index]


BARE_WORK = {
    "puzzles": ("NumPy's `take`, with no cast and no output", only_read),
    "tabular": ("`take`, in an order made beforehand", copy_rows),
    "tokens": ("a fancy index and two casts", widen),
    "images": ("a plain copy", copy_rows),
    "augment": ("seeding NumPy, `__getitem__` and a copy", seed_and_call_getitem),
    "jpeg": ("the decoder and the resize", call_getitem),
}


def bare_rate(workload, work, seconds):
    """Samples per second of all processes together."""
    context = multiprocessing.get_context("fork")
    rates, start = context.SimpleQueue(), context.Barrier(WORKERS)
    processes = [
        context.Process(target=lambda seed=seed: rates.put(_alone(workload, work, seconds, seed, start)))
        for seed in range(WORKERS)
    ]
    for process in processes:
        process.start()
    return sum(rates.get() for _ in processes)


def _alone(workload, work, seconds, seed, start):
    sample = [np.asarray(field) for field in workload[0]]
    row_bytes = sum(field.nbytes for field in sample)
    rows = max(BLOCK_BYTES // row_bytes, 16)
    blocks = RING_BYTES // (rows * row_bytes)
    ring = cycle(zip(*(np.ones((blocks, rows, *field.shape), field.dtype) for field in sample), strict=True))
    order = np.random.default_rng(seed).permutation(len(workload))
    steps = cycle(order[: len(order) // rows * rows].reshape(-1, rows))
    for _ in ("warming up", "measured"):
        start.wait()
        started, samples = perf_counter(), 0
        while (elapsed := perf_counter() - started) < seconds:
            work(workload, next(steps), next(ring))
            samples += rows
    return samples / elapsed
