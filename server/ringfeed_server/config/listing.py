"""The datasets that the file and the command line name."""

import glob
import os
import re
from dataclasses import replace
from pathlib import Path

from ringfeed_server.config.checks import ConfigError, suggestion
from ringfeed_server.config.file import ConfigFile, Flags, blaming, read_config
from ringfeed_server.config.options import flag_of
from ringfeed_server.config.specs import CALLABLE, TYPES, Spec, parse_spec
from ringfeed_shared.datasets.tokens import is_megatron_prefix
from ringfeed_shared.protocol import MAX_NAME_CHARACTERS

_SOURCE_FLAGS = TYPES["auto"].keys() - {"path"}


def list_datasets(flags: Flags, file: ConfigFile) -> dict[str, Spec]:
    """The file's, then the command line's, which replace any of the same name."""
    given = _from_command_line(flags["sources"], flags)
    specs = _from_file(file, skip=set(given)) | given
    if not specs:
        raise ConfigError(
            "There is nothing to serve. Name a SOURCE, or a --config file with [datasets.NAME]."
        )
    for name in specs:
        if not 0 < len(name) <= MAX_NAME_CHARACTERS or not name.isprintable():
            raise ConfigError(
                f"A dataset's name has 1 to {MAX_NAME_CHARACTERS} printable characters: {name!r}."
            )
    return specs


def list_one(flags: Flags) -> tuple[str, dict[str, Spec]]:
    """The name of the dataset that `inspect` or `bench` was given, and the listing that holds it."""
    file, source = read_config(flags), flags["source"]
    names = file.table.get("datasets", {})
    if source in names:
        return source, list_datasets({**flags, "sources": []}, file)
    if flags["config"]:
        advice = suggestion(source, names) if names else f"Add a table [datasets.{source}]."
        raise ConfigError(f"{file.path} has no dataset {source!r}. {advice}")
    specs = _from_command_line([source], flags)
    return next(iter(specs)), specs


def _from_file(file: ConfigFile, skip: set[str]) -> dict[str, Spec]:
    with blaming(file.path):
        return {
            name: parse_spec(table, f"datasets.{name}", file.path.parent)
            for name, table in file.table.get("datasets", {}).items()
            if name not in skip
        }


def _from_command_line(arguments: list[str], flags: Flags) -> dict[str, Spec]:
    given = {key: flags[key] for key in _SOURCE_FLAGS if flags.get(key) is not None}
    specs: dict[str, Spec] = {}
    for name, source in map(_split_name, arguments):
        if name in specs:
            raise ConfigError(f"Two sources are called {name!r}. Name each, as in NAME={source}.")
        table = {"factory": source} if _is_code(source) else {"path": source, **given}
        specs[name] = replace(parse_spec(table, name, Path.cwd()), shares_options=len(arguments) > 1)
    if given and not any(spec.type == "auto" for spec in specs.values()):
        raise ConfigError(f"{flag_of(min(given))} applies only to a path on the command line.")
    return specs


def _split_name(argument: str) -> tuple[str, str]:
    """A path may hold an equals sign too, as in `tables/year=2026`."""
    name, equals, source = argument.partition("=")
    if equals and "/" not in name and not os.path.exists(argument):
        if not source:
            raise ConfigError(f"{argument!r} names no source. Write NAME=PATH or NAME=module:callable.")
        return name, source
    if _is_code(argument):
        return re.split("[:.]", argument)[-1], argument
    path = Path(os.path.abspath(argument))
    if path.is_dir():
        return path.name, argument
    names_several = not path.exists() and (glob.has_magic(argument) or is_megatron_prefix(argument))
    return (path.parent.name if names_several else path.stem), argument


def _is_code(source: str) -> bool:
    if re.match(r"[^:]+\.py(:|$)", source) and os.path.isfile(source.partition(":")[0]):
        raise ConfigError(
            f"Name code as module:callable, without .py, from the module's folder: not {source}."
        )
    return bool(CALLABLE.fullmatch(source)) and not os.path.exists(source)
