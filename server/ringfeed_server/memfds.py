"""The descriptors behind the scheduler's slots and the trainers' tables. The loop never maps them."""

import fcntl
import os
from collections import Counter
from contextlib import suppress

from ringfeed_shared.errors import ProtocolError
from ringfeed_shared.layout import NO_MARK
from ringfeed_shared.memory import create_memfd, free_pages
from ringfeed_shared.plan import Recipe


class SlotFiles:
    def __init__(self) -> None:
        self._fds: dict[int, int] = {}

    def fd(self, slot: int) -> int:
        if slot not in self._fds:
            # Empty: the worker reserves the pages, so that the loop never waits for them.
            self._fds[slot] = create_memfd("slot")
        return self._fds[slot]

    def mark(self, slot: int) -> int:
        """What the slot's worker is making, or was when it died."""
        return int.from_bytes(os.pread(self.fd(slot), 8, 0), "little")

    def take_mark(self, slot: int) -> int:
        """Clears the mark, so that it cannot be blamed on the next worker."""
        if (mark := self.mark(slot)) != NO_MARK:
            os.pwrite(self.fd(slot), NO_MARK.to_bytes(8, "little"), 0)
        return mark

    def close(self, slot: int, *, still_seen: bool) -> None:
        if (fd := self._fds.pop(slot, None)) is not None:
            if not still_seen:
                free_pages(fd)
            os.close(fd)


class Tables:
    """The tables of weighted and packed orders, by digest, for as long as a trainer uses them."""

    def __init__(self) -> None:
        self.fds: dict[str, int] = {}
        self._users: Counter[str] = Counter()

    def add(self, recipe: Recipe, fd: int, length: int) -> None:
        """Takes `fd` over."""
        sealed = False
        with suppress(OSError):
            sealed = bool(fcntl.fcntl(fd, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK)
        fits = sealed and os.fstat(fd).st_size == length * (16 if recipe.max_tokens else 8)
        if not fits or self.fds.setdefault(recipe.table, fd) != fd:
            os.close(fd)
        if not fits:
            raise ProtocolError("The table is not a sealed memfd with an entry for each sample.")
        self._users[recipe.table] += 1

    def remove(self, digest: str) -> None:
        self._users[digest] -= 1
        if not self._users[digest]:
            del self._users[digest]
            os.close(self.fds.pop(digest))
