"""Carries an exception from a worker to the trainer with its type, its sample and its traceback."""

import pickle
import sys
import traceback
from contextlib import suppress
from typing import Any

from ringfeed_shared.errors import SampleError


def blame(error: Exception, culprit: str) -> Exception:
    """`error`, saying which sample or batch it came from."""
    # The one would end the trainer's loop as if the epoch were over, and the other pass for no error at all.
    if isinstance(error, StopIteration) or not error:
        wrapped = SampleError(f"The dataset raised {error!r}")
        wrapped.__cause__ = error
        error = wrapped
    if len(error.args) == 1 and str(error) == error.args[0]:
        error.args = (f"{error} [{culprit}]",)
    else:
        error.add_note(f"[{culprit}]")
    return error


def name_batch(indices: list[int]) -> str:
    return f"the batch of samples {', '.join(map(str, indices[:16]))}{', ...' * (len(indices) > 16)}"


def pack_error(error: BaseException) -> bytes:
    kind = type(error)
    pickled = b""
    with suppress(Exception):
        pickled = pickle.dumps(error)
    notes = getattr(error, "__notes__", [])
    trace = "".join(traceback.format_exception(error)).rstrip()
    return pickle.dumps((pickled, kind.__module__, kind.__qualname__, str(error), notes, trace))


def unpack_error(packed: bytes) -> Exception:
    pickled, module, name, message, notes, trace = pickle.loads(packed)
    error = _unpickled(pickled, message) or _of_the_same_type(module, name, message)
    error = error or SampleError(f"{name}: {message}")
    error.__notes__ = [*notes, f"In a ringfeed worker:\n{trace}"]
    return error


def _unpickled(pickled: bytes, message: str) -> Exception | None:
    with suppress(Exception):
        error: Exception = pickle.loads(pickled)
        if str(error) == message:  # Unpickling calls the constructor, which may format the message again.
            return error
    return None


def _of_the_same_type(module: str, name: str, message: str) -> Exception | None:
    with suppress(Exception):
        kind: Any = sys.modules[module]
        for part in name.split("."):
            kind = getattr(kind, part)
        error: Exception = kind.__new__(kind)
        error.args = (message,)
        if message in str(error):
            return error
    return None
