"""Makes the dataset that a spec describes."""

import os
import sys
from collections.abc import Callable
from importlib import invalidate_caches
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from ringfeed_server.config.checks import ConfigError
from ringfeed_server.config.specs import TYPES, Spec
from ringfeed_shared.datasets.cache import Cache
from ringfeed_shared.datasets.compose import Concat, Mix, Subset, random_split
from ringfeed_shared.datasets.images import ImageFolder
from ringfeed_shared.datasets.npy import NpyDataset
from ringfeed_shared.datasets.parquet import ParquetDataset
from ringfeed_shared.datasets.puzzles import PuzzleDataset
from ringfeed_shared.datasets.sources import open_source
from ringfeed_shared.datasets.text import TextDataset
from ringfeed_shared.datasets.tokens import TokenDataset
from ringfeed_shared.datasets.transform import Map
from ringfeed_shared.datasets.vocabulary import UNITS, Vocabulary
from ringfeed_shared.padding import Pad
from ringfeed_shared.source import DatasetSource

_READERS: dict[str, Callable[..., Any]] = {
    "auto": open_source,
    "npy": NpyDataset,
    "puzzles": PuzzleDataset,
    "text": TextDataset,
    "tokens": TokenDataset,
    "images": ImageFolder,
    "parquet": ParquetDataset,
}
# What `open_source` passes on to each class. It ignores the rest.
_USED_OPTIONS: dict[type, set[str]] = {
    NpyDataset: {"dtype"},
    PuzzleDataset: {"dtype"},
    TextDataset: {"seq_len", "dtype", "vocab", "encoding"},
    TokenDataset: {"seq_len", "dtype"},
    ImageFolder: {"size"},
}

Vocabularies = dict[str, Vocabulary]  # By unit.


class Builder:
    """Text with no saved vocabulary takes the one that was built first, so that ids agree between texts."""

    def __init__(self, built_before: Vocabularies) -> None:
        self._built_before = built_before
        self.used: Vocabularies = {}

    def source(self, spec: Spec) -> DatasetSource:
        collate_fn: Any = Pad(**spec.extras["pad"]) if "pad" in spec.extras else None
        if "collate_fn" in spec.extras:
            collate_fn = _import(spec.extras["collate_fn"], spec.folder)
        return DatasetSource(self._dataset(spec), collate_fn)

    def _dataset(self, spec: Spec) -> Any:
        parts = [self._dataset(part) for part in spec.parts]
        match spec.type:
            case "factory":
                factory = _import(spec.options["factory"], spec.folder)
                arguments = spec.options.get("args", [])
                dataset = factory(**arguments) if isinstance(arguments, dict) else factory(*arguments)
            case "concat":
                dataset = Concat(parts)
            case "mix":
                dataset = Mix(parts, **spec.options)
            case _:
                dataset = self._read(spec)
        return _wrap(dataset, spec.extras, spec.folder)

    def _read(self, spec: Spec) -> Any:
        options, vocab = dict(spec.options), spec.options.get("vocab", "words")
        if "vocab" in TYPES[spec.type]:
            options["vocab"] = (self._built_before | self.used).get(vocab, vocab)
        dataset = _READERS[spec.type](**options)
        if isinstance(dataset, TextDataset) and dataset.vocabulary and vocab in UNITS:
            self.used[vocab] = dataset.vocabulary
        unused = spec.options.keys() - {"path"} - _USED_OPTIONS.get(type(dataset), set())
        if unused and spec.type == "auto" and not spec.shares_options:
            raise ConfigError(
                f"{min(unused)} does not apply to {options['path']}, a {type(dataset).__name__}."
            )
        return dataset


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
