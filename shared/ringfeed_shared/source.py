"""A dataset as the producer sees it: something that answers questions and makes runs."""

import json
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from ringfeed_shared.datasets.adapt import adapt, fingerprint_of, gathers, is_frozen, metadata_of
from ringfeed_shared.errors import DatasetError
from ringfeed_shared.failure import blame
from ringfeed_shared.hashing import digest
from ringfeed_shared.maker import Collate, DatasetMaker, Maker
from ringfeed_shared.order import ORDER_VERSION
from ringfeed_shared.packing import order_for
from ringfeed_shared.padding import Pad
from ringfeed_shared.permutation import MAX_LENGTH
from ringfeed_shared.plan import Recipe
from ringfeed_shared.protocol import CODEC, Description, Topic
from ringfeed_shared.schema import Schema
from ringfeed_shared.seeding import WATCHED, Seeder, noting_draws, seeded_in_full
from ringfeed_shared.tensors import Array, as_array

_PROBES = 8  # Samples tried for a schema, at the start and again spread over the dataset.


class Source(Protocol):
    def answer(self, topic: Topic) -> bytes: ...

    def maker(self, description: Description, recipe: Recipe, table: Array | None) -> Maker: ...


class DatasetSource:
    def __init__(self, dataset: Any, collate_fn: Collate | None = None) -> None:
        self.dataset = adapt(dataset)
        self.collate_fn = collate_fn or getattr(dataset, "collate_fn", None)
        if (
            self.collate_fn
            and type(self.collate_fn) is not Pad
            and type(dataset).__module__.startswith("torch.")
        ):
            self.dataset = dataset  # A collator expects this dataset's tensors, not an adapter's arrays.
        self._given = dataset, collate_fn

    def __reduce__(self) -> tuple[Any, ...]:
        return DatasetSource, self._given  # An adapted dataset would be a second copy of the same arrays.

    @property
    def frozen(self) -> bool:
        """Whether nothing that the user can do in this process changes the batches."""
        plain_collation = self.collate_fn is None or type(self.collate_fn) is Pad
        return is_frozen(self.dataset) and plain_collation

    def answer(self, topic: Topic) -> bytes:
        if topic == "description":
            return CODEC.encode(self.describe())
        if topic == "lengths":
            return self._lengths().tobytes()
        vocabulary = getattr(self.dataset, "vocabulary", None)
        return vocabulary.dumps().encode() if hasattr(vocabulary, "dumps") else b""  # type: ignore[union-attr]

    def maker(self, description: Description, recipe: Recipe, table: Array | None) -> Maker:
        collate = Pad.decode(recipe.pad) if recipe.pad else self.collate_fn
        return DatasetMaker(self.dataset, collate, description, order_for(description.length, recipe, table))

    def describe(self) -> Description:
        """Reads a sample, unless the dataset knows its schema: so do it where the workers are."""
        dataset, length = self.dataset, len(self.dataset)
        if length > MAX_LENGTH:
            raise DatasetError(f"A dataset may have {MAX_LENGTH:,} samples at most, not {length:,}.")
        schema, draws, problem = (dataset.schema, set(), "") if gathers(dataset) else self._probe(length)
        encoded = schema.encode() if schema else ""
        identity = f"{ORDER_VERSION}:{length}:{encoded}:{fingerprint_of(dataset)}"
        by_batch = not gathers(dataset) and getattr(dataset, "__getitems__", None)
        return Description(
            length,
            digest(identity.encode(errors="backslashreplace")),
            encoded,
            "objects" if self.collate_fn or not schema else "batches" if by_batch else "rows",
            schema.row_bytes if schema else 0,
            tuple(sorted(draws)),
            _as_json(metadata_of(dataset)),
            self.collate_fn.multiple_of if isinstance(self.collate_fn, Pad) else 1,
            problem,
        )

    def _read(self, index: int) -> Any:
        if hasattr(self.dataset, "__getitem__"):
            return self.dataset[index]
        return self.dataset.__getitems__([index])[0]

    def _read_watched(self, index: int) -> tuple[Any, set[str]]:
        """A sample, the same one every time, and the global generators that it draws from."""
        with seeded_in_full() as seeder:
            seeder.start(index)
            with noting_draws() as drawn:
                sample = self._read(index)
        return sample, drawn & WATCHED

    def _probe(self, length: int) -> tuple[Schema | None, set[str], str]:
        """The schema of the first sample that can be read, and the generators that it draws from."""
        problem = ""
        indices = [*range(min(length, _PROBES)), *range(_PROBES, length, length // _PROBES + 1)]
        for index in indices:
            try:
                sample, draws = self._read_watched(index)
            except Exception as error:
                problem = problem or f"{type(error).__name__}: {error} [sample {index}]"
                continue
            try:
                return Schema.of_sample(sample), draws, ""
            except Exception as error:
                return None, draws, "" if self.collate_fn else str(error)
        return None, set(), problem

    def _lengths(self) -> Array:
        length = len(self.dataset)
        lengths = getattr(self.dataset, "lengths", None)
        if lengths is None:
            with seeded_in_full() as seeder:
                lengths = np.fromiter((self._length_of(i, seeder) for i in range(length)), np.int64, length)
        known = as_array(lengths)
        if known.shape != (length,) or known.dtype.kind not in "iu":
            raise DatasetError(
                f"The dataset's `lengths` must hold one integer for each of {length:,} samples."
            )
        return known.astype(np.int64)

    def _length_of(self, index: int, seeder: Seeder) -> int:
        """The first axis of a sample's longest field."""
        seeder.start(index)
        try:
            fields = Schema.of_sample(self._read(index)).fields
            return max(field.shape[0] for field in fields if field.shape)
        except Exception as error:
            advice = "max_tokens reads every sample, unless the dataset has a `lengths` array"
            raise blame(error, f"measuring sample {index}; {advice}")  # noqa: B904


def _as_json(metadata: Mapping[str, Any]) -> str:
    """A user's dataset may keep anything under this name: only plain facts are passed on."""
    try:
        return json.dumps(dict(metadata), default=lambda value: value.item())
    except (AttributeError, TypeError, ValueError):
        return "{}"
