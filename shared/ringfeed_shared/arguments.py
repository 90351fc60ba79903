"""Checks of a user's arguments. Each returns the plain value, or raises an error that names the argument."""

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

LONGEST_WAIT_SECONDS = 1e9  # As good as for ever. Much more overflows the system's timers.


def integer(name: str, value: Any, least: int, limit: int = 2**60) -> int:
    if isinstance(value, bool | np.bool_) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    number = operator.index(value)
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}.")
    if number >= limit:
        raise ValueError(f"{name} must be less than {limit:,}, not {number:,}.")
    return number


def flag(name: str, value: Any) -> bool:
    if value not in (True, False, None):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def seconds(name: str, value: Any, *, may_be_zero: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}.")
    if math.isnan(value) or value < 0 or (value == 0 and not may_be_zero):
        raise ValueError(f"{name} must be a positive number of seconds, not {value!r}.")
    return min(float(value), LONGEST_WAIT_SECONDS)


def optional_names(name: str, value: Sequence[str] | None) -> list[str] | None:
    if value is None:
        return None
    if isinstance(value, str) or not len(value):
        raise ValueError(f"{name} must be a list of one or more names, not {value!r}.")
    return list(value)
