"""Does for a ringfeed loader what `Accelerator.prepare` does for torch's."""

from collections.abc import Callable, Iterator, Mapping
from functools import wraps
from typing import Any

from ringfeed._convert import converter_for, map_leaves
from ringfeed._loader import Loader
from ringfeed_shared.errors import ShardingError
from ringfeed_shared.extras import require
from ringfeed_shared.tensors import is_tensor


def prepare(accelerator: Any, loader: Any) -> Any:
    """`loader`, sharded, on the accelerator's device, and part of `save_state`. Call it on every rank."""
    if not isinstance(loader, Loader):
        return _prepare_drop_in(accelerator, loader)
    fit_to(accelerator, loader)
    prepared = PreparedLoader(loader, accelerator)
    accelerator.register_for_checkpointing(prepared)
    if "gather_for_metrics" not in vars(accelerator):
        accelerator.gather_for_metrics = _in_epoch_order(
            accelerator.gather_for_metrics, accelerator.gradient_state
        )
    return prepared


def _prepare_drop_in(accelerator: Any, loader: Any) -> Any:
    from ringfeed.torch import DataLoader

    if not isinstance(loader, DataLoader):
        raise TypeError(f"prepare takes one of ringfeed's loaders, not a {type(loader).__name__}.")
    prepared = accelerator.prepare(loader)
    # Accelerate has built a plain torch loader around its own samplers. The drop-in differs only in methods.
    if type(prepared.base_dataloader) is DataLoader.__base__:
        prepared.base_dataloader.__class__ = DataLoader
    return prepared


def fit_to(accelerator: Any, loader: Loader) -> None:
    """Give the loader the accelerator's rank and device, where its own options leave them open."""
    options = loader._options
    if options.framework == "jax":
        raise ValueError('Accelerate needs torch tensors: leave framework="jax" out.')
    if accelerator.split_batches:
        raise ValueError(
            "A ringfeed loader's batch_size is per rank: leave split_batches out, and divide it."
        )
    if options.shard in (None, "auto"):
        if getattr(getattr(accelerator, "parallelism_config", None), "non_data_parallel_size", 1) > 1:
            raise ShardingError(
                "Ranks that share a model need the same batches: pass shard=(data_rank, data_ranks)."
            )
        if options.shard is None and accelerator.num_processes > 1:  # Each rank may have drawn its own seed.
            [loader._ordering.seed] = require("accelerate.utils", "hf").broadcast_object_list([loader.seed])
        options.shard = loader._ordering.shard = accelerator.process_index, accelerator.num_processes
    if accelerator.even_batches and not options.drop_last and not options.max_tokens:
        options.pad_ranks = True
    options.framework = "torch"
    if options.device is None and accelerator.device_placement:
        options.device = accelerator.device
    loader._context.converter = converter_for(options)


class PreparedLoader:
    """Tells Accelerate when an epoch ends. Every other attribute is the loader's."""

    remainder = 0  # Accelerate is to cut nothing: the repeated rows are not the last ones that it gathers.

    def __init__(self, loader: Loader, accelerator: Any) -> None:
        self.loader = loader
        self._gradient_state, self._processes = accelerator.gradient_state, accelerator.num_processes
        self.end_of_dataloader = False

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "loader"), name)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        batches = iter(self.loader)
        self.end_of_dataloader = False
        self._gradient_state._add_dataloader(self)
        try:
            for batch in batches:
                self.end_of_dataloader = len(batches) == 0
                yield batch
        finally:
            self._gradient_state._remove_dataloader(self)
            batches.close()

    def state_dict(self) -> dict[str, Any]:
        return self.loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.loader.load_state_dict(state)

    def in_epoch_order(self, gathered: Any, *, as_objects: bool) -> Any:
        """Rows gathered rank after rank for the latest step, as the epoch has them and without the repeats."""
        progress = self.loader._cursor.newest
        if progress is None or not progress.step:
            return gathered
        recipe, world = progress.order.recipe, progress.order.recipe.world
        if recipe.tail == "exact" or recipe.max_tokens or world != self._processes or world == 1:
            return gathered
        positions = range(progress.place(1).position, progress.place().position)[: recipe.batch_size * world]
        rows = -(-len(positions) // world)
        order = [position % world * rows + number // world for number, position in enumerate(positions)]
        if (
            isinstance(gathered, list)
            and len(gathered) == rows * world
            and (as_objects or not _all_tensors(gathered))
        ):
            return [gathered[row] for row in order]
        return map_leaves(
            lambda x: x[order] if is_tensor(x) and x.shape[:1] == (rows * world,) else x, gathered
        )


def _all_tensors(gathered: list[Any]) -> bool:
    """Whether Accelerate gathered these as tensors, and not as objects with one for each row."""
    leaves: list[Any] = []
    map_leaves(leaves.append, gathered)
    return all(map(is_tensor, leaves))


def _in_epoch_order(gather: Callable[..., Any], gradient_state: Any) -> Callable[..., Any]:
    @wraps(gather)
    def gather_for_metrics(input_data: Any, use_gather_object: bool = False) -> Any:
        gathered, active = gather(input_data, use_gather_object), gradient_state.active_dataloader
        if not isinstance(active, PreparedLoader):
            return gathered
        return active.in_epoch_order(gathered, as_objects=use_gather_object)

    return gather_for_metrics
