"""The base of datasets that are made of other datasets."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ringfeed_shared.datasets.adapt import adapt, fingerprint_of, is_frozen, metadata_of, schema_of
from ringfeed_shared.datasets.base import Dataset
from ringfeed_shared.errors import DatasetError
from ringfeed_shared.hashing import digest
from ringfeed_shared.permutation import Indices


class Wrapper(Dataset):
    """Forwards what its parts have in common. By default it shows its only part's samples, in order."""

    def __init__(self, parts: Iterable[Any]) -> None:
        self.parts = tuple(map(adapt, parts))
        if not self.parts:
            raise ValueError(f"{type(self).__name__} needs at least one dataset.")
        self.schema = _common(map(schema_of, self.parts))
        self.frozen = all(map(is_frozen, self.parts))
        self.varies_by_epoch = any(getattr(part, "varies_by_epoch", False) for part in self.parts)
        self.collate_fn = _common(getattr(part, "collate_fn", None) for part in self.parts)
        self.vocabulary = _common(getattr(part, "vocabulary", None) for part in self.parts)
        metadata = [metadata_of(part) for part in self.parts]
        self.metadata = _agreed(metadata)
        if "classes" not in self.metadata and all("classes" in own for own in metadata):
            advice = "Give them all the same classes=."
            warnings.warn(f"These datasets number their classes differently. {advice}", stacklevel=3)

    def __len__(self) -> int:
        return len(self.parts[0])

    def source(self, index: int) -> tuple[Any, int]:
        """The part that holds a sample, and the sample's index in it."""
        return self.parts[0], index

    def __getitem__(self, index: int) -> Any:
        part, inner = self.source(self.in_range(index))
        return part[inner]

    def locate(self, index: int) -> str | None:
        part, inner = self.source(self.in_range(index))
        place: str | None = part.locate(inner) if hasattr(part, "locate") else None
        return place

    @property
    def lengths(self) -> Indices | None:
        """Each sample's length, for `max_tokens=`, if it is known without reading the samples."""
        if self.varies_by_epoch and self.schema is None:
            raise DatasetError(
                "max_tokens= needs each index to keep its length, but this dataset's samples change each "
                "epoch. In place of a Mix, use Concat, with weights= on the loader."
            )
        return self._known_lengths()

    def _known_lengths(self) -> Indices | None:
        return lengths_of(self.parts[0])

    def _digest(self, kind: str, *options: bytes | memoryview) -> str:
        """A fingerprint from the parts' and from the wrapper's own options."""
        described = (f"{len(part)}:{fingerprint_of(part)}".encode(errors="replace") for part in self.parts)
        return digest(kind.encode(), *described, *options)


def lengths_of(dataset: Any) -> Indices | None:
    lengths = getattr(dataset, "lengths", None)
    return None if lengths is None else np.asarray(lengths)


def _common(values: Iterable[Any]) -> Any:
    first, *others = values
    return first if all(_same(first, other) for other in others) else None


def _agreed(metadata: list[Mapping[str, Any]]) -> dict[str, Any]:
    first, *others = metadata
    return {
        key: value for key, value in first.items() if all(key in m and _same(m[key], value) for m in others)
    }


def _same(first: Any, second: Any) -> bool:
    try:
        return first is second or bool(first == second)
    except (RuntimeError, ValueError):  # Arrays and tensors have no single answer.
        return False
