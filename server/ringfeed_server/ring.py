"""The ring's slots, as numbers and sizes. The event loop owns the memory behind them."""

from dataclasses import dataclass
from itertools import count

from ringfeed_shared.memory import HUGE_PAGE

SMALLEST_SLOT_BYTES = 64 * 1024
_LARGEST_REUSE = 4  # A free slot serves a run down to a quarter of its size.


def slot_size(needed: int) -> int:
    """`needed`, rounded up so that similar runs reuse each other's slots, and a large one is whole huge pages."""
    step = max(
        HUGE_PAGE if needed > 2 * HUGE_PAGE else SMALLEST_SLOT_BYTES, 1 << max(needed.bit_length() - 4, 0)
    )
    return max(-(-needed // step), 1) * step


@dataclass(eq=False, slots=True)
class Slot:
    id: int
    size: int
    retired: bool = False  # Some process may see it for good, so it is never written again.


class Ring:
    def __init__(self) -> None:
        self.bytes = 0  # Of all open slots, free ones included.
        self.free: list[Slot] = []  # The most recently used is last, and still in the CPU's cache.
        self.closed: list[Slot] = []  # Since the scheduler last reported them.
        self._ids = count()

    def reuse(self, size: int, largest: int) -> Slot | None:
        largest = min(largest, _LARGEST_REUSE * size)
        for slot in reversed(self.free):
            if size <= slot.size <= largest:
                self.free.remove(slot)
                return slot
        return None

    def create(self, size: int) -> Slot:
        self.bytes += size
        return Slot(next(self._ids), size)

    def resize(self, slot: Slot, size: int) -> None:
        self.bytes += size - slot.size
        slot.size = size

    def give_back(self, slot: Slot) -> None:
        if slot.retired:
            self._close(slot)
        else:
            self.free.append(slot)

    def close_oldest_free(self) -> None:
        self._close(self.free.pop(0))

    def _close(self, slot: Slot) -> None:
        self.bytes -= slot.size
        self.closed.append(slot)
