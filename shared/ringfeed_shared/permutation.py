"""A keyed permutation of range(length) that needs no memory and seeks in O(1).

Saved states point into it, so its values never change (see `order.ORDER_VERSION`).
"""

import numpy as np
from numpy.typing import NDArray

from ringfeed_shared.hashing import scramble

Indices = NDArray[np.int64]
Words = NDArray[np.uint32]

MAX_LENGTH = 2**60  # Both halves of the network stay well inside 32 bits.
_SORTED_UP_TO = 4096  # A Feistel network is biased on small domains, where sorting hashes is cheap.
_ROUND_PAIRS = 3
_BLOCK = 16_384  # Positions at a time, so that the temporaries stay in the L2 cache.


class Permutation:
    """Call it with positions in range(length) to get the indices at those positions."""

    def __init__(self, length: int, key: int) -> None:
        self._length = length
        self._table: Indices | None = None
        if length <= _SORTED_UP_TO:
            self._table = np.argsort(scramble(key, np.arange(length)), kind="stable")
            return
        # The domain is `rows` x 2**bits, less than one row over `length`, so few values fall outside.
        self._bits = (length - 1).bit_length() // 2
        self._rows = _word(-(-length >> self._bits))
        self._column_mask, self._unused_bits = _word((1 << self._bits) - 1), _word(32 - self._bits)
        keys = scramble(key, np.arange(2 * _ROUND_PAIRS)).astype(np.uint32).reshape(-1, 2)
        self._keys = [tuple(map(_word, pair)) for pair in keys.tolist()]

    def __call__(self, positions: Indices) -> Indices:
        if self._table is not None:
            return self._table[positions]
        indices = np.empty(len(positions), np.int64)
        for start in range(0, len(positions), _BLOCK):
            indices[start : start + _BLOCK] = self._encipher(positions[start : start + _BLOCK])
        outside = np.flatnonzero(indices >= self._length)
        while len(outside):
            indices[outside] = self._encipher(indices[outside])
            outside = outside[indices[outside] >= self._length]
        return indices

    def _encipher(self, values: Indices) -> Indices:
        row = (values >> self._bits).astype(np.uint32)
        column = values.astype(np.uint32)
        column &= self._column_mask
        for row_key, column_key in self._keys:
            row += _round(column, row_key, _ONE)
            wraps = row // self._rows  # NumPy vectorises division by a scalar, but not %.
            wraps *= self._rows
            row -= wraps
            column ^= _round(row, column_key, self._unused_bits)
        result = row.astype(np.int64)
        result <<= self._bits
        result |= column
        return result


def _word(value: int) -> Words:
    """An operand as a 0-d array, which a ufunc takes in half the time of a scalar."""
    return np.array(value, np.uint32)


_ONE, _FOLD, _FIRST_FACTOR, _SECOND_FACTOR = map(_word, (1, 15, 0x85EBCA6B, 0xC2B2AE35))


def _round(half: Words, key: Words, dropped_bits: Words) -> Words:
    mixed: Words = half ^ key
    mixed *= _FIRST_FACTOR
    mixed ^= mixed >> _FOLD
    mixed *= _SECOND_FACTOR
    mixed >>= dropped_bits
    return mixed
