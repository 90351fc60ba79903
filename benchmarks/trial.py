"""One measurement, in a process of its own: `trial.py MEASURE WORKLOAD CONTENDER`. It prints JSON."""

import json
import os
import statistics
import sys
from itertools import chain, islice, repeat
from time import perf_counter, sleep

import numpy as np
import psutil

from contenders import CONTENDERS
from limits import BARE_WORK, bare_rate
from ringfeed_shared.memory import warm_up_heap
from workloads import WORKLOADS

SECONDS = float(os.environ.get("RINGFEED_BENCH_SECONDS", 2))
LEAST_BATCHES = 40  # Workers deliver in bursts, so fewer would blur the rate by more than 5%.
STEP_SECONDS = 0.03
PAGE = 4096


def consume(batches):
    """Read one byte of every page, as cheaply as Python allows. Returns the number of samples."""
    samples, ndarray = 0, np.ndarray
    for batch in batches:
        for field in batch.values() if type(batch) is dict else batch:
            if not isinstance(field, ndarray):
                field = field.numpy()
            if field.nbytes <= PAGE:
                field.item(0)
            else:
                field.reshape(-1).data.cast("B")[::PAGE].tobytes()
        samples += len(field)
    return samples


def endless(loader):
    return chain.from_iterable(repeat(loader))


def run_for(batches, seconds):
    """Samples per second. The clock is read about a hundred times a second."""
    started, samples, chunk = perf_counter(), 0, 1
    while (before := perf_counter()) - started < seconds:
        samples += consume(islice(batches, chunk))
        chunk = chunk * 2 if perf_counter() - before < 0.005 else chunk
    return samples / (perf_counter() - started)


def rate(workload, build):
    """At steady state, the turn of each epoch included."""
    batches = endless(build(workload))
    consume(islice(batches, 2))
    if workload.warms_up_for_an_epoch:
        consume(islice(batches, len(workload) // workload.batch_size))
    batch_seconds = workload.batch_size / run_for(batches, SECONDS / 2)
    return run_for(batches, max(SECONDS, LEAST_BATCHES * batch_seconds))


def cold_rate(workload, build):
    return run_for(endless(build(workload)), 3)


def rate_together(workload, build):
    """As `rate`, but it starts when a line arrives on standard input, and counts from the first batch."""
    loader = build(workload)
    print("ready", flush=True)
    sys.stdin.readline()
    batches = endless(loader)
    consume(islice(batches, 1))
    return run_for(batches, 3 * SECONDS)


def time_in_next(workload, build):
    """Mean seconds, between steps that leave the CPU idle as a GPU's do."""
    batches, waits = endless(build(workload)), []
    for _ in range(130):
        started = perf_counter()
        batch = next(batches)
        waits.append(perf_counter() - started)
        consume([batch])
        sleep(STEP_SECONDS)
    return statistics.mean(waits[30:])


def first_batch_and_drop(workload, build):
    """Median seconds to the first batch, and to take one and drop the iterator, in a process with torch loaded."""
    import torch  # noqa: F401

    workload[0]
    firsts, drops = [], []
    loader = build(workload)
    for _ in range(21):  # A new daemon's workers spend the first few on mapping their files.
        started = perf_counter()
        iterator = iter(loader)
        next(iterator)
        del iterator
        drops.append(perf_counter() - started)
        sleep(0.1)
    del loader
    for _ in range(9):
        started = perf_counter()
        iterator = iter(build(workload))
        next(iterator)
        firsts.append(perf_counter() - started)
        del iterator
        sleep(0.1)
    return statistics.median(firsts), statistics.median(drops)


def private_memory(workload, build):
    """Bytes of anonymous memory in all processes: after a second, and after ten times as long."""

    def now():
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        lines = chain.from_iterable(read(f"/proc/{each.pid}/smaps_rollup") for each in processes)
        return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("Pss_Anon"))

    def read(path):
        with open(path) as file:
            return list(file)

    batches = endless(build(workload))
    run_for(batches, 1)
    early = now()
    run_for(batches, 9)
    return early, now()


if __name__ == "__main__":
    measure, workload, contender = sys.argv[1:]
    warm_up_heap()  # ringfeed does this for itself. Without it, a peer's rate can halve on page faults.
    if contender == "bare":
        result = bare_rate(WORKLOADS[workload](), BARE_WORK[workload][1], SECONDS)
    else:
        result = globals()[measure](WORKLOADS[workload](), CONTENDERS[contender])
    print(json.dumps(result), flush=True)
