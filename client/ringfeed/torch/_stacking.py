"""A worker's rules for stacking tensors and arrays. torch's own would make a file in /dev/shm for each field.

They go into torch's table of rules, so they also serve a user's collate_fn that calls `default_collate`.
"""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils import collate

from ringfeed_shared.layout import Sink

_RULES: dict[Any, Any] = collate.default_collate_fn_map
_IN_PLACE_BYTES = 32 * 1024  # A smaller field is copied faster than it is placed.


def stacks_tensors() -> bool:
    """Whether the user has left the rule for tensors alone."""
    return _is_stock(_RULES.get(torch.Tensor))


def _is_stock(rule: Any) -> bool:
    return getattr(rule, "__module__", None) in (collate.__name__, __name__)


class Stacker:
    def __init__(self) -> None:
        self.sink = Sink()  # Of the run being made.
        self._in_place = False

    def install(self) -> None:
        if stacks_tensors():
            _RULES[torch.Tensor] = self._tensors
            if _is_stock(_RULES.get(np.ndarray)):
                _RULES[np.ndarray] = self._arrays

    def collate(self, samples: Any) -> Any:
        """`default_collate`, straight into the slot, as long as no code of the user's could keep the result."""
        self._in_place = all(map(_is_stock, _RULES.values()))
        try:
            return collate.default_collate(samples)  # type: ignore[no-untyped-call]
        finally:
            self._in_place = False

    def _space(self, size: int) -> Any:
        return self.sink.space(size) if self._in_place and size >= _IN_PLACE_BYTES else None

    def _tensors(self, batch: Any, *, collate_fn_map: Any = None) -> Any:
        first = batch[0]
        if first.is_nested or first.layout is not torch.strided:
            return collate.collate_tensor_fn(batch, collate_fn_map=collate_fn_map)
        # As in torch's workers, the result is contiguous and has the first sample's dtype.
        shape = len(batch), *first.shape
        plain = type(first) is torch.Tensor and first.is_cpu and not first.is_quantized
        if plain and (space := self._space(len(batch) * first.nbytes)) is not None:
            return torch.stack(batch, 0, out=torch.from_numpy(space).view(first.dtype).view(shape))
        return torch.stack(batch, 0, out=first.new().resize_(shape))

    def _arrays(self, batch: Any, *, collate_fn_map: Any = None) -> Any:
        first = batch[0]
        dtype, shape = first.dtype, first.shape
        alike = all(
            type(each) is np.ndarray and each.dtype is dtype and each.shape == shape for each in batch
        )
        if alike and shape and dtype.kind in "biufc" and collate_fn_map.get(torch.Tensor) == self._tensors:
            space = self._space(len(batch) * first.nbytes)
            stacked = np.ndarray((len(batch), *shape), dtype, space)
            np.concatenate(batch, out=stacked.reshape(len(batch) * shape[0], *shape[1:]))
            with suppress(ValueError, TypeError):  # torch has no such dtype, and says so below.
                return torch.from_numpy(stacked)
        return collate.collate_numpy_array_fn(batch, collate_fn_map=collate_fn_map)
