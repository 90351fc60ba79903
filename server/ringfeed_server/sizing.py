"""How long a run should be, from what earlier runs of its family cost."""

from ringfeed_server.ring import slot_size
from ringfeed_shared.layout import ALIGNMENT, SPARE_BYTES
from ringfeed_shared.plan import Recipe
from ringfeed_shared.protocol import Description
from ringfeed_shared.schema import Schema

RUN_BYTES = 8 * 2**20  # Enough for a trainer that its workers keep up with.
LONG_RUN_BYTES = 40 * 2**20  # For one that waits: a run's messages cost as much CPU as copying 4 MiB.
RUN_SECONDS = 0.025  # Short enough that a costly dataset spreads over the workers and its trainers.
OVERRUN = 4  # A worker ends a run early once it has taken this many times as long.
BURST_GROWTH = 4

_MEMORY = 0.5  # The weight of the past at each new run.
_BYTES_PER_TOKEN = 16


class Cost:
    """Running averages per unit."""

    def __init__(self, description: Description, recipe: Recipe) -> None:
        self.total_seconds = 0.0
        self._units = self._seconds = self._bytes = 0.0
        self._guess = recipe.max_tokens * _BYTES_PER_TOKEN or description.row_bytes
        in_columns = description.makes_for(recipe) != "objects"
        self._least = description.row_bytes if in_columns else 0
        self._margin = 1.0 if in_columns else 1.25
        fields = len(Schema.decode(description.schema).fields) if description.schema else 1
        self._spare = SPARE_BYTES + ALIGNMENT * fields

    def record(self, units: int, seconds: float, used_bytes: int) -> None:
        self.total_seconds += seconds
        self._units = self._units * _MEMORY + units
        self._seconds = self._seconds * _MEMORY + seconds
        self._bytes = self._bytes * _MEMORY + max(used_bytes - self._spare, 0)

    def seconds(self, units: int) -> float:
        return units * self._seconds / self._units if self._units else RUN_SECONDS

    def slot_for(self, units: int) -> int:
        return slot_size(int(units * self._unit_bytes()) + self._spare)

    def batches_per_run(self, batch_units: int, slot_bytes: int) -> int:
        by_time = RUN_SECONDS / max(self.seconds(batch_units), 1e-9)
        by_size = (slot_bytes - self._spare) / max(batch_units * self._unit_bytes(), 1)
        return max(1, int(min(by_time, by_size)))

    def _unit_bytes(self) -> float:
        seen = self._bytes / self._units if self._units else self._guess
        return max(self._least, seen * self._margin)
