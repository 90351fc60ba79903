"""Turns one batch's indices into the batch that torch would make, by a shorter way where there is one."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset, _DatasetKind, default_collate
from torch.utils.data._utils import collate

Fetch = Callable[[Any], Any]

_RULES: dict[Any, Any] = collate.default_collate_fn_map


class Reading(NamedTuple):
    """How a loader reads its dataset: the arguments of torch's fetcher."""

    kind: int
    dataset: Any
    auto_collation: bool
    collate_fn: Callable[[Any], Any]
    drop_last: bool

    @property
    def only_gathers(self) -> bool:
        """Whether a batch is rows of a TensorDataset, so that making one runs none of the user's code."""
        dataset = self.dataset
        while type(dataset) is Subset:
            dataset = dataset.dataset
        stock = self.collate_fn is default_collate and _stacks_tensors()
        return self.auto_collation and stock and type(dataset) is TensorDataset

    def fetcher(self) -> Fetch:
        """For one pass."""
        fetch: Fetch = _DatasetKind.create_fetcher(*self).fetch  # type: ignore[no-untyped-call]
        if not self.only_gathers:
            return fetch
        dataset = self.dataset
        return lambda indices: _gather(dataset, indices) or fetch(indices)


def _gather(dataset: Any, indices: Any) -> list[torch.Tensor] | None:
    """None in any unusual case, which torch's own code then handles, or refuses in its own words."""
    if type(indices) is not list:
        return None
    try:
        while type(dataset) is Subset:
            dataset, indices = dataset.dataset, list(map(dataset.indices.__getitem__, indices))
        rows = np.array(indices)
        if rows.dtype == np.int64 and rows.ndim == 1 and all(map(_is_plain, dataset.tensors)):
            index = torch.from_numpy(rows)
            return [tensor.index_select(0, index) for tensor in dataset.tensors]
    except Exception:
        return None
    return None


def _is_plain(tensor: Any) -> bool:
    # Stacking rows of a tensor that is not contiguous can keep its layout.
    return type(tensor) is torch.Tensor and tensor.is_contiguous() and not tensor.requires_grad


def _stacks_tensors() -> bool:
    return _RULES.get(torch.Tensor) in (collate.collate_tensor_fn, _stack_tensors)


def collate_without_dev_shm() -> None:
    """For a worker, where torch's rule for tensors would make a file in /dev/shm for each.

    Changing the table also reaches the calls to `default_collate` in a user's own collate_fn.
    """
    if _stacks_tensors():
        _RULES[torch.Tensor] = _stack_tensors
        if _RULES.get(np.ndarray) is collate.collate_numpy_array_fn:
            _RULES[np.ndarray] = _stack_arrays


def _stack_tensors(batch: Any, *, collate_fn_map: Any = None) -> Any:
    first = batch[0]
    if first.is_nested or first.layout is not torch.strided:
        return collate.collate_tensor_fn(batch, collate_fn_map=collate_fn_map)
    # As in torch's workers, the result is contiguous and has the first sample's dtype.
    return torch.stack(batch, 0, out=first.new().resize_(len(batch), *first.shape))


def _stack_arrays(batch: Any, *, collate_fn_map: Any = None) -> Any:
    first = batch[0]
    alike = {(type(each), getattr(each, "dtype", None)) for each in batch} == {(np.ndarray, first.dtype)}
    if alike and first.dtype.kind in "biufc" and collate_fn_map.get(torch.Tensor) is _stack_tensors:
        with suppress(ValueError, TypeError):  # Shapes differ, or torch has no such dtype.
            return torch.from_numpy(np.array(batch, first.dtype, order="C"))
    return collate.collate_numpy_array_fn(batch, collate_fn_map=collate_fn_map)
