"""How `ringfeed bench` times a loader, ringfeed's or another."""

from collections.abc import Iterator
from time import perf_counter

_WARM_UP_SHARE = 0.25


def batches_per_second(batches: Iterator[object], seconds: float) -> float:
    """The steady rate of an endless iterator, once it has started and its first queue has drained."""
    next(batches)
    _rate(batches, seconds * _WARM_UP_SHARE)
    return _rate(batches, seconds)


def _rate(batches: Iterator[object], seconds: float) -> float:
    started, count = perf_counter(), 0
    while (elapsed := perf_counter() - started) < seconds:
        next(batches)
        count += 1
    return count / elapsed
