"""A dataset's table in the configuration file: checked, with its paths made absolute, and not yet opened."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ringfeed_server.config.checks import (
    ANYTHING,
    BOOLEAN,
    INTEGER,
    NUMBER,
    STRING,
    STRINGS,
    TABLE,
    ConfigError,
    Kind,
    check_table,
    list_of,
    suggestion,
    table_of,
)
from ringfeed_server.config.options import OPTIONS
from ringfeed_shared.datasets.vocabulary import UNITS

CALLABLE = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")

_CODE = Kind('"module:callable"', lambda value: type(value) is str and bool(CALLABLE.fullmatch(value)))
_PATHS = STRING | STRINGS
_DTYPES = STRING | table_of("strings", STRING)
_SIZE = INTEGER | list_of("integers", INTEGER)
_NUMBERS = list_of("numbers", NUMBER)
_PARTS = list_of("tables", TABLE)
_WINDOWS = {
    "path": _PATHS,
    "seq_len": INTEGER,
    "stride": INTEGER,
    "random_offset": BOOLEAN,
    "out_dtype": STRING,
}

# The keys of each type. Those of a built-in are its constructor's arguments.
TYPES: dict[str, dict[str, Kind]] = {
    "auto": {
        "path": STRING,
        "seq_len": INTEGER,
        "dtype": _DTYPES,
        "vocab": STRING,
        "encoding": STRING,
        "size": _SIZE,
    },
    "npy": {"path": _PATHS | table_of("paths", _PATHS), "dtype": _DTYPES, "fields": STRINGS},
    "puzzles": {"path": STRING, "dtype": _DTYPES, "set": STRING, "by": STRING, "ignore_index": INTEGER},
    "text": {**_WINDOWS, "vocab": STRING, "encoding": STRING},
    "tokens": {**_WINDOWS, "dtype": STRING},
    "images": {"path": STRING, "size": _SIZE, "crop": BOOLEAN, "classes": STRINGS},
    "parquet": {"path": _PATHS, "columns": STRINGS, "fill_null": ANYTHING, "scratch": STRING},
    "concat": {"parts": _PARTS},
    "mix": {"parts": _PARTS, "weights": _NUMBERS, "length": INTEGER},
    "factory": {"factory": _CODE, "args": TABLE | list_of("values", ANYTHING)},
}
# In the order in which they are applied.
_WRAPPERS = {"subset": TABLE, "split": TABLE, "cache": STRING | INTEGER, "map": _CODE, "map_batches": _CODE}
_COLLATION = {"pad": TABLE, "collate_fn": _CODE}
_SUBTABLES = {
    "subset": {"start": INTEGER, "stop": INTEGER, "step": INTEGER},
    "split": {"lengths": _NUMBERS, "part": INTEGER, "seed": INTEGER},
    "pad": {
        "value": NUMBER | table_of("numbers", NUMBER),
        "multiple_of": INTEGER,
        "lengths": BOOLEAN | STRING,
        "mask": BOOLEAN | STRING,
        "fields": list_of("names or positions", STRING | INTEGER),
        "axis": INTEGER,
        "side": STRING,
    },
}
_REQUIRED = ("path", "seq_len", "parts", "weights", "factory")  # Wherever they are allowed.


@dataclass
class Spec:
    """Equal specs give the same dataset from the same files."""

    type: str
    folder: Path  # Where the modules that it names are looked for first.
    options: dict[str, Any]
    parts: list["Spec"] = field(default_factory=list)
    extras: dict[str, Any] = field(default_factory=dict)  # Wrappers and collation.
    shares_options: bool = False  # With other sources, so that some may not be meant for this one.


def parse_spec(table: Mapping[str, Any], name: str, folder: Path, *, is_part: bool = False) -> Spec:
    """`name` is the table's dotted name, and relative paths start from `folder`."""
    kind, extra_kinds = _type_of(table, name), _WRAPPERS if is_part else _WRAPPERS | _COLLATION
    _check_keys(table, name, kind, extra_kinds)
    options = {key: value for key, value in table.items() if key in TYPES[kind]}
    for key in options.keys() & {"path", "scratch", "vocab"}:
        if key != "vocab" or options[key] not in UNITS:
            options[key] = _from_folder(folder, options[key])
    parts = [
        parse_spec(part, f"{name}.parts[{number}]", folder, is_part=True)
        for number, part in enumerate(options.pop("parts", ()))
    ]
    return Spec(kind, folder, options, parts, {key: table[key] for key in extra_kinds if key in table})


def _from_folder(folder: Path, paths: Any) -> Any:
    if isinstance(paths, dict):
        return {key: _from_folder(folder, value) for key, value in paths.items()}
    if isinstance(paths, list):
        return [_from_folder(folder, path) for path in paths]
    return str(folder / os.path.expanduser(paths))


def _type_of(table: Mapping[str, Any], name: str) -> str:
    if "type" in table:
        if (kind := str(table["type"])) not in TYPES:
            raise ConfigError(f"'{name}.type' cannot be {kind!r}. {suggestion(kind, TYPES)}")
        return kind
    if "factory" in table:
        return "factory"
    if "parts" in table:
        return "mix" if "weights" in table else "concat"
    return "auto"


def _check_keys(table: Mapping[str, Any], name: str, kind: str, extra_kinds: Mapping[str, Kind]) -> None:
    for key in table:
        if key in OPTIONS:
            raise ConfigError(f"'{name}.{key}' belongs at the top of the file, before the first table.")
        owners = [f'"{each}"' for each, keys in TYPES.items() if key in keys]
        if owners and key not in TYPES[kind]:
            raise ConfigError(f"'{name}.{key}' needs type = {' or '.join(owners)}, not {kind}.")
    check_table(table, {"type": STRING, **TYPES[kind], **extra_kinds}, f"{name}.")
    if kind == "auto" and "path" not in table:
        raise ConfigError(f"'{name}' needs 'path', 'factory' or 'parts'.")
    required = [key for key in _REQUIRED if key in TYPES[kind] and kind != "auto"]
    _require(table, required, f"'{name}', of type {kind},")
    for key in _SUBTABLES.keys() & table.keys():
        check_table(table[key], _SUBTABLES[key], f"{name}.{key}.")
    if "split" in table:
        _require(table["split"], ["lengths", "part"], f"'{name}.split'")
    if _COLLATION.keys() <= table.keys():
        raise ConfigError(f"'{name}' has both 'pad' and 'collate_fn'. Keep one.")


def _require(table: Mapping[str, Any], keys: list[str], owner: str) -> None:
    if missing := [key for key in keys if key not in table]:
        raise ConfigError(f"{owner} needs {missing[0]!r}.")
