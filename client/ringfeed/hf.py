"""ringfeed's loaders under Hugging Face Accelerate and `transformers.Trainer`. See docs/frameworks.md."""

from typing import Any

from ringfeed._accelerate import PreparedLoader, fit_to, prepare
from ringfeed._api import DataLoader
from ringfeed._loader import Loader
from ringfeed_shared.errors import StateError
from ringfeed_shared.extras import require

__all__ = ["PreparedLoader", "TrainerMixin", "prepare"]

_STATE_KEY = "ringfeed"  # Among the callbacks' states in trainer_state.json.


class TrainerMixin:
    """Feeds training from ringfeed: `class MyTrainer(TrainerMixin, Trainer)`.

    `train_dataset` is a map-style dataset, or a loader from `ringfeed.DataLoader` or `ringfeed.connect`.
    """

    _ringfeed_loader: Loader

    def get_train_dataloader(self: Any) -> Loader:
        if self.train_dataset is None:
            raise ValueError("Training needs a train_dataset.")
        given = isinstance(self.train_dataset, Loader)
        loader: Loader = self.train_dataset if given else _loader_for(self)
        fit_to(self.accelerator, loader)
        self._ringfeed_loader = loader
        return loader

    def get_resumed_dataloader(self, dataloader: Loader, *skipped: Any, **named: Any) -> Loader:
        """The loader has its place from the checkpoint, so there is nothing to skip."""
        return dataloader

    def _save_checkpoint(self: Any, *arguments: Any, **options: Any) -> Any:
        # Trainer fetches a whole step's batches at once, and saves only between steps: none is unconsumed.
        self.state.stateful_callbacks[_STATE_KEY] = self._ringfeed_loader.state_dict()
        return super()._save_checkpoint(*arguments, **options)  # type: ignore[misc]

    def _init_training_state(self: Any, *arguments: Any, **options: Any) -> tuple[int, int]:
        """The epoch to start in, and how many of its batches are done."""
        epoch, done = super()._init_training_state(*arguments, **options)  # type: ignore[misc]
        saved, loader = self.state.stateful_callbacks.get(_STATE_KEY), self._ringfeed_loader
        if saved is None and done:
            raise StateError(
                "This checkpoint was saved in mid-epoch without TrainerMixin, so its order cannot be continued. "
                "Pass ignore_data_skip=True to start that epoch again."
            )
        if saved is None or self.args.ignore_data_skip:
            return epoch, done
        # Trainer works these out from the step count, which is wrong once the batch size or world has changed.
        loader.load_state_dict(saved)
        return loader.epoch, len(loader) - len(iter(loader))


def _loader_for(trainer: Any) -> Loader:
    """The loader that the trainer's arguments describe."""
    args, dataset, collator = trainer.args, trainer.train_dataset, trainer.data_collator
    if args.train_sampling_strategy not in ("random", "sequential"):
        raise ValueError(
            f"TrainerMixin has no train_sampling_strategy={args.train_sampling_strategy!r}. "
            "For batches of similar length, pass a ringfeed.DataLoader with max_tokens as train_dataset."
        )
    has_datasets = require("transformers.utils", "hf").is_datasets_available()
    if has_datasets and isinstance(dataset, require("datasets", "hf").Dataset):
        dataset = trainer._remove_unused_columns(dataset, description="Training")
    else:
        collator = trainer._get_collator_with_removed_columns(collator, description="Training")
    return DataLoader(
        dataset,
        trainer._train_batch_size,
        shuffle=args.train_sampling_strategy == "random",
        seed=args.seed if args.data_seed is None else args.data_seed,
        drop_last=args.dataloader_drop_last,
        num_workers=args.dataloader_num_workers,
        collate_fn=collator,
        persistent_workers=args.dataloader_persistent_workers,
    )
