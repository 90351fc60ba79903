"""Finds the runs that trainers can share, and keeps finished ones for trainers that are behind."""

from bisect import bisect_right, insort
from operator import attrgetter

from ringfeed_server.ledger import Family, PlannedRun, Stream, Trainer
from ringfeed_server.ring import Ring, Slot

MAX_KEPT_RUNS = 512  # Each holds a descriptor.
CHEAP_KEPT_BYTES = 128 * 2**20  # Further behind than this, making a cheap run again beats cycling memory.
YOUNG_SECONDS = 20.0  # Worker time for which a new family keeps its costly runs for trainers yet to start.

_begin = attrgetter("begin")


class RunCache:
    def __init__(self, ring: Ring, budget: int, *, expects_others: bool) -> None:
        self._ring, self._budget, self._expects_others = ring, budget, expects_others
        self.kept: dict[PlannedRun, None] = {}  # Made and unclaimed, in the order kept.
        self.kept_bytes, self.most_kept_bytes = 0, budget // 2

    def find(self, family: Family, stream: Stream, unit: int) -> tuple[PlannedRun | None, int | None]:
        """The run that holds `unit`, if any, and where the one after that begins."""
        runs = family.streams.get(stream, ())
        after = bisect_right(runs, unit, key=_begin)
        holder = runs[after - 1] if after and unit < runs[after - 1].end else None
        return holder, runs[after].begin if after < len(runs) else None

    def add(self, run: PlannedRun) -> None:
        run.cached = True
        insort(run.family.streams.setdefault(run.stream, []), run, key=_begin)

    def withdraw(self, run: PlannedRun) -> None:
        """Let no further trainer claim `run`."""
        if run.cached:
            run.cached = False
            runs = run.family.streams[run.stream]
            del runs[bisect_right(runs, run.begin, key=_begin) - 1]
            if not runs:
                del run.family.streams[run.stream]

    def is_wanted(self, run: PlannedRun, besides: Trainer | None = None) -> bool:
        family = run.family
        if not run.cached or not family.trainers:
            return False
        if self._expects_others and run.costly and family.cost.total_seconds < YOUNG_SECONDS:
            return True
        return any(trainer is not besides and trainer.will_need(run) for trainer in family.trainers)

    def has_room(self, run: PlannedRun) -> bool:
        """A full cache holds on to what it has: those are the runs that a trainer behind reaches first."""
        size = run.slot.size
        if not run.costly and run.family.kept_bytes + size > CHEAP_KEPT_BYTES:
            return False
        return len(self.kept) < MAX_KEPT_RUNS and self.kept_bytes + size <= self.most_kept_bytes

    def settle(self, run: PlannedRun) -> None:
        """Keep or discard a run that no worker and no trainer holds."""
        if run.made and self.is_wanted(run) and self.has_room(run):
            self.kept[run] = None
            self._count(run, run.slot.size)
        else:
            self._discard(run)

    def take(self, run: PlannedRun) -> None:
        if run in self.kept:
            del self.kept[run]
            self._count(run, -run.slot.size)

    def sweep(self, family: Family) -> None:
        if family.kept_bytes:
            for run in [run for run in self.kept if run.family is family and not self.is_wanted(run)]:
                self._discard(run)

    def allocate(self, size: int, largest: int) -> Slot:
        """A slot of `size` to `largest` bytes, made from free slots and then from kept runs if need be."""
        while not (slot := self._ring.reuse(size, largest)):
            if not self._make_room(size):
                return self._ring.create(size)
        return slot

    def trim(self, free_slots: int) -> None:
        while len(self._ring.free) > free_slots:
            self._ring.close_oldest_free()
        while self._make_room(0):
            pass

    def _make_room(self, size: int) -> bool:
        """Take one step toward having `size` bytes to spare, if one is needed and possible."""
        if self._ring.bytes + size <= self._budget:
            return False
        if self._ring.free:
            self._ring.close_oldest_free()
        elif self.kept:
            self._discard(next(reversed(self.kept)))
        else:
            return False
        return True

    def _discard(self, run: PlannedRun) -> None:
        self.take(run)
        self.withdraw(run)
        self._ring.give_back(run.slot)

    def _count(self, run: PlannedRun, size: int) -> None:
        self.kept_bytes += size
        run.family.kept_bytes += size
