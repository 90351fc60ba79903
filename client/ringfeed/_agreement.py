"""Checks that the ranks of a torch.distributed job divide the same data in the same order.

It uses no collective, which would hang whenever only some ranks iterate. The first rank to start a pass leaves
its terms in the process group's store, and each later one compares its own with them.
"""

import json
import os
import socket
import sys
import traceback
from collections import Counter
from contextlib import suppress

from ringfeed import _ranks
from ringfeed._cursor import Progress
from ringfeed_shared.errors import ShardingError
from ringfeed_shared.hashing import digest

_made_at: Counter[str] = Counter()
_group_is_inherited = False


def _note_fork() -> None:
    global _group_is_inherited
    _group_is_inherited = _ranks.from_process_group() is not None  # Its connection is the parent's.


os.register_at_fork(after_in_child=_note_fork)


class Agreement:
    """Loaders on two ranks are the same loader if the same chain of calls made them, for the same n-th time.

    So a loader that only some ranks make never shifts the others, as it would under a plain count.
    """

    def __init__(self) -> None:
        calls = [(frame.f_code.co_qualname, line) for frame, line in traceback.walk_stack(sys._getframe())]
        place = digest(ascii(calls).encode())
        _made_at[place] += 1
        self._name = f"{place}/{_made_at[place]}"
        self._agreed: set[str] = set()

    def check(self, progress: Progress, order_name: str) -> None:
        """Before a pass delivers anything. Raises if an earlier rank began the same pass on other terms."""
        recipe = progress.order.recipe
        if (
            recipe.world == 1
            or _group_is_inherited
            or _ranks.from_process_group() != (recipe.rank, recipe.world)
        ):
            return
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # torchrun's store outlives a restart.
        key = f"ringfeed/{attempt}/{recipe.world}/{self._name}/{progress.plan.epoch}/{progress.plan.start}"
        if key in self._agreed:
            return
        rank = f"rank {recipe.rank} on {socket.gethostname()}"
        terms = {
            "data": f"{progress.order.length:,} samples with the fingerprint {progress.fingerprint}",
            "seed": f"seed {recipe.seed}",
            "order": f"the order {order_name!r}",
            "batches": f"batch_size {recipe.batch_size} with {recipe.tail!r} last batches",
        }
        first_rank, first_terms = json.loads(_first_value(key, json.dumps([rank, terms])))
        for what, ours in terms.items():
            if (theirs := first_terms.get(what, ours)) != ours:
                remedy = (
                    "Copy the same data to every node"
                    if what == "data"
                    else "Pass every rank the same options"
                )
                raise ShardingError(
                    f"The ranks differ in their {what}: {rank} has {ours}, but {first_rank} has {theirs}. "
                    f"Samples would be lost or repeated. {remedy}."
                )
        self._agreed.add(key)


def _first_value(key: str, value: str) -> str | bytes:
    """The value of the rank that came first. It waits for no other rank."""
    # The store may have ended with rank 0, or be of a kind that has no compare_set.
    with suppress(RuntimeError):
        store = sys.modules["torch.distributed"].distributed_c10d._get_default_store()
        first: bytes = store.compare_set(key, "", value)
        return first or value
    return value
