"""Makes the dataset that a spec describes."""

import os
import sys
from collections.abc import Callable, Mapping
from importlib import invalidate_caches
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from ringfeed_server.config.checks import ConfigError
from ringfeed_server.config.specs import Spec
from ringfeed_shared.datasets.cache import Cache
from ringfeed_shared.datasets.compose import Concat, Mix, Subset, random_split
from ringfeed_shared.datasets.images import ImageFolder
from ringfeed_shared.datasets.npy import NpyDataset
from ringfeed_shared.datasets.parquet import ParquetDataset
from ringfeed_shared.datasets.puzzles import PuzzleDataset
from ringfeed_shared.datasets.text import TextDataset
from ringfeed_shared.datasets.tokens import TokenDataset
from ringfeed_shared.datasets.transform import Map
from ringfeed_shared.datasets.vocabulary import Vocabulary
from ringfeed_shared.padding import Pad
from ringfeed_shared.source import DatasetSource

_READERS: dict[str, Callable[..., Any]] = {
    "npy": NpyDataset,
    "puzzles": PuzzleDataset,
    "tokens": TokenDataset,
    "images": ImageFolder,
    "parquet": ParquetDataset,
}


def build_source(spec: Spec, vocabularies: Mapping[str, Vocabulary]) -> DatasetSource:
    """`vocabularies` are for text whose `vocab` is a unit."""
    collate_fn: Any = Pad(**spec.extras["pad"]) if "pad" in spec.extras else None
    if "collate_fn" in spec.extras:
        collate_fn = _import(spec.extras["collate_fn"], spec.folder)
    return DatasetSource(_build(spec, vocabularies), collate_fn)


def _build(spec: Spec, vocabularies: Mapping[str, Vocabulary]) -> Any:
    options, parts = spec.options, [_build(part, vocabularies) for part in spec.parts]
    match spec.type:
        case "factory":
            factory, arguments = _import(options["factory"], spec.folder), options.get("args", [])
            dataset = factory(**arguments) if isinstance(arguments, dict) else factory(*arguments)
        case "text":
            dataset = TextDataset(
                **{**options, "vocab": vocabularies.get(options["vocab"], options["vocab"])}
            )
        case "concat":
            dataset = Concat(parts)
        case "mix":
            dataset = Mix(parts, **options)
        case kind:
            dataset = _READERS[kind](**options)
    return _wrap(dataset, spec.extras, spec.folder)


def _wrap(dataset: Any, extras: dict[str, Any], folder: Path) -> Any:
    if "subset" in extras:
        bounds = slice(*map(extras["subset"].get, ("start", "stop", "step")))
        dataset = Subset(dataset, range(len(dataset))[bounds])
    if split := extras.get("split"):
        if not 0 <= split["part"] < len(split["lengths"]):
            raise ConfigError(
                f"split.part counts from 0 to {len(split['lengths']) - 1}, not {split['part']}."
            )
        dataset = random_split(dataset, split["lengths"], seed=split.get("seed", 0))[split["part"]]
    if "cache" in extras:
        dataset = Cache(dataset, extras["cache"])
    for key in ("map", "map_batches"):
        if key in extras:
            dataset = Map(dataset, _import(extras[key], folder), batched=key == "map_batches")
    return dataset


def _import(name: str, folder: Path) -> Callable[..., Any]:
    if os.fspath(folder) not in sys.path:
        sys.path.insert(0, os.fspath(folder))
    invalidate_caches()  # On a reload, the module may be newer than the listing of its folder.
    found: Callable[..., Any] = resolve_name(name)
    if not callable(found):
        raise ConfigError(f"{name} must be a function or a class, but its type is {type(found).__name__}.")
    return found
