"""Things laid end to end, such as shards: interval n runs from `starts[n]` up to `starts[n + 1]`."""

from collections.abc import Iterator, Sequence

import numpy as np

from ringfeed_shared.permutation import Indices

Starts = Indices | Sequence[int]


def interval_of(starts: Starts, values: Indices) -> Indices:
    """The number of the interval that holds each value, which must be below `starts[-1]`."""
    count, size = len(starts) - 1, int(starts[1]) if len(starts) > 1 else 0
    # Shards tend to be of one size, but for the last, and a division is much faster than a search.
    if size and count < len(values) and np.array_equal(starts[:-1], np.arange(count) * size):
        return np.minimum(values // size, count - 1)
    return np.searchsorted(starts, values, side="right") - 1


def distinct(numbers: Indices) -> list[int]:
    """The intervals among `numbers`, in order, found without a sort."""
    found: list[int] = np.flatnonzero(np.bincount(numbers)).tolist()
    return found


def group_by_interval(starts: Starts, values: Indices) -> Iterator[tuple[int, Indices, Indices]]:
    """For each interval that holds some of `values`: its number, their places in order, and their offsets."""
    numbers = interval_of(starts, values)
    order = np.argsort(numbers.astype(np.min_scalar_type(len(starts))), kind="stable")  # A radix sort.
    first = 0
    counts = np.bincount(numbers)
    for number in np.flatnonzero(counts).tolist():
        rows = order[first : first + counts[number]]
        first += len(rows)
        yield number, rows, values[rows] - starts[number]
