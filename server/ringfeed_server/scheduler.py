"""Decides which run is made next, where, and for whom. It does no I/O and reads no clock.

The public methods are events. After any number of them, `decide` returns the instructions that follow.
"""

from collections import Counter, deque
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from ringfeed_server.budget import Budget
from ringfeed_server.cache import RunCache
from ringfeed_server.claims import Announce, Claims
from ringfeed_server.jobs import Answered, Fill, Filled, Job, Question, Reply
from ringfeed_server.ledger import Family, PlannedRun, Trainer
from ringfeed_server.planner import Planner
from ringfeed_server.ring import Ring
from ringfeed_server.sizing import OVERRUN, RUN_SECONDS, Cost
from ringfeed_shared.errors import ProtocolError, WorkerCrashedError
from ringfeed_shared.layout import NO_MARK
from ringfeed_shared.maker import Fatal, Task
from ringfeed_shared.protocol import Description, Join, Refused, Seek, Want

TRIES = 3  # Of a sample or a question whose worker dies.
_COSTLY_SECONDS_PER_BYTE = 2e-9  # Twenty times the cost of a copy.
_COSTLY_SECONDS = 8e-3  # Less than this may be overhead, or a worker that was preempted.


class Start(NamedTuple):
    worker: int
    job: Job


class Tell(NamedTuple):
    question: Question
    reply: Answered | Refused


class CloseSlot(NamedTuple):
    slot: int
    still_seen: bool


Instruction = Start | Announce | Tell | CloseSlot


@dataclass(eq=False, slots=True)
class Errand:
    question: Question
    crashes: int = 0


class Scheduler:
    def __init__(self, memory: int, width: int, *, expects_others: bool) -> None:
        """`width` is how many workers one dataset may keep busy."""
        self.width = width
        self.budget, self.ring = Budget(memory), Ring()
        self.cache = RunCache(self.ring, memory, expects_others=expects_others)
        self.trainers: dict[bytes, Trainer] = {}
        self.lanes: dict[int, int] = {}  # Of the workers that may be given work.
        self.idle: list[int] = []
        self.busy: dict[int, PlannedRun | Errand] = {}
        self._claims = Claims(self.budget, self.cache)
        self._planner = Planner(self.budget, self.cache, self._claims, width)
        self._families: dict[Hashable, Family] = {}
        self._queued: deque[PlannedRun | Errand] = deque()  # Questions, and runs to make again.
        self._told: list[Instruction] = []

    # Events from trainers.

    def trainer_joined(self, id: bytes, dataset: str, description: Description, join: Join) -> None:
        recipe = join.recipe
        key = Family.key(dataset, description, recipe)
        family = self._families.get(key) or Family(dataset, description, recipe, Cost(description, recipe))
        batch_units = min(recipe.batch_size, description.length or recipe.batch_size)
        account = self.budget.open(family.cost.slot_for(batch_units))
        self._families[key] = family
        self.trainers[id] = Trainer(id, join, family, account)
        family.trainers.append(self.trainers[id])

    def trainer_sought(self, id: bytes, seek: Seek) -> None:
        trainer, cuts = self.trainers[id], seek.plan.cuts
        for each in (cuts, seek.later_epochs):
            if not each.is_sound() or each.size != trainer.join.recipe.batch_size:
                raise ProtocolError(f"{each} does not describe this trainer's batches.")
        if not cuts.first <= seek.unit <= cuts.end:
            raise ProtocolError(f"Unit {seek.unit} is outside {cuts}.")
        trainer.serial, trainer.plan, trainer.unit, trainer.later_epochs = seek[:4]
        trainer.until, trainer.announced, trainer.finished, trainer.burst = (0, 0), 0, 0, 1
        trainer.inputs.clear()
        self._claims.release_waiting(trainer)
        for run in trainer.held.keys() - seek.keep:
            self._claims.release(trainer.held.pop(run))
        self.cache.sweep(trainer.family)

    def trainer_wants(self, id: bytes, want: Want) -> None:
        trainer = self.trainers[id]
        if want.finished > trainer.announced:
            raise ProtocolError(f"{want.finished} runs were read, but only {trainer.announced} announced.")
        trainer.until, trainer.finished = (want.until_epoch, want.until_unit), want.finished
        if trainer.join.recipe.lane is not None:
            trainer.inputs.extend(want.inputs)
        for runs, retire in ((want.released, False), (want.retired, True)):
            for run in runs:
                if run not in trainer.held:
                    raise ProtocolError(f"Run {run} was released, but is not lent to this trainer.")
                self._claims.release(trainer.held.pop(run), retire=retire)

    def trainer_left(self, id: bytes) -> None:
        trainer = self.trainers.pop(id)
        family = trainer.family
        family.trainers.remove(trainer)
        self._claims.release_waiting(trainer)
        for claim in trainer.held.values():
            self._claims.release(claim, retire=True)
        self.budget.close(trainer.account)
        self.cache.sweep(family)
        if not family.trainers:
            del self._families[Family.key(family.dataset, family.description, family.recipe)]

    def asked(self, question: Question) -> None:
        self._queued.append(Errand(question))

    # Events from workers.

    def worker_started(self, worker: int, lane: int) -> None:
        self.lanes[worker] = lane
        self.idle.append(worker)

    def worker_retired(self, worker: int) -> None:
        """Give it no more work."""
        self.lanes.pop(worker, None)
        if worker in self.idle:
            self.idle.remove(worker)

    def worker_replied(self, worker: int, reply: Reply) -> None:
        work = self.busy.pop(worker)
        if worker in self.lanes:
            self.idle.append(worker)
        if isinstance(work, Errand):
            assert not isinstance(reply, Filled)
            self._told.append(Tell(work.question, reply))
        elif isinstance(reply, Filled):
            self._filled(work, reply)
        else:
            assert isinstance(reply, Refused)
            self._give_up(work, reply)

    def worker_died(self, worker: int, cause: str, mark: int = NO_MARK) -> None:
        """Only once the worker can no longer write. `mark` is what its slot says that it was making."""
        self.worker_retired(worker)
        work = self.busy.pop(worker, None)
        if isinstance(work, Errand):
            work.crashes += 1
            if work.crashes < TRIES:
                self._queued.appendleft(work)
            else:
                what = "sample 0" if work.question.topic == "description" else f"the {work.question.topic}"
                self._told.append(Tell(work.question, _crashed(f"{_died(cause)} while it read {what}.")))
        elif work:
            self._run_crashed(work, cause, mark)

    def _filled(self, run: PlannedRun, filled: Filled) -> None:
        self._claims.resize(run, filled.size)
        self.ring.resize(run.slot, filled.size)
        units = filled.end - run.begin
        if filled.failed:
            self.cache.withdraw(run)  # The cause may pass.
        else:
            run.family.cost.record(units, filled.seconds, filled.used)
        run.costly = filled.seconds > max(_COSTLY_SECONDS, filled.used * _COSTLY_SECONDS_PER_BYTE)
        for trainer in run.claims:
            if units <= trainer.join.recipe.batch_size and filled.used > trainer.account.slot:
                self.budget.widen(trainer.account, filled.size)
        self._finish(run, filled.end)

    def _run_crashed(self, run: PlannedRun, cause: str, mark: int) -> None:
        crashes = run.crashes = run.crashes or Counter()
        crashes[mark] += 1
        if crashes[NO_MARK] >= TRIES or crashes.total() >= TRIES * (len(run.fatal) + 3):
            self._give_up(run, _crashed(f"{_died(cause)}, at no one sample. Is the machine out of memory?"))
        else:
            if crashes[mark] >= TRIES:
                run.fatal += (Fatal(mark, _died(cause)),)
            self._queued.appendleft(run)

    def _give_up(self, run: PlannedRun, refusal: Refused) -> None:
        run.refusal = refusal
        self.cache.withdraw(run)
        cuts = run.plan.cuts
        self._finish(run, min(run.end, cuts.edge(cuts.step_at(run.begin) + 1)))

    def _finish(self, run: PlannedRun, end: int) -> None:
        for trainer in run.claims if run.inputs else ():
            trainer.inputs.extendleft(reversed(run.inputs[end - run.begin :]))
        self._claims.shorten(run, end)
        run.made = True
        if not run.claims:
            self.cache.settle(run)

    # Decisions.

    def decide(self) -> list[Instruction]:
        instructions, self._told = self._told, []
        while self._queued and self.idle:
            work = self._queued.popleft()
            if isinstance(work, PlannedRun) and not work.claims:
                self.cache.settle(work)
            else:
                instructions.append(self._start(self.idle[-1], work))
        announcements: list[Announce] = []
        feed = self._planner.feed
        hungry = [trainer for trainer in self.trainers.values() if feed(trainer, announcements)]
        while self.idle and hungry:
            trainer = min(hungry, key=lambda each: (each.ahead > 0, each.served))
            worker = self._worker_for(trainer)
            run = None if worker is None else self._planner.plan_run(trainer)
            if worker is None or run is None:
                hungry.remove(trainer)
                continue
            instructions.append(self._start(worker, run))
            hungry = [t for t in hungry if t.family is not run.family or feed(t, announcements)]
        instructions += announcements
        self.cache.trim(free_slots=(self._planner.window + 8) * len(self.trainers))
        instructions += [CloseSlot(slot.id, slot.retired) for slot in self.ring.closed]
        self.ring.closed.clear()
        return instructions

    def abandoned(self) -> list[int]:
        """The workers that are making a run which nobody waits for. A lane's state is worth the wait."""
        return [
            worker
            for worker, work in self.busy.items()
            if isinstance(work, PlannedRun) and not work.claims and work.family.recipe.lane is None
        ]

    def _worker_for(self, trainer: Trainer) -> int | None:
        lane = trainer.join.recipe.lane
        if lane is not None:
            return next((worker for worker in self.idle if self.lanes[worker] == lane), None)
        # Each dataset has one worker to itself, so that a costly one cannot hold up a cheap one.
        at_work = [work.family.dataset for work in self.busy.values() if isinstance(work, PlannedRun)]
        borrowed = len(at_work) - len(set(at_work))
        return self.idle[-1] if trainer.family.dataset not in at_work or borrowed < self.width - 1 else None

    def _start(self, worker: int, work: PlannedRun | Errand) -> Start:
        self.idle.remove(worker)
        self.busy[worker] = work
        if isinstance(work, Errand):
            return Start(worker, work.question)
        family, slot = work.family, work.slot
        seconds = OVERRUN * RUN_SECONDS
        task = Task(work.plan, work.begin, work.end, seconds, bool(work.crashes), work.fatal, work.inputs)
        limit = max(self.budget.total // 2, slot.size)
        return Start(
            worker, Fill(family.dataset, family.description, family.recipe, task, slot.id, slot.size, limit)
        )


def _died(cause: str) -> str:
    return f"The worker {cause} in each of {TRIES} tries"


def _crashed(message: str) -> Refused:
    return Refused.because(WorkerCrashedError(message))
