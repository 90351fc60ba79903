"""Sizes the daemon to the machine or the container that it is in."""

import logging

from ringfeed_shared.limits import memory_available, memory_limit, usable_cores
from ringfeed_shared.protocol import MAX_WORKERS
from ringfeed_shared.sizes import format_size

log = logging.getLogger("ringfeed")

_DEFAULT_MEMORY = 2**30
_LIMIT_PER_WORKER = 64 * 2**20  # A small container on a large machine sees all of its cores.


def default_workers() -> int:
    return max(min(usable_cores(), memory_limit() // _LIMIT_PER_WORKER, MAX_WORKERS), 1)


def fitted_memory(requested: int | None) -> int:
    """The ring's budget. Call it once the datasets are open, so that what they hold is counted."""
    if requested is None:
        return min(_DEFAULT_MEMORY, memory_available() // 2)
    # Shared memory past the limit brings the OOM killer, not an error.
    limit = memory_limit()
    if requested <= limit * 3 // 4:
        return requested
    fitted = memory_available() * 3 // 4
    sizes = map(format_size, (requested, limit, fitted))
    log.warning("A budget of %s does not fit the memory limit of %s. Using %s.", *sizes)
    return fitted
