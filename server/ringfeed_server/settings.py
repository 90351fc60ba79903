"""What a producer is started with."""

from collections.abc import Callable
from dataclasses import dataclass

from ringfeed_server.pool import LocalPool, Pool, PoolContext
from ringfeed_shared.address import Folder

MAX_SPARE_WORKERS = 8


@dataclass(frozen=True)
class Settings:
    workers: int
    memory: int
    folder: Folder | None = None  # A daemon's address. An embedded producer has none.
    group: int | None = None  # The group that may connect, besides the user.
    pool: Callable[[PoolContext], Pool] = LocalPool
    replaces_workers: bool = (
        True  # Not those that keep state: after the death of one, all trainers are refused.
    )

    def local_workers(self, datasets: int) -> int:
        """Each further dataset brings a worker, which is used only while several datasets are being read."""
        if self.pool is not LocalPool:
            return 0
        return self.workers + min(max(datasets - 1, 0), MAX_SPARE_WORKERS)
