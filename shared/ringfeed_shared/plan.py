"""What one rank takes from an epoch, and where its batches begin and end.

A rank's *stream* is the positions congruent to its rank, numbered from 0. These numbers are *units*: runs and
batches are intervals of them. With `max_tokens`, a unit is a whole batch instead.
"""

from typing import Literal, NamedTuple

from ringfeed_shared.errors import ShardingError

Tail = Literal["exact", "drop", "pad"]


class Recipe(NamedTuple):
    """With the dataset, everything that the bytes of a trainer's batches depend on."""

    batch_size: int = 1
    shuffle: bool = False
    seed: int = 0
    rank: int = 0
    world: int = 1
    tail: Tail = "exact"
    skip_errors: bool = False
    pad: str = ""  # An encoded `Pad`.
    max_tokens: int = 0
    table: str = ""  # The digest of the order's table: cumulative weights, or samples by length.
    lane: int | None = None  # The one worker that must make every run, for sources that keep state.


class Cuts(NamedTuple):
    """`steps` batches from unit `first` to `end`. All hold `size` units but the last two."""

    first: int
    size: int
    steps: int
    last: int  # Where the last batch begins.
    end: int

    @classmethod
    def each(cls, steps: int) -> "Cuts":
        """One unit to a batch."""
        return cls(0, 1, steps, max(steps - 1, 0), steps)

    @classmethod
    def none(cls, size: int) -> "Cuts":
        return cls(0, size, 0, 0, 0)

    def edge(self, step: int) -> int:
        """Where batch `step` begins."""
        if step < self.steps - 1:
            return self.first + step * self.size
        return self.last if step < self.steps else self.end

    def step_at(self, unit: int) -> int:
        """The batch that holds `unit`."""
        if unit < self.last:
            return (unit - self.first) // self.size
        return self.steps - 1 if unit < self.end else self.steps

    def is_sound(self) -> bool:
        if self.steps == 0:
            return self.size > 0 and self.first == self.last == self.end
        shortfall = self.first + (self.steps - 1) * self.size - self.last
        if self.last < self.first or not 0 <= shortfall < self.size:
            return False
        return 0 < self.end - self.last <= self.size


class Plan(NamedTuple):
    """One pass: the rest of an epoch from the global position `start`."""

    epoch: int
    start: int
    cuts: Cuts


def cut(length: int, start: int, recipe: Recipe) -> Cuts:
    """Cut positions `start` to `length` into batches, with the same number of steps on every rank."""
    size, world = recipe.batch_size, recipe.world
    steps, left_over = divmod(length - start, size * world)
    end = length - left_over
    if left_over and recipe.tail != "drop":
        steps += 1
        end = length + (-left_over % world if recipe.tail == "pad" else 0)
    last = start + max(steps - 1, 0) * size * world
    if recipe.tail == "exact" and 0 < left_over < world:
        if steps == 1 or size == 1:
            raise ShardingError(
                f"{length - start:,} samples in batches of {size} cannot give {world} ranks the same number "
                "of steps. Pass drop_last=True to leave the last few out, or pad_ranks=True to repeat a few."
            )
        last -= world  # The last step borrows one sample for each rank from the step before it.

    def unit(position: int) -> int:
        return -((recipe.rank - position) // world)

    return Cuts(unit(start), size, steps, unit(last), unit(end))
