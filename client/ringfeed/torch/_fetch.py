"""Turns one batch's indices into the batch that torch would make, by a shorter way where there is one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset, _DatasetKind, default_collate

from ringfeed.torch._stacking import Stacker, stacks_tensors

Fetch = Callable[[Any], Any]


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
        stock = self.collate_fn is default_collate and stacks_tensors()
        return self.auto_collation and stock and type(dataset) is TensorDataset

    def fetcher(self, stacker: Stacker | None = None) -> Fetch:
        """For one pass. A worker passes its `stacker`."""
        direct = (
            self._replace(collate_fn=stacker.collate)
            if stacker and self.collate_fn is default_collate
            else self
        )
        fetch: Fetch = _DatasetKind.create_fetcher(*direct).fetch  # type: ignore[no-untyped-call]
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
