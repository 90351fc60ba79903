"""Progress of long start-up work, such as tokenising a corpus. Silent unless a reporter is set."""

from collections.abc import Callable

Reporter = Callable[[str, int, int], None]  # The task, the bytes done and the bytes in all.

_reporter: Reporter | None = None


def set_reporter(reporter: Reporter | None) -> None:
    global _reporter
    _reporter = reporter


def report(task: str, done: int, total: int) -> None:
    """The last report of a task that succeeds has `done == total`."""
    if _reporter is not None:
        _reporter(task, done, total)
