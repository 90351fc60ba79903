"""The daemon's options. Each is a flag, a `RINGFEED_*` variable and a key of the file, in that precedence."""

import grp
import math
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ringfeed_server.config.checks import INTEGER, STRING, ConfigError, Kind, suggestion
from ringfeed_shared.arguments import LONGEST_WAIT_SECONDS
from ringfeed_shared.protocol import MAX_WORKERS
from ringfeed_shared.sizes import parse_size

_LEAST_MEMORY = 2**17  # Two of the smallest slots: one trainer.


@dataclass(frozen=True)
class Options:
    address: str | None = None
    workers: int | None = None
    memory: int | None = None
    group: int | None = None
    metrics_port: int | None = None
    metrics_host: str = "127.0.0.1"
    log_format: str = "text"
    log_level: str = "info"
    ray: str | None = None


def integer_from(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.strip().isdecimal() or not least <= int(text) <= most:
            raise ValueError(f"{text!r} is not a whole number from {least:,} to {most:,}.")
        return int(text)

    return parse


def parse_seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return min(float(text), LONGEST_WAIT_SECONDS)
    raise ValueError(f"{text!r} is not a positive number of seconds.")


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"{text!r} is not known. {suggestion(text, choices)}")
        return text.lower()

    return parse


def _memory(text: str) -> int:
    if (size := parse_size(text)) < _LEAST_MEMORY:
        raise ValueError(f"{size:,} bytes is too little. Give a unit, as in 512MiB.")
    return size


def _group(text: str) -> int:
    try:
        group = integer_from(0, 2**32 - 2)(text) if text.isdecimal() else grp.getgrnam(text).gr_gid
    except KeyError:
        raise ValueError(f"There is no group {text!r}. A number will do as well.") from None
    if os.geteuid() and group not in (os.getegid(), *os.getgroups()):
        raise ValueError(f"The daemon's user must be a member of the group {text!r} to grant it.")
    return group


class Option(NamedTuple):
    kind: Kind  # In the file.
    parse: Callable[[str], Any]
    metavar: str
    help: str


OPTIONS = {
    "address": Option(STRING, str, "DIR", "the folder of the daemon's sockets (default: /tmp/ringfeed-UID)"),
    "workers": Option(INTEGER, integer_from(1, MAX_WORKERS), "N", "worker processes (default: one a core)"),
    "memory": Option(STRING | INTEGER, _memory, "SIZE", "the ring's budget (default: 1GiB, or less to fit)"),
    "group": Option(STRING | INTEGER, _group, "GROUP", "a group whose members may connect"),
    "metrics_port": Option(INTEGER, integer_from(0, 65535), "PORT", "serve Prometheus metrics on this port"),
    "metrics_host": Option(STRING, str, "HOST", "the interface for metrics (default: 127.0.0.1)"),
    "log_format": Option(STRING, _one_of("text", "json"), "text|json", "the log's format (default: text)"),
    "log_level": Option(
        STRING,
        _one_of("debug", "info", "warning", "error"),
        "LEVEL",
        "debug, info (default), warning or error",
    ),
    "ray": Option(STRING, str, "ADDRESS", "make batches on this Ray cluster"),
}


def flag_of(key: str) -> str:
    return f"--{key.replace('_', '-')}"


def parse_option(key: str, text: str, origin: str) -> Any:
    try:
        return OPTIONS[key].parse(text)
    except ValueError as error:
        raise ConfigError(f"{origin}: {error}") from None


def merge_options(flags: Mapping[str, Any], file: Mapping[str, Any], file_path: Path) -> Options:
    """An empty variable counts as unset."""
    chosen = {}
    for key in OPTIONS:
        variable = f"RINGFEED_{key.upper()}"
        for origin, value in (
            (flag_of(key), flags.get(key)),
            (variable, os.environ.get(variable) or None),
            (f"{file_path}: '{key}'", file.get(key)),
        ):
            if value is not None:
                chosen[key] = parse_option(key, str(value), origin)
                break
    return Options(**chosen)
