"""The life of a claim: taken, announced, released. Each step keeps the budget and the cache in step."""

from typing import NamedTuple

from ringfeed_server.budget import Budget
from ringfeed_server.cache import RunCache
from ringfeed_server.ledger import Claim, PlannedRun, Trainer
from ringfeed_shared.plan import Plan
from ringfeed_shared.protocol import Access, Failed, Ready


class Announce(NamedTuple):
    trainer: bytes
    message: Ready | Failed


class Claims:
    def __init__(self, budget: Budget, cache: RunCache) -> None:
        self._budget, self._cache = budget, cache

    def take(self, trainer: Trainer, run: PlannedRun) -> None:
        """Claim the run that holds the trainer's next unit."""
        self._cache.take(run)
        claim = run.claims[trainer] = Claim(trainer, run, trainer.plan, trainer.unit)
        trainer.waiting.append(claim)
        trainer.unit = min(run.end, trainer.plan.cuts.end)
        self._budget.charge(trainer.account, busy=run.slot.size)

    def announce(self, trainer: Trainer) -> Announce:
        """Hand the trainer its first waiting run, which has been made."""
        claim = trainer.waiting.popleft()
        run, slot = claim.run, claim.run.slot
        trainer.announced += 1
        if run.refusal:
            self.release(claim)
            return Announce(trainer.id, Failed(trainer.serial, run.begin, run.end, run.refusal))
        access = self._access(claim)
        if access != "copy":
            claim.lent = True
            self._budget.charge(trainer.account, busy=-slot.size, lent=slot.size)
        if access == "own":
            self._cache.withdraw(run)
        trainer.held[run.id] = claim
        run.readers += 1
        shared = run.readers > 1 or len(run.claims) > 1
        ready = Ready(trainer.serial, run.id, run.begin, run.end, slot.id, slot.size, access, shared)
        return Announce(trainer.id, ready)

    def _access(self, claim: Claim) -> Access:
        run, trainer = claim.run, claim.trainer
        if not self._budget.may_lend(trainer.account, run.slot.size):
            return "copy"
        if trainer.join.readonly:
            return "view"
        if len(run.claims) > 1 or run.slot.retired:
            return "copy"
        return "copy" if self._cache.is_wanted(run, besides=trainer) and self._cache.has_room(run) else "own"

    def release(self, claim: Claim, *, retire: bool = False) -> None:
        run, size = claim.run, claim.run.slot.size
        del run.claims[claim.trainer]
        self._budget.charge(claim.trainer.account, *((0, -size) if claim.lent else (-size, 0)))
        if retire:
            run.slot.retired = True
            self._cache.withdraw(run)
        if run.made and not run.claims:
            self._cache.settle(run)

    def release_waiting(self, trainer: Trainer) -> None:
        while trainer.waiting:
            self.release(trainer.waiting.pop())

    def shorten(self, run: PlannedRun, end: int) -> None:
        """End `run` early. Its trainers let go of what they claimed past it, to have room for the gap."""
        if end == run.end:
            return
        run.end = end
        for trainer, claim in list(run.claims.items()):
            plan: Plan = claim.plan
            if end >= plan.cuts.end:
                continue
            trainer.plan, trainer.unit = plan, max(end, claim.unit)
            while trainer.waiting[-1] is not claim:
                self.release(trainer.waiting.pop())
            if end <= claim.unit:
                self.release(trainer.waiting.pop())

    def resize(self, run: PlannedRun, size: int) -> None:
        for trainer in run.claims:
            self._budget.charge(trainer.account, busy=size - run.slot.size)
