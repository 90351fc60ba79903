"""The messages between the event loop, the workers and the supervisor. They never leave the producer."""

from typing import NamedTuple

from ringfeed_shared.codec import Codec
from ringfeed_shared.maker import Task
from ringfeed_shared.plan import Recipe
from ringfeed_shared.protocol import Description, Refused, Topic

# To a worker, and its replies.


class Fill(NamedTuple):
    """Comes with the descriptors of the slot and, if the recipe has one, of the table."""

    dataset: str
    description: Description
    recipe: Recipe
    task: Task
    slot: int
    size: int
    size_limit: int  # How far the worker may enlarge the slot.


class Filled(NamedTuple):
    end: int
    size: int
    used: int
    seconds: float
    failed: bool


class Question(NamedTuple):
    dataset: str
    topic: Topic


class Answered(NamedTuple):
    data: bytes


class Forget(NamedTuple):
    """Unmap these slots. There is no reply."""

    slots: tuple[int, ...]


Job = Fill | Question
Reply = Filled | Answered | Refused

# From the supervisor to the event loop.


class Served(NamedTuple):
    name: str
    key: str  # Differs between two datasets that have held the same name.


class Catalog(NamedTuple):
    """What is served from now on. Workers spawned before this message do not have it."""

    datasets: tuple[Served, ...]


class Spawned(NamedTuple):
    """Comes with the descriptor of the worker's channel."""

    worker: int
    lane: int
    pid: int


class Exited(NamedTuple):
    worker: int
    cause: str


# From the event loop to the supervisor.


class Kill(NamedTuple):
    worker: int


class Serving(NamedTuple):
    """Every dataset has been read once, and trainers are let in."""


JOBS = Codec([Fill, Filled, Question, Answered, Forget, Refused, Catalog, Spawned, Exited, Kill, Serving])
