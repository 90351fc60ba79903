"""Runs a dataset's code where a crash harms nothing."""

import os
import pickle
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from ringfeed_server.processes import describe_exit, fork
from ringfeed_shared.memory import create_memfd

T = TypeVar("T")


class Crash(NamedTuple):
    cause: str


def isolated(function: Callable[[], T]) -> T | Crash:
    """Call `function` in a forked child. Its exception is raised here."""
    with open(create_memfd("outcome"), "r+b") as outcome:

        def call() -> None:
            try:
                pickle.dump((function(), None), outcome)
            except Exception as error:
                pickle.dump((None, error), outcome)
            outcome.flush()

        _, status = os.waitpid(fork("ringfeed-worker", call, dies_with_parent=True), 0)
        if status or not os.fstat(outcome.fileno()).st_size:
            return Crash(describe_exit(status))
        outcome.seek(0)
        value: T
        value, error = pickle.load(outcome)
    if error is not None:
        raise error
    return value
