"""The messages between a trainer and the producer. docs/protocol.md gives their sequence."""

from typing import Literal, NamedTuple

from ringfeed_shared import errors
from ringfeed_shared.codec import Codec
from ringfeed_shared.plan import Cuts, Plan, Recipe

MAX_MESSAGE_BYTES = 64 * 1024  # From a trainer to a daemon. Real ones are under 1 KiB.
MAX_NAME_CHARACTERS = 100
MAX_WORKERS = 1024
NO_LIMIT = 2**62

# copy: others may read the slot. own: it is the trainer's alone. view: read it in place, and never write.
Access = Literal["copy", "own", "view"]
Topic = Literal["description", "lengths", "vocabulary"]


class Description(NamedTuple):
    """What the scheduler and the trainer need to know of a dataset, which neither of them opens."""

    length: int
    fingerprint: str
    schema: str = ""  # An encoded `Schema`; empty if the first sample has none.
    # rows: each is made alone. batches: rows, made one batch at a time. objects: batches of any form.
    makes: Literal["rows", "batches", "objects"] = "objects"
    row_bytes: int = 0
    draws: tuple[str, ...] = ()  # The global generators that the first sample used.
    metadata: str = "{}"  # JSON.
    pad_multiple: int = 1  # Of the dataset's own collate_fn.
    problem: str = ""  # Why no sample could be read or stacked.

    def makes_for(self, recipe: Recipe) -> str:
        return "objects" if recipe.pad or recipe.max_tokens else self.makes


class Report(NamedTuple):
    """A trainer's own account of its progress, for `ringfeed status`."""

    epoch: int = 0
    step: int = 0
    steps: int = 0
    samples: int = 0
    waited_s: float = 0.0
    elapsed_s: float = 0.0


# On the Unix socket.


class Greeting(NamedTuple):
    identity: bytes  # The trainer's ZeroMQ routing id, which ties its two sockets together.
    endpoint: str  # Where to connect; empty for the socket in the address folder.


class Descriptor(NamedTuple):
    """Carries one file descriptor: a slot for the next `Ready`, or a table for the next `Join`."""


class Refused(NamedTuple):
    """Ends the connection."""

    error: str
    message: str

    @classmethod
    def because(cls, error: Exception) -> "Refused":
        return cls(type(error).__name__, str(error))

    def exception(self) -> errors.Error:
        return errors.by_name(self.error)(self.message)


# From a trainer, over ZeroMQ.


class Hello(NamedTuple):
    dataset: str
    name: str


class Ask(NamedTuple):
    topic: Topic


class AskStatus(NamedTuple):
    pass


class Join(NamedTuple):
    recipe: Recipe
    prefetch: int | None
    readonly: bool


class Seek(NamedTuple):
    """Start reading at `unit`. Every run that the trainer holds goes back, but for those in `keep`."""

    serial: int  # Tells the announcements for this seek from stale ones.
    plan: Plan
    unit: int
    later_epochs: Cuts
    keep: tuple[int, ...] = ()


class Want(NamedTuple):
    """Credit: runs may be made up to a unit of an epoch, and within a window past the `finished` ones."""

    until_epoch: int
    until_unit: int
    finished: int  # How many announced runs the trainer has read to the end since the seek.
    released: tuple[int, ...] = ()
    retired: tuple[int, ...] = ()  # Released, but a forked child may still read them.
    inputs: tuple[bytes, ...] = ()  # For a lane: one for each further unit.
    report: Report | None = None


# To a trainer, over ZeroMQ.


class Answer(NamedTuple):
    data: bytes


class Joined(NamedTuple):
    pass


class Ready(NamedTuple):
    serial: int
    run: int  # Never reused, so a late release cannot free a slot's next run.
    begin: int
    end: int
    slot: int
    size: int
    access: Access
    shared: bool
    forget: tuple[int, ...] = ()  # Slots that have been closed since the last announcement.


class Failed(NamedTuple):
    """Stands in for a run that could not be made at all."""

    serial: int
    begin: int
    end: int
    reason: Refused


_ON_THE_UNIX_SOCKET = (Greeting, Descriptor, Refused)
_FROM_TRAINERS = (Hello, Ask, AskStatus, Join, Seek, Want)
_TO_TRAINERS = (Answer, Description, Joined, Ready, Failed)
MESSAGES = (*_ON_THE_UNIX_SOCKET, *_FROM_TRAINERS, *_TO_TRAINERS)
CODEC = Codec(MESSAGES)
