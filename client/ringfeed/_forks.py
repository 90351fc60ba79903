"""What happens to ringfeed's resources when the trainer forks.

The child must close every descriptor, or the producer would not see the trainer die. Batches that it inherits
must stay valid, and private.
"""

import os
import threading
from weakref import WeakSet


class ForkAware:
    def __init__(self) -> None:
        with lock():
            _watchers.add(self)

    def before_fork(self) -> None:
        pass

    def disown(self) -> None:
        """Runs in the child: let go of the parent's resources, without touching what they lead to."""


_watchers: WeakSet[ForkAware] = WeakSet()
_lock = threading.RLock()


def lock() -> threading.RLock:
    """No other thread forks while this is held."""
    return _lock


def _before() -> None:
    _lock.acquire()
    for watcher in list(_watchers):
        watcher.before_fork()


def _in_child() -> None:
    global _lock
    _lock = threading.RLock()
    for watcher in list(_watchers):
        watcher.disown()


os.register_at_fork(before=_before, after_in_parent=lambda: _lock.release(), after_in_child=_in_child)
