"""The datasets on their way to a node, with the evidence that shows whether they are the same there.

They travel as pickles. Calling `module:callable` again could give each node another random split.
"""

import logging
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from ringfeed_server.isolation import Crash, isolated
from ringfeed_shared.collation import stack
from ringfeed_shared.datasets.adapt import fingerprint_of, is_frozen
from ringfeed_shared.datasets.base import Dataset
from ringfeed_shared.datasets.files import sampled_digest
from ringfeed_shared.errors import DatasetChangedError, DatasetError
from ringfeed_shared.protocol import CODEC, Description
from ringfeed_shared.seeding import seeded_in_full
from ringfeed_shared.source import Source

log = logging.getLogger("ringfeed")

_COMPARED_SAMPLES = 8


class Evidence(NamedTuple):
    description: Description
    samples: dict[int, str]  # Digests, by index.


class Item(NamedTuple):
    name: str
    pickled: bytes
    evidence: Evidence


class Cargo(NamedTuple):
    items: dict[str, Item]  # By key.
    folder: str
    import_path: list[str]

    def unpack(self, node: str) -> dict[str, Source]:
        """The sources by key, each checked against the daemon's."""
        with suppress(OSError):  # A node that lacks the folder may not need it.
            os.chdir(self.folder)
        sys.path[:0] = [entry for entry in self.import_path if entry not in sys.path]
        return {key: _open(item, node) for key, item in self.items.items()}


def witness(name: str, source: Source) -> Evidence:
    """What the daemon's own machine reads. The event loop runs no dataset's code, so children do."""
    failure = f"Dataset {name!r} cannot be read"
    described = isolated(partial(_describe, source, failure))
    if isinstance(described, Crash):
        raise DatasetError(f"{failure}: the worker {described.cause} while it read sample 0.")
    first, second = (isolated(partial(_sample_digests, source, described.length)) for _ in range(2))
    if isinstance(first, Crash) or first != second:
        log.warning("Dataset %r cannot be read alike twice, so no sample is compared between nodes.", name)
        return Evidence(described, {})
    return Evidence(described, first)


def pack(
    names: Mapping[str, str],
    sources: Mapping[str, Source],
    evidence: Mapping[str, Evidence],
    dumps: Callable[[Any], bytes],
) -> Cargo:
    """`names` is by key, and the others are by name."""
    items = {}
    for key, name in names.items():
        advice = "Open files and connections in __getitem__, or leave them out in __getstate__."
        with _explained(f"Dataset {name!r} cannot be pickled for Ray", advice):
            items[key] = Item(name, dumps(sources[name]), evidence[name])
    installed = (sys.prefix, sys.base_prefix)  # A node has a Python of its own.
    path = [entry for entry in map(os.path.abspath, sys.path) if not entry.startswith(installed)]
    return Cargo(items, os.getcwd(), path)


def _open(item: Item, node: str) -> Source:
    failure = f"The Ray node {node} cannot open the dataset {item.name!r}"
    differs = f"The dataset {item.name!r} differs on the Ray node {node}"
    advice = "Every node needs the daemon's files at the same paths, and the same code and libraries."
    ours = item.evidence.description
    try:
        with _explained(failure, advice):
            source: Source = pickle.loads(item.pickled)
    except DatasetChangedError as error:
        raise DatasetChangedError(f"{differs}: {error} {advice}") from None
    theirs = _describe(source, failure, advice)
    if theirs.fingerprint != ours.fingerprint:
        raise DatasetChangedError(
            f"{differs}: it has {theirs.length:,} samples and the fingerprint {theirs.fingerprint}, where the "
            f"daemon has {ours.length:,} and {ours.fingerprint}. {advice}"
        )
    for index, expected in item.evidence.samples.items():
        with _explained(f"{failure} at sample {index}", advice):
            found = _sample_digest(source, index)
        if found != expected:
            raise DatasetChangedError(f"{differs}: sample {index} is not the daemon's. {advice}")
    return source


def _describe(source: Source, failure: str, advice: str = "") -> Description:
    with _explained(failure, advice):
        description: Description = CODEC.decode(source.answer("description"))
    if description.problem:
        raise DatasetError(f"{failure}: {description.problem}. {advice}".strip())
    return description


def _sample_digests(source: Source, length: int) -> dict[int, str]:
    """Of evenly spaced samples, where the fingerprint may say nothing of content."""
    dataset = getattr(source, "dataset", None)
    if is_frozen(dataset) or (not isinstance(dataset, Dataset) and fingerprint_of(dataset)):
        return {}
    digests = {}
    for step in range(_COMPARED_SAMPLES if length else 0):
        index = step * (length - 1) // (_COMPARED_SAMPLES - 1)
        with suppress(Exception):  # A bad sample is reported at its batch.
            digests[index] = _sample_digest(source, index)
    return digests


def _sample_digest(source: Any, index: int) -> str:
    with seeded_in_full() as seeder:
        seeder.start(index)
        sample = source.dataset[index]
    with suppress(Exception):
        return sampled_digest(1, 0, lambda _: stack([sample]).columns)
    return ""  # Only the dataset's collate_fn understands it.


@contextmanager
def _explained(failure: str, advice: str) -> Iterator[None]:
    try:
        yield
    except DatasetChangedError:
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {error}".rstrip(".")
        raise DatasetError(f"{failure}: {reason}. {advice}".strip()) from None
