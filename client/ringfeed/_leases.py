"""The trainer's side of the ring: mappings of slots, and the leases that keep batches valid.

A run that is lent has one root array, of which every batch is a view. The slot goes back when the root is dead.
"""

import os
import weakref
from dataclasses import dataclass

from ringfeed import _forks
from ringfeed_shared.memory import Bytes, Mapping
from ringfeed_shared.protocol import Ready

MAX_LEASES = 8  # A trainer that keeps more runs alive than this gets copies, so that it pins no more.
_MAPPED_SLOTS = 128  # Mapping a slot again costs about as much as copying it.


@dataclass(eq=False, slots=True)
class _Lease:
    root: weakref.ref[Bytes]
    slot: int
    mapping: Mapping
    fd: int | None  # None once the mapping is private.


class Leases(_forks.ForkAware):
    def __init__(self, *, writable: bool) -> None:
        self._writable = writable
        self._mappings: dict[int, Mapping] = {}  # The least recently used is first.
        self._leases: dict[int, _Lease] = {}  # By run.
        super().__init__()

    def open(self, ready: Ready, fd: int, *, lend: bool) -> tuple[Bytes, bool]:
        """The slot's bytes, and whether views of them may be handed out. Takes `fd` over."""
        with _forks.lock():
            lend = lend and sum(lease.root() is not None for lease in self._leases.values()) < MAX_LEASES
            try:
                mapping = self._map(ready, fd)
                root = mapping.bytes()
                if lend:
                    self._leases[ready.run] = _Lease(weakref.ref(root), ready.slot, mapping, fd)
            finally:
                if ready.run not in self._leases:
                    os.close(fd)
            return root, lend

    def _map(self, ready: Ready, fd: int) -> Mapping:
        mapping = self._mappings.pop(ready.slot, None)
        if mapping is None or mapping.size != ready.size:
            mapping = Mapping(fd, ready.size, writable=self._writable, populate=True)
            mapping.hide_from_children()
        self._mappings[ready.slot] = mapping
        if len(self._mappings) > _MAPPED_SLOTS:
            del self._mappings[next(iter(self._mappings))]
        return mapping

    def forget(self, slots: tuple[int, ...]) -> None:
        for slot in slots:
            self._mappings.pop(slot, None)

    def runs(self) -> tuple[int, ...]:
        return tuple(self._leases)

    def collect(self) -> tuple[list[int], list[int]]:
        """End the leases that have no views left: the runs to release, and those to retire."""
        released: list[int] = []
        retired: list[int] = []
        with _forks.lock():
            for run in [run for run, lease in self._leases.items() if lease.root() is None]:
                fd = self._leases.pop(run).fd
                (retired if fd is None else released).append(run)
                if fd is not None:
                    os.close(fd)
        return released, retired

    def before_fork(self) -> None:
        for lease in list(self._leases.values()):
            if lease.fd is not None and lease.root() is not None:
                lease.mapping.make_private(lease.fd)
                self._mappings.pop(lease.slot, None)
                os.close(lease.fd)
                lease.fd = None

    def close(self) -> None:
        """Live batches stay valid: the producer retires whatever a trainer holds when it leaves."""
        with _forks.lock():
            self.before_fork()  # A later fork would need the descriptors.
            self.disown()

    def disown(self) -> None:
        while self._leases:
            if (fd := self._leases.popitem()[1].fd) is not None:
                os.close(fd)
        self._mappings.clear()
