"""The scheduler's records: trainers, runs, and the claims between them."""

from collections import Counter, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from ringfeed_server.budget import Account
from ringfeed_server.ring import Slot
from ringfeed_server.sizing import RUN_BYTES, Cost
from ringfeed_shared.maker import Fatal
from ringfeed_shared.plan import Cuts, Plan, Recipe
from ringfeed_shared.protocol import Description, Join, Refused

NOWHERE = Plan(0, 0, Cuts.each(0))


class Stream(NamedTuple):
    """Within a family, runs of one stream are interchangeable."""

    epoch: int
    cuts: Hashable  # Where the batch edges fall, for runs whose bytes depend on that.


@dataclass(eq=False)
class Family:
    """Trainers whose recipes give the same samples in the same order."""

    dataset: str
    description: Description
    recipe: Recipe
    cost: Cost
    trainers: list["Trainer"] = field(default_factory=list)
    streams: dict[Stream, list["PlannedRun"]] = field(default_factory=dict)  # Disjoint runs, in order.
    kept_bytes: int = 0

    @property
    def in_rows(self) -> bool:
        return self.description.makes_for(self.recipe) == "rows"

    @staticmethod
    def key(dataset: str, description: Description, recipe: Recipe) -> Hashable:
        if description.makes_for(recipe) == "rows":
            recipe = recipe._replace(batch_size=1, tail="exact")
        return dataset, recipe

    def stream(self, plan: Plan) -> Stream:
        if self.in_rows:
            return Stream(plan.epoch, None)
        first, size, _, last, end = plan.cuts
        return Stream(plan.epoch, plan.start if self.recipe.max_tokens else (first % size, last, end))


@dataclass(eq=False, slots=True)
class PlannedRun:
    """What the scheduler knows of a run, from its planning until its slot goes back. It never sees the bytes."""

    id: int
    family: Family
    stream: Stream
    plan: Plan
    begin: int
    end: int
    slot: Slot
    inputs: tuple[bytes, ...] = ()
    claims: dict["Trainer", "Claim"] = field(default_factory=dict)
    made: bool = False
    refusal: Refused | None = None  # Why it could not be made.
    cached: bool = False  # Whether further trainers may claim it.
    costly: bool = False
    readers: int = 0
    crashes: Counter[int] | None = None  # By mark.
    fatal: tuple[Fatal, ...] = ()


@dataclass(eq=False, slots=True)
class Claim:
    """A trainer's hold on a run, from when it is planned until the trainer releases it."""

    trainer: "Trainer"
    run: PlannedRun
    plan: Plan
    unit: int  # The first one that the trainer needs.
    lent: bool = False


@dataclass(eq=False)
class Trainer:
    id: bytes
    join: Join
    family: Family
    account: Account
    serial: int = 0
    plan: Plan = NOWHERE
    later_epochs: Cuts = NOWHERE.cuts
    unit: int = 0  # The first one that no claim covers.
    until: tuple[int, int] = (0, 0)
    waiting: deque[Claim] = field(default_factory=deque)  # Not announced yet, in order.
    held: dict[int, Claim] = field(default_factory=dict)  # Announced, by run.
    announced: int = 0
    finished: int = 0
    inputs: deque[bytes] = field(default_factory=deque)
    burst: int = 1  # The most batches in its next run. It grows, so that the first batch comes at once.
    run_bytes: int = RUN_BYTES
    served: float = 0.0  # Worker time spent on it, for taking turns.
    cramped: bool = False  # Its share of the budget, and nothing else, last kept a run from it.

    @property
    def ahead(self) -> int:
        """How many runs it has yet to read."""
        return len(self.waiting) + self.announced - self.finished

    @property
    def cursor(self) -> tuple[int, int]:
        return self.plan.epoch, self.unit

    def will_need(self, run: PlannedRun) -> bool:
        if run.stream.epoch != self.plan.epoch or self.plan is NOWHERE:
            return run.stream.epoch >= self.plan.epoch
        ahead = self.unit < run.end and max(run.begin, self.unit) < self.plan.cuts.end
        return ahead and run.stream == self.family.stream(self.plan)
