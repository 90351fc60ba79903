"""Keyed hashes behind every seeded choice. Saved states rely on them, so their values never change."""

import hashlib

import numpy as np
from numpy.typing import NDArray


def derive_key(purpose: str, *numbers: int) -> int:
    """A 64-bit key. Its parts are hashed together, so (seed 0, epoch 1) is unrelated to (1, 0)."""
    text = ":".join([purpose, *map(str, numbers)])
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def scramble(key: int, counters: NDArray[np.integer]) -> NDArray[np.uint64]:
    """The outputs at `counters` of a SplitMix64 generator seeded with `key`."""
    bits = counters.astype(np.uint64)
    bits *= np.uint64(0x9E3779B97F4A7C15)
    bits += np.uint64(key)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(multiplier)
    bits ^= bits >> np.uint64(31)
    return bits


def uniform(key: int, counters: NDArray[np.integer]) -> NDArray[np.float64]:
    """One number in [0, 1) for each counter."""
    return (scramble(key, counters) >> np.uint64(11)) * 2.0**-53


def digest(*parts: bytes | memoryview) -> str:
    """A short hexadecimal digest of byte strings."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(memoryview(part).nbytes.to_bytes(8, "little"))
        hasher.update(part)
    return hasher.hexdigest()[:24]
