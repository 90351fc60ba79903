"""Datasets that choose among the samples of others."""

import math
import operator
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import accumulate, pairwise
from numbers import Integral
from typing import Any

import numpy as np

from ringfeed_shared.arguments import integer
from ringfeed_shared.datasets.adapt import adapt, needs_batches, read_batch
from ringfeed_shared.datasets.intervals import group_by_interval
from ringfeed_shared.datasets.mixing import Mixture
from ringfeed_shared.datasets.wrapper import Wrapper, lengths_of
from ringfeed_shared.hashing import derive_key
from ringfeed_shared.permutation import Indices, Permutation
from ringfeed_shared.schema import Column
from ringfeed_shared.seeding import epoch_key
from ringfeed_shared.tensors import as_array

Share = tuple[Any, Indices, Indices]  # A part, the rows of a request that it holds, and their indices in it.


class _Selection(Wrapper):
    """Each sample is a sample of one part, unchanged."""

    def _shares(self, indices: Indices) -> Iterator[Share]:
        raise NotImplementedError

    def gather(self, indices: Indices, out: Sequence[Column]) -> None:
        for part, rows, inner in self._shares(indices):
            if len(rows) == len(indices):
                part.gather(inner, out)
                continue
            for column, values in zip(out, part.read(inner).columns, strict=True):
                _scatter(column, rows, values)

    @property
    def __getitems__(self) -> Callable[[Sequence[int]], Sequence[Any]] | None:
        if self.schema is not None:
            return super().__getitems__
        # Otherwise samples stay seeded one by one, unless that is impossible or makes no difference.
        draws_nothing = self.frozen and all(part.__getitems__ for part in self.parts)
        return self._read_shares if draws_nothing or any(map(needs_batches, self.parts)) else None

    def _read_shares(self, indices: Sequence[int]) -> Sequence[Any]:
        samples: list[Any] = [None] * len(indices)
        for part, rows, inner in self._shares(np.array(list(map(self.in_range, indices)), np.int64)):
            if len(rows) == len(indices):
                return read_batch(part, inner)
            _scatter(samples, rows, read_batch(part, inner))
        return samples

    def _known_lengths(self) -> Indices | None:
        known: dict[int, Any] = {id(part): lengths_of(part) for part in self.parts}
        if any(lengths is None for lengths in known.values()):
            return None
        lengths = np.empty(len(self), np.int64)
        for part, rows, inner in self._shares(np.arange(len(self))):
            lengths[rows] = known[id(part)][inner]
        return lengths


class Subset(_Selection):
    """The samples of `dataset` at `indices`, in that order. Indices may repeat, or count from the end."""

    def __init__(self, dataset: Any, indices: Any) -> None:
        super().__init__([dataset])
        self.dataset = self.parts[0]
        self.indices = _checked_indices(indices, len(self.dataset))

    def __len__(self) -> int:
        return len(self.indices)

    def source(self, index: int) -> tuple[Any, int]:
        return self.dataset, int(self.indices[index])

    def _shares(self, indices: Indices) -> Iterator[Share]:
        chosen = self.indices
        inner = chosen.start + chosen.step * indices if isinstance(chosen, range) else chosen[indices]
        yield self.dataset, np.arange(len(indices)), inner

    @property
    def write_sample(self) -> Callable[[int, Any], Any]:
        """Present only if the dataset has it: otherwise this raises AttributeError."""
        write = self.dataset.write_sample
        return lambda index, out: write(int(self.indices[index]), out)

    @property
    def fingerprint(self) -> str:
        chosen = self.indices
        if isinstance(chosen, range):
            return self._digest("Subset", b"%d:%d:%d" % (chosen.start, chosen.step, len(chosen)))
        return self._digest("Subset", chosen.astype("<i8", copy=False).data)


class Concat(_Selection):
    """The samples of several datasets, one dataset after another."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        super().__init__(_listed(datasets))
        self._starts = [0, *accumulate(map(len, self.parts))]

    def __len__(self) -> int:
        return self._starts[-1]

    def source(self, index: int) -> tuple[Any, int]:
        number = bisect_right(self._starts, index) - 1
        return self.parts[number], index - self._starts[number]

    def _shares(self, indices: Indices) -> Iterator[Share]:
        for number, rows, inner in group_by_interval(self._starts, indices):
            yield self.parts[number], rows, inner

    @property
    def fingerprint(self) -> str:
        return self._digest("Concat")


class Mix(_Selection):
    """An epoch of `length` samples, by default as many as the datasets hold, shared out by `weights`.

    Each epoch a dataset gives its share to within one sample, from a new permutation of its own: no
    sample comes twice before all have come once. The datasets are interleaved even without `shuffle`.
    """

    def __init__(
        self, datasets: Iterable[Any], weights: Iterable[float], *, length: int | None = None
    ) -> None:
        super().__init__(_listed(datasets))
        self.varies_by_epoch = True
        self.weights = tuple(map(float, weights))
        self._sizes = [len(part) for part in self.parts]
        self._length = sum(self._sizes) if length is None else integer("length", length, 1)
        if len(self.weights) != len(self.parts):
            raise ValueError(f"Mix has {len(self.parts)} datasets but {len(self.weights)} weights.")
        if not all(0 <= weight < math.inf for weight in self.weights) or not any(self.weights):
            raise ValueError(f"Weights must be finite, not negative and not all zero: got {self.weights}.")
        if any(weight and not size for weight, size in zip(self.weights, self._sizes, strict=True)):
            raise ValueError(f"An empty dataset needs the weight 0: the datasets' sizes are {self._sizes}.")
        totals = [Fraction(0), *accumulate(map(Fraction, self.weights))]
        self._exact_starts = [total * self._length / totals[-1] for total in totals]
        self._latest: Mixture | None = None

    def __len__(self) -> int:
        return self._length

    def source(self, index: int) -> tuple[Any, int]:
        number, inner = self._mixture().source(index)
        return self.parts[number], inner

    def _shares(self, indices: Indices) -> Iterator[Share]:
        for number, rows, inner in self._mixture().shares(indices):
            yield self.parts[number], rows, inner

    def _mixture(self) -> Mixture:
        key, mixture = epoch_key("mix"), self._latest
        if mixture is None or mixture.key != key:
            mixture = self._latest = Mixture(key, self._exact_starts, self._sizes)
        return mixture

    @property
    def fingerprint(self) -> str:
        return self._digest("Mix", *(b"%d/%d" % start.as_integer_ratio() for start in self._exact_starts))


def random_split(dataset: Any, lengths: Sequence[float], *, seed: int = 0) -> list[Subset]:
    """Disjoint subsets that cover `dataset`. `lengths` are counts, or fractions that add up to 1.

    The split depends on `seed` and the sizes alone, so every rank and every rerun gets the same one.
    """
    dataset = adapt(dataset)
    total = len(dataset)
    if all(isinstance(length, Integral) for length in lengths) and sum(lengths) == total:
        counts = [int(length) for length in lengths]
    elif math.isclose(math.fsum(lengths), 1):
        ends = [min(round(total * fraction), total) for fraction in accumulate(map(float, lengths))]
        counts = [end - start for start, end in pairwise([0, *ends[:-1], total])]
    else:
        raise ValueError(f"lengths must add up to the dataset's {total:,} samples, or to 1: got {lengths}.")
    if any(length < 0 for length in lengths):
        raise ValueError(f"lengths must not be negative: got {lengths}.")
    order = Permutation(total, derive_key("split", operator.index(seed)))
    return [Subset(dataset, order(np.arange(*span))) for span in pairwise([0, *accumulate(counts)])]


def _scatter(column: Column, rows: Indices, values: Any) -> None:
    if isinstance(column, list):
        for row, value in zip(rows.tolist(), values, strict=True):
            column[row] = value
    else:
        column[rows] = values


def _listed(datasets: Iterable[Any]) -> Iterable[Any]:
    # One dataset is iterable too, and its samples could pass for datasets.
    if not isinstance(datasets, list | tuple) and hasattr(datasets, "__getitem__"):
        raise TypeError(f"Expected a list of datasets, not a {type(datasets).__name__}.")
    return datasets


def _checked_indices(indices: Any, length: int) -> Indices | range:
    """A private copy, counted from the start. A range stays one, since it takes no memory."""
    if isinstance(indices, range) and all(0 <= end < length for end in (*indices[:1], *indices[-1:])):
        return indices
    array = as_array(indices)
    if array.ndim != 1 or (array.dtype.kind not in "iu" and len(array)):
        raise TypeError(
            f"indices must be a sequence of integers, not {array.dtype} of shape {array.shape}. "
            "For a boolean mask, pass numpy.flatnonzero(mask)."
        )
    for end in map(int, (array.min(), array.max()) if len(array) else ()):
        if not -length <= end < length:
            raise IndexError(f"The subset names index {end}, but the dataset has {length:,} samples.")
    checked = array.astype(np.int64)
    checked[checked < 0] += length
    checked.flags.writeable = False
    return checked
