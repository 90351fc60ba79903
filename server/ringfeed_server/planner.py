"""What each trainer gets next: a run that exists, or a new one of the right length."""

from itertools import count, islice

from ringfeed_server.budget import Budget
from ringfeed_server.cache import RunCache
from ringfeed_server.claims import Announce, Claims
from ringfeed_server.ledger import PlannedRun, Trainer
from ringfeed_server.sizing import BURST_GROWTH, LONG_RUN_BYTES, RUN_SECONDS
from ringfeed_shared.plan import Plan
from ringfeed_shared.protocol import NO_LIMIT

MAX_WINDOW = 96  # Runs ahead of one trainer. Their descriptors must fit its socket's buffer.
_BEHIND_DISCOUNT = 3  # A trainer that is behind on a shared stream gets this many turns for another's one.
WINDOW_BYTES = 256 * 2**20  # Past this, a window holds only enough runs to keep the workers busy.


class Planner:
    def __init__(self, budget: Budget, cache: RunCache, claims: Claims, width: int) -> None:
        self._budget, self._cache, self._claims, self._width = budget, cache, claims, width
        self.window = min(2 * width + 2, MAX_WINDOW)
        self._run_ids = count()
        self._turn = 0.0

    def feed(self, trainer: Trainer, announcements: list[Announce]) -> bool:
        """Give the trainer what there is. Returns whether it wants a run that does not exist yet."""
        while True:
            while trainer.waiting and trainer.waiting[0].run.made:
                announcements.append(self._claims.announce(trainer))
            if not self._has_credit(trainer):
                return False
            run, _ = self._cache.find(trainer.family, trainer.family.stream(trainer.plan), trainer.unit)
            if run is None:
                return True
            if trainer in run.claims or run.slot.size > self._budget.room(trainer.account):
                # With nothing else to read, it cannot wait for room: it gets a smaller run of its own.
                trainer.cramped = trainer not in run.claims
                return not trainer.ahead
            self._claims.take(trainer, run)

    def _has_credit(self, trainer: Trainer) -> bool:
        epoch, _, cuts = trainer.plan
        if trainer.unit >= cuts.end:
            if trainer.until[0] <= epoch or not trainer.later_epochs.steps:
                return False
            trainer.plan, trainer.unit = Plan(epoch + 1, 0, trainer.later_epochs), trainer.later_epochs.first
            self._cache.sweep(trainer.family)
        return trainer.cursor < trainer.until and trainer.ahead < min(self._window_of(trainer), MAX_WINDOW)

    def _window_of(self, trainer: Trainer) -> int:
        """How many runs it may have ahead, the one that it is reading included."""
        if trainer.join.recipe.lane is not None:
            return max(trainer.join.prefetch or 0, 2) + 1
        if trainer.join.prefetch is not None:
            return MAX_WINDOW  # Its credit is the bound.
        return self._width + 2 if trainer.account.slot * self.window > WINDOW_BYTES else self.window

    def plan_run(self, trainer: Trainer) -> PlannedRun | None:
        """The trainer's next run, claimed and with a slot. None if it must first give some back."""
        family, plan, begin = trainer.family, trainer.plan, trainer.unit
        stream, cuts, cost = family.stream(plan), plan.cuts, family.cost
        too_large, next_begin = self._cache.find(family, stream, begin)
        batches = self._batches_per_run(trainer)
        step, room = cuts.step_at(begin), self._budget.room(trainer.account)
        limit = too_large.end if too_large else next_begin or NO_LIMIT
        if trainer.until[0] == plan.epoch:
            limit = min(limit, cuts.edge(cuts.step_at(trainer.until[1] - 1) + 1))
        end = min(cuts.edge(step + min(batches, trainer.burst)), limit)
        size = cost.slot_for(end - begin)
        trainer.cramped = size > room
        if trainer.cramped:
            if trainer.account.busy:
                return None
            end, size = min(cuts.edge(step + 1), limit), trainer.account.slot
        inputs = tuple(trainer.inputs.popleft() for _ in islice(range(len(trainer.inputs)), end - begin))
        run = PlannedRun(
            next(self._run_ids), family, stream, plan, begin, end, self._cache.allocate(size, room), inputs
        )
        if not too_large and family.recipe.lane is None:
            self._cache.add(run)
        self._take_turn(trainer, cost.seconds(end - begin))
        self._claims.take(trainer, run)
        trainer.burst = min(trainer.burst, batches) * BURST_GROWTH
        return run

    def _batches_per_run(self, trainer: Trainer) -> int:
        share = self._budget.share(trainer.account) // (self.window + 2)
        batches = trainer.family.cost.batches_per_run(trainer.plan.cuts.size, min(trainer.run_bytes, share))
        waits = trainer.burst > batches and trainer.announced == trainer.finished
        # Longer runs save messages, but need new slots: that pays only while runs are brief.
        if waits and trainer.family.cost.seconds(batches * trainer.plan.cuts.size) < RUN_SECONDS / 2:
            longest = min(LONG_RUN_BYTES, WINDOW_BYTES // self.window)
            trainer.run_bytes = max(trainer.run_bytes, min(2 * trainer.run_bytes, longest))
        if trainer.join.prefetch is not None and trainer.join.recipe.lane is None:
            return min(batches, max(1, trainer.join.prefetch // (self._width + 1)))
        return batches

    def _take_turn(self, trainer: Trainer, seconds: float) -> None:
        """Fair queuing: time is charged from the present turn, so that an idle trainer saves none up."""
        if any(other.cursor > trainer.cursor for other in trainer.family.trainers):
            seconds /= _BEHIND_DISCOUNT
        self._turn = max(self._turn, trainer.served)
        trainer.served = self._turn + seconds
