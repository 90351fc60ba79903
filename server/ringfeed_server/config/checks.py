"""Checks the keys and the types of a TOML table."""

import json
from collections.abc import Callable, Collection, Mapping
from difflib import get_close_matches
from typing import Any, NamedTuple

from ringfeed_shared.errors import Error


class ConfigError(Error):
    """A flag, a variable or the configuration file is wrong."""


class Kind(NamedTuple):
    """What a value may be."""

    description: str
    accepts: Callable[[Any], bool]

    def __or__(self, other: "Kind") -> "Kind":
        description = f"{self.description} or {other.description}"
        return Kind(description, lambda value: self.accepts(value) or other.accepts(value))


def _of_type(description: str, *types: type) -> Kind:
    return Kind(description, lambda value: type(value) in types)  # Not isinstance: true is no integer.


def list_of(items: str, item: Kind) -> Kind:
    return Kind(f"a list of {items}", lambda value: type(value) is list and all(map(item.accepts, value)))


def table_of(items: str, item: Kind) -> Kind:
    return Kind(f"a table of {items}", lambda v: type(v) is dict and all(map(item.accepts, v.values())))


STRING = Kind("a string", lambda value: type(value) is str and value != "")
INTEGER = _of_type("an integer", int)
NUMBER = _of_type("a number", int, float)
BOOLEAN = _of_type("true or false", bool)
TABLE = _of_type("a table", dict)
ANYTHING = Kind("anything", lambda _: True)
STRINGS = list_of("strings", STRING)


def suggestion(word: str, known: Collection[str]) -> str:
    nearest = get_close_matches(word.lower(), known, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from {', '.join(sorted(known))}."


def check_table(table: Mapping[str, Any], kinds: Mapping[str, Kind], prefix: str = "") -> None:
    """`prefix` is the table's dotted name, with a dot at its end."""
    for key, value in table.items():
        if key not in kinds:
            raise ConfigError(f"Unknown key '{prefix}{key}'. {suggestion(key, kinds)}")
        if not kinds[key].accepts(value):
            shown = "empty" if value == "" else json.dumps(value, default=str, ensure_ascii=False)
            raise ConfigError(f"'{prefix}{key}' must be {kinds[key].description}, not {shown:.80}.")
