"""`framework="jax"`: arrays on a device, or laid out by a sharding over the devices of one or more processes."""

from functools import partial
from typing import Any

import jax
import numpy as np

from ringfeed import _ranks
from ringfeed._convert import Convert, FrameworkConverter
from ringfeed._options import Options
from ringfeed_shared.errors import ShardingError
from ringfeed_shared.tensors import Array, without_carrier


class JaxConverter(FrameworkConverter):
    def __init__(self, options: Options) -> None:
        self._options, self._device = options, options.device
        self._spans_processes = not getattr(self._device, "is_fully_addressable", True)
        self._world = 1

    def start_pass(self) -> None:
        if self._spans_processes:
            self._world = _ranks.resolve(self._options.shard)[1]
            if self._world > 1 and (self._options.tail == "exact" or self._options.max_tokens):
                raise ShardingError(
                    "An array that spans processes needs the same shape from each. "
                    "Pass drop_last=True or pad_ranks=True, and no max_tokens."
                )

    def for_numbers(self, dtype: np.dtype[Any]) -> Convert:
        # Without x64, JAX keeps the low 32 bits of an integer and says nothing.
        held = jax.dtypes.canonicalize_dtype(dtype.newbyteorder("=")) if dtype.kind in "iu" else dtype
        return partial(self._put_narrowed, held) if held.itemsize < dtype.itemsize else self._put

    def _put_narrowed(self, held: np.dtype[Any], array: Array) -> Any:
        narrowed = array.astype(held)
        if (changed := narrowed != array).any():
            raise OverflowError(
                f"A batch holds the {array.dtype} value {array[changed].flat[0]}, which JAX would cut to {held}. "
                'Call jax.config.update("jax_enable_x64", True), or keep such values out of the samples.'
            )
        return self._put(narrowed)

    def _put(self, array: Array) -> Any:
        array = without_carrier(array)
        if not self._spans_processes:
            return jax.device_put(array, self._placement(array))
        if not array.ndim:
            raise ShardingError("An array that spans processes needs a batch axis, but this is a scalar.")
        # With the shape given, JAX refuses a sharding that takes the ranks' different rows for replicas.
        shape = (len(array) * self._world, *array.shape[1:])
        return jax.make_array_from_process_local_data(self._device, array, shape)

    def _placement(self, array: Array) -> Any:
        """The device or sharding. Every device gets the whole of a short batch that does not divide."""
        sharding = self._device
        is_full = array.shape[:1] == (self._options.batch_size,) and not self._options.max_tokens
        if is_full or not isinstance(sharding, jax.sharding.NamedSharding):
            return sharding
        try:
            sharding.shard_shape(array.shape)
        except (ValueError, IndexError):
            return jax.sharding.NamedSharding(sharding.mesh, jax.sharding.PartitionSpec())
        return sharding
