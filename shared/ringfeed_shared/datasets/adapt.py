"""What ringfeed needs to know about any map-style object."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ringfeed_shared.datasets.base import Dataset
from ringfeed_shared.schema import Schema
from ringfeed_shared.tensors import as_array


def adapt(dataset: Any) -> Any:
    """`dataset`, or a built-in with the same samples that can be read faster."""
    # Imported here because they adapt their own parts.
    from ringfeed_shared.datasets.compose import Concat, Subset

    kind = type(dataset)
    data = sys.modules.get("torch.utils.data")
    if isinstance(dataset, str | bytes) or hasattr(kind, "__fspath__"):
        raise TypeError(
            f"Expected a dataset, not the path {dataset!r}. Open it first, with the class for its format: "
            "NpyDataset, PuzzleDataset, TokenDataset, TextDataset, ImageFolder or ParquetDataset."
        )
    is_stream = data is not None and isinstance(dataset, data.IterableDataset)
    if is_stream or not hasattr(kind, "__len__") or not hasattr(kind, "__getitem__"):
        found = f"the class {dataset.__name__} itself" if isinstance(dataset, type) else f"a {kind.__name__}"
        raise TypeError(f"Expected a map-style dataset, with __len__ and __getitem__, but got {found}.")
    if isinstance(dataset, Dataset) and _overrides_getitem(dataset):
        return _BySample(dataset)
    if data is None:
        return dataset
    # Exact types only: a subclass may change what a sample is.
    if kind is data.TensorDataset and all(t.layout is sys.modules["torch"].strided for t in dataset.tensors):
        from ringfeed_shared.datasets.arrays import ArrayDataset

        return ArrayDataset(*map(as_array, dataset.tensors))
    if kind is data.ConcatDataset:
        return Concat(dataset.datasets)
    if kind is data.Subset and (
        isinstance(dataset.indices, range) or as_array(dataset.indices).dtype.kind in "iu"
    ):
        return Subset(dataset.dataset, dataset.indices)
    return dataset


class _BySample(Dataset):
    """Hides the fast paths of a built-in, which would pass over the `__getitem__` of a user's subclass."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self.metadata, self.varies_by_epoch = dataset.metadata, dataset.varies_by_epoch
        self.collate_fn = getattr(dataset, "collate_fn", None)
        self.vocabulary = getattr(dataset, "vocabulary", None)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        return self._dataset[index]

    def locate(self, index: int) -> str | None:
        return self._dataset.locate(index)

    @property
    def fingerprint(self) -> str:
        return fingerprint_of(self._dataset)


def _overrides_getitem(dataset: Dataset) -> bool:
    def is_ours(method: str) -> bool:
        owner = next(kind for kind in type(dataset).__mro__ if method in vars(kind))
        return owner.__module__.startswith("ringfeed_shared.")

    has_fast_path = dataset.frozen or bool(dataset.__getitems__)
    return not is_ours("__getitem__") and is_ours("__getitems__") and has_fast_path


def schema_of(dataset: Any) -> Schema | None:
    """The schema of a dataset that has `gather`. A user's own `schema` attribute means something else."""
    return dataset.schema if isinstance(dataset, Dataset) else None


def gathers(dataset: Any) -> bool:
    return schema_of(dataset) is not None


def is_frozen(dataset: Any) -> bool:
    return isinstance(dataset, Dataset) and dataset.frozen


def metadata_of(dataset: Any) -> Mapping[str, Any]:
    metadata = getattr(dataset, "metadata", None)
    return metadata if isinstance(metadata, Mapping) else {}


def fingerprint_of(owner: Any) -> str:
    """An object's own `fingerprint`, a value or a method, as text. Empty if it has none."""
    value = getattr(owner, "fingerprint", None)
    if callable(value):
        value = value()
    return "" if value is None else str(value)


def needs_batches(dataset: Any) -> bool:
    """Whether a user's code gets whole batches. Built-in readers give the same samples either way."""
    return bool(getattr(dataset, "__getitems__", None)) and not schema_of(dataset) and not is_frozen(dataset)


def read_batch(dataset: Any, indices: Sequence[int] | np.ndarray[Any, Any]) -> Sequence[Any]:
    """The samples at `indices`, in one call where the dataset allows it."""
    wanted = np.asarray(indices).tolist()
    read = getattr(dataset, "__getitems__", None)
    samples: Sequence[Any] = read(wanted) if read else [dataset[index] for index in wanted]
    if isinstance(samples, Mapping) or len(samples) != len(wanted):
        raise TypeError(
            f"{type(dataset).__name__}.__getitems__ must return a list of {len(wanted)} samples, "
            f"not a {type(samples).__name__} of {len(samples)}."
        )
    return samples
