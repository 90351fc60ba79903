"""How far ahead of the trainer the drop-in reads its sampler and runs its workers.

torch asks for one more batch each time that it delivers one. A message for each costs more than a cheap batch,
so a fast trainer's requests go out in groups, earlier than torch's, wherever that cannot change a result.
"""

import sys
from time import perf_counter
from typing import Any

from torch.utils import data
from torch.utils.data.dataloader import _InfiniteConstantSampler

_GROUP_SECONDS = 0.020  # A group lasts the trainer about this long. One with a slower step gets torch's pace.
_MAX_GROUP = 2048
_STEADY_AFTER = 16  # Batches. The first were made during start-up, and say nothing of the trainer's speed.

# Once started, these draw from no generator that anyone else can see.
_SETTLED = (
    range,
    list,
    tuple,
    data.SequentialSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
    _InfiniteConstantSampler,
)


def settled_items(sampler: Any) -> int:
    """How many of a sampler's items are fixed once it has given the first. Subclasses may do anything."""
    kind = type(sampler)
    if kind is data.BatchSampler:
        return int(settled_items(sampler.sampler) // sampler.batch_size)
    if kind is data.RandomSampler and sampler.generator is not None:
        # It draws from the user's generator again as it goes, and once more at its end.
        return 0 if sampler.replacement else int(min(len(sampler.data_source), sampler.num_samples))
    return sys.maxsize if kind is data.RandomSampler or kind in _SETTLED else 0


class Pace:
    def __init__(self, depth: int, horizon: int) -> None:
        """torch stays `depth` requests ahead. The first `horizon` requests may be made earlier than that."""
        self._depth, self._horizon = depth, horizon
        self._asked, self._answered = depth, 0
        self._group = 0
        self._measured = 0, perf_counter()

    @property
    def most_ahead(self) -> int:
        return self._depth + 2 * self._group

    def due_after_answer(self) -> int:
        """How many requests to make now."""
        answered = self._answered = self._answered + 1
        if self._asked - answered >= self._depth + self._group:
            return 0
        if self._asked < self._horizon and answered >= _STEADY_AFTER:
            self._resize_group()
        target = max(answered + self._depth, min(answered + self.most_ahead, self._horizon))
        due = max(target - self._asked, 0)
        self._asked += due
        return due

    def _resize_group(self) -> None:
        (answered, then), now = self._measured, perf_counter()
        if self._answered - answered >= self._depth:  # Fewer may have arrived together.
            fitting = int(_GROUP_SECONDS * (self._answered - answered) / max(now - then, 1e-9))
            self._group = min(fitting, 2 * self._group + self._depth, _MAX_GROUP)
            self._measured = self._answered, now
