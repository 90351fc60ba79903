"""Each loader under test, as a function from a workload to an iterable of shuffled batches."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import chain, repeat

import numpy as np

import ringfeed

WORKERS = int(os.environ.get("RINGFEED_BENCH_WORKERS", len(os.sched_getaffinity(0))))


class IndexBatches:
    """Slices of a NumPy permutation: much cheaper than torch's samplers, and so the peers' best."""

    def __init__(self, workload):
        self._length, self._size = len(workload), workload.batch_size
        self._rng = np.random.default_rng(0)

    def __iter__(self):
        order = self._rng.permutation(self._length)
        return (order[start : start + self._size] for start in range(0, self._length, self._size))


class Batches:
    """A workload as a dataset whose "index" is a batch's indices."""

    def __init__(self, workload):
        self.workload = workload

    def __getitem__(self, indices):
        return self.workload.fetch(indices)


def unchanged(batch):
    return batch


def torch_batches(workload, workers, collate_fn):
    from torch.utils.data import DataLoader

    more = {"persistent_workers": True, "prefetch_factor": 4} if workers else {}
    sampler = IndexBatches(workload)
    return DataLoader(
        Batches(workload), None, sampler=sampler, num_workers=workers, collate_fn=collate_fn, **more
    )


def torch_style(workload, workers, *, drop_in=False, persistent=True):
    """The call that is in most training scripts."""
    if drop_in:
        from ringfeed.torch import DataLoader
    else:
        from torch.utils.data import DataLoader
    collate_fn = workload.options().get("collate_fn")
    persistent = persistent and workers > 0
    return DataLoader(
        workload,
        workload.batch_size,
        True,
        num_workers=workers,
        collate_fn=collate_fn,
        persistent_workers=persistent,
    )


def tensor_dataset(workload, **options):
    import torch

    dataset = torch.utils.data.TensorDataset(
        *(torch.from_numpy(np.array(array)) for array in workload.arrays)
    )
    dataset.batch_size, dataset.options = workload.batch_size, dict
    return torch_style(dataset, **options)


def spdl(workload, threads, processes=False):
    from spdl.pipeline import PipelineBuilder

    sampler = IndexBatches(workload)
    pool = ProcessPoolExecutor(threads, multiprocessing.get_context("fork")) if processes else None

    def epochs():
        builder = PipelineBuilder().add_source(chain.from_iterable(repeat(sampler)))
        builder = builder.pipe(workload.fetch, concurrency=threads * (1 + processes), executor=pool)
        pipeline = builder.add_sink(8).build(num_threads=threads)
        with pipeline.auto_stop():
            yield from pipeline

    return epochs()


class GrainSource:
    """Batch i of an endless run of epochs."""

    def __init__(self, workload):
        self._workload, self._epoch = workload, (None, None)
        self._steps = -(-len(workload) // workload.batch_size)

    def __len__(self):
        return 10**9

    def __getitem__(self, number):
        (epoch, step), size = divmod(number, self._steps), self._workload.batch_size
        known, order = self._epoch
        if known != epoch:
            order = np.random.default_rng(epoch).permutation(len(self._workload))
            self._epoch = epoch, order
        return self._workload.fetch(order[step * size : (step + 1) * size])


def grain(workload, threads, processes=0):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    reading = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=8 if threads else 0)
    dataset = grain.MapDataset.source(GrainSource(workload)).to_iter_dataset(reading)
    if processes:
        dataset = dataset.mp_prefetch(grain.MultiprocessingOptions(processes, per_worker_buffer_size=4))
    return dataset


def tensorsocket(workload):
    from tensorsocket.consumer import TensorConsumer

    def epochs():  # It attaches at the first batch: a consumer that attaches and then idles is left behind.
        yield from chain.from_iterable(repeat(TensorConsumer(batch_size=workload.batch_size)))

    return epochs()


def embedded(workload, **options):
    options = {"num_workers": WORKERS, "shuffle": True, "seed": 0, **workload.options(), **options}
    return ringfeed.DataLoader(workload.for_ringfeed(), workload.batch_size, **options)


def connected(workload, **options):
    return ringfeed.connect(
        "bench", workload.batch_size, shuffle=True, seed=0, **workload.options(), **options
    )


OURS = {
    "DataLoader": embedded,
    "connect": connected,
    "DataLoader, torch": partial(embedded, framework="torch"),
    "connect, torch": partial(connected, framework="torch"),
    "DataLoader, 0 workers": partial(embedded, num_workers=0),
    "DataLoader, torch, 0 workers": partial(embedded, num_workers=0, framework="torch"),
    "DataLoader, persistent": partial(embedded, persistent_workers=True),
}
PREFETCHING = {
    "torch": partial(torch_style, workers=WORKERS),
    "torch, batches as tensors": partial(torch_batches, workers=WORKERS, collate_fn=None),
    "torch, batches as arrays": partial(torch_batches, workers=WORKERS, collate_fn=unchanged),
    "SPDL, 1 thread": partial(spdl, threads=1),
    "SPDL, threads": partial(spdl, threads=WORKERS),
    "SPDL, processes": partial(spdl, threads=WORKERS, processes=True),
    "Grain, 1 thread": partial(grain, threads=1),
    "Grain, threads": partial(grain, threads=WORKERS),
    "Grain, processes": partial(grain, threads=0, processes=WORKERS),
}
IN_PROCESS = {"torch, in-process": partial(torch_batches, workers=0, collate_fn=unchanged)}
SAME_ARGUMENTS = {
    f"{name}, {workers} workers{suffix}": partial(
        build, workers=workers, drop_in=name != "torch", persistent=False
    )
    for name in ("torch", "ringfeed.torch")
    for workers in (0, WORKERS)
    for suffix, build in (("", torch_style), (", TensorDataset", tensor_dataset))
}
CONTENDERS = OURS | PREFETCHING | IN_PROCESS | SAME_ARGUMENTS | {"TensorSocket": tensorsocket}
