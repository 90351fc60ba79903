"""Randomness as a function of (seed, epoch, position).

Seeding `random` and `numpy.random` costs as much as a light sample. So a generator that a dataset has not
been seen to use is only watched: if it has moved at the end of a run, the run is made again with it seeded.
torch's is always seeded, since `torch.initial_seed()` reads it without moving it.
"""

import hashlib
import os
import random
import sys
import threading
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
from numpy.random.bit_generator import ISeedSequence

from ringfeed_shared.hashing import derive_key

WATCHED = frozenset({"random", "numpy"})

_LOW_32 = 0xFFFFFFFF
_ODD = 0x9E3779B1  # An odd multiplier keeps the 32-bit seeds of one epoch distinct.


class _Global(NamedTuple):
    save: Callable[[], Any]
    restore: Callable[[Any], Any]
    seed: Callable[[int], Any]


def _save_numpy() -> tuple[Any, ...]:
    name, key, *rest = np.random.get_state()
    return name, np.asarray(key).tobytes(), *rest  # Bytes, so that two states can be compared.


def _restore_numpy(saved: tuple[Any, ...]) -> None:
    state: Any = (saved[0], np.frombuffer(saved[1], np.uint32).tolist(), *saved[2:])
    np.random.set_state(state)


def _global_generators() -> dict[str, _Global]:
    found = {
        "random": _Global(random.getstate, random.setstate, random.seed),
        "numpy": _Global(_save_numpy, _restore_numpy, np.random.seed),
    }
    if torch := sys.modules.get("torch"):
        generator = torch.default_generator  # torch.manual_seed also visits every device: 150 times slower.
        found["torch"] = _Global(
            lambda: generator.get_state().numpy().tobytes(),
            lambda saved: generator.set_state(torch.frombuffer(bytearray(saved), dtype=torch.uint8)),
            generator.manual_seed,
        )
    return found


class _Words(ISeedSequence):
    """Seeds a bit generator from a hash, several times faster than a SeedSequence."""

    def __init__(self, key: int, position: int) -> None:
        self._key, self._position = key, position

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        material = hashlib.shake_128(b"%d:%d" % (self._key, self._position))
        return np.frombuffer(material.digest(n_words * np.dtype(dtype).itemsize), dtype)


class Seeder:
    """Seeds the generators for one sample after another, within one epoch."""

    def __init__(self, seed: int, epoch: int, used: Set[str]) -> None:
        self.seed, self.epoch = seed, epoch
        self.position = 0
        self.own: np.random.Generator | None = None
        self.requests = 0  # Calls of `rng` and `epoch_key`.
        self.key = derive_key("rng", seed, epoch)
        self.missed: set[str] = set()  # After the block: the generators that it used without a seed.
        self._generators = generators = _global_generators()
        self._saved = {name: generator.save() for name, generator in generators.items()}
        self._seeded = {name for name in generators if name in used or name == "torch"}
        self._seeds = [
            (generators[name].seed, derive_key(name, seed, epoch) & _LOW_32) for name in self._seeded
        ]

    def start(self, position: int) -> None:
        """Seed everything for the sample at `position`."""
        self.position = position
        self.own = None
        for seed, key in self._seeds:
            seed((position * _ODD + key) & _LOW_32)

    def start_collation(self, first_position: int) -> None:
        """Seed everything for a batch, on a stream apart from any sample's."""
        self.start(-1 - first_position)

    def finish(self) -> None:
        """Note the generators that were drawn from, or loaded, unseeded. Put back all that have moved."""
        self.missed = {
            name
            for name, generator in _global_generators().items()
            if name not in self._seeded and generator.save() != self._saved.get(name)
        }
        for name in (self._seeded | self.missed) & self._saved.keys():
            self._generators[name].restore(self._saved[name])


_current: Seeder | None = None
_lock = threading.RLock()  # The global generators are shared by the threads of in-process loaders.


def _reset_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_reset_lock)


@contextmanager
def seeded(seed: int, epoch: int, used: Set[str] = frozenset()) -> Iterator[Seeder]:
    """Make samples of one epoch inside this block. The global generators are left as they were found."""
    global _current
    with _lock:
        outer, seeder = _current, Seeder(seed, epoch, used)
        _current = seeder
        try:
            yield seeder
        finally:
            _current = outer
            seeder.finish()


@contextmanager
def seeded_in_full() -> Iterator[Seeder]:
    """For reading samples outside any epoch, the same ones every time."""
    with seeded(0, 0, WATCHED) as seeder:
        yield seeder


def rng() -> np.random.Generator:
    """The generator of the sample that is being made. Outside a loader, a fresh, unseeded one."""
    seeder = _current
    if seeder is None:
        return np.random.default_rng()
    seeder.requests += 1
    if seeder.own is None:
        words: Any = _Words(seeder.key, seeder.position)
        seeder.own = np.random.Generator(np.random.PCG64(words))
    return seeder.own


def epoch_key(purpose: str) -> int:
    """A key for a choice that a dataset makes anew each epoch. Outside a loader: seed 0, epoch 0."""
    seeder = _current
    if seeder is None:
        return derive_key(purpose, 0, 0)
    seeder.requests += 1
    return derive_key(purpose, seeder.seed, seeder.epoch)


@contextmanager
def noting_draws() -> Iterator[set[str]]:
    """Gives a set that, after the block, names the sources of randomness that the block used."""
    drawn: set[str] = set()
    with _lock, nullcontext(_current) if _current else seeded(0, 0) as seeder:
        generators, requests = _global_generators(), seeder.requests
        before = {name: generator.save() for name, generator in generators.items()}
        yield drawn
        drawn.update(name for name, generator in generators.items() if generator.save() != before[name])
        if seeder.requests != requests:
            drawn.add("ringfeed.rng()")
        if "torch" in sys.modules and "torch" not in generators and _torch_has_moved():
            drawn.add("torch")


def _torch_has_moved() -> bool:
    """Whether torch's generator was drawn from since it was last seeded."""
    torch = sys.modules["torch"]
    fresh = torch.Generator().manual_seed(torch.initial_seed())
    return not torch.equal(fresh.get_state(), torch.get_rng_state())
