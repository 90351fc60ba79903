"""Reads the configuration file."""

import os
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ringfeed_server.config.checks import INTEGER, TABLE, ConfigError, check_table
from ringfeed_server.config.options import OPTIONS

VERSION = 1

Flags = Mapping[str, Any]  # The parsed command line. None is a flag that was not given.

_KEYS = {"version": INTEGER, **{key: option.kind for key, option in OPTIONS.items()}, "datasets": TABLE}


class ConfigFile(NamedTuple):
    """Its top level has been checked. Without a file it is empty."""

    path: Path
    table: dict[str, Any]


def read_config(flags: Flags) -> ConfigFile:
    name = flags.get("config") or os.environ.get("RINGFEED_CONFIG")
    if not name:
        return ConfigFile(Path(), {})
    path = Path(os.path.expanduser(name)).absolute()
    with blaming(path):
        try:
            table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except OSError as error:
            raise ConfigError(f"{error.strerror}.") from None
        except UnicodeDecodeError:
            raise ConfigError("A TOML file must be saved as UTF-8.") from None
        except tomllib.TOMLDecodeError as error:
            raise ConfigError(f"{error}.") from None
        if table.get("version", VERSION) != VERSION:
            raise ConfigError(f"It has version {table['version']!r}, and this ringfeed reads {VERSION}.")
        check_table(table, _KEYS)
        datasets = table.get("datasets", {})
        check_table(datasets, dict.fromkeys(datasets, TABLE), "datasets.")
    if table.get("address"):
        table["address"] = str(path.parent / os.path.expanduser(table["address"]))
    return ConfigFile(path, table)


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
