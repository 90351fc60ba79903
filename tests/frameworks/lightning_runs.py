"""Fits under Lightning, resumes from every kind of checkpoint, and reports what each rank was given."""

import json
import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import ringfeed
import ringfeed.torch

LENGTH, BATCH = 23, 3


class Samples:
    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        return index, torch.rand(2)


class Model(lightning.LightningModule):
    def __init__(self, run, loader):
        super().__init__()
        self.save_hyperparameters()  # Which copies the loader, and pickles it into each checkpoint.
        self.layer = torch.nn.Linear(2, 1)
        self.seen = {"train": [], "validation": []}

    def training_step(self, batch):
        self.seen["train"].append([self.current_epoch, batch[0].tolist(), batch[1].tolist()])
        return self.layer(batch[1]).square().mean()

    def validation_step(self, batch):
        if not self.trainer.sanity_checking and self.current_epoch == 2:
            self.seen["validation"] += batch[0].tolist()

    def on_fit_end(self):
        path = Path(f"report{self.global_rank}.json")
        report = json.loads(path.read_text()) if path.exists() else {}
        report[self.hparams.run] = {**self.seen, "weights": self.layer.weight.tolist()}
        path.write_text(json.dumps(report))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(run, strategy, checkpoint=None, callbacks=(), drop_in=False):
    lightning.seed_everything(0)
    if drop_in:
        train, validation = (
            ringfeed.torch.DataLoader(Samples(), BATCH, s, num_workers=1) for s in (True, False)
        )
    else:
        options = {"shard": "auto", "framework": "torch", "num_workers": 1}
        train = ringfeed.DataLoader(Samples(), BATCH, shuffle=True, seed=5, **options)
        validation = ringfeed.DataLoader(Samples(), BATCH, **options)
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy=strategy,
        devices=1 if strategy == "auto" else 2,
        max_epochs=3,
        callbacks=list(callbacks),
        enable_checkpointing=bool(callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
        logger=False,
    )
    trainer.fit(Model(run, train), train, validation, ckpt_path=checkpoint, weights_only=False)


def main(strategy):
    by_step = ModelCheckpoint("saved", "{step}", save_top_k=-1, every_n_train_steps=1)
    by_epoch = ModelCheckpoint("saved", "{epoch}", save_top_k=-1, save_on_train_epoch_end=True)
    fit("whole", strategy, callbacks=[by_step, by_epoch])
    if strategy != "ddp_spawn":
        steps = 8 if strategy == "auto" else 4
        fit("mid-epoch", strategy, f"saved/step={steps + 2}.ckpt")
        fit("last batch", strategy, f"saved/step={2 * steps}.ckpt")
        fit("epoch's end", strategy, "saved/epoch=1.ckpt")
        fit("drop-in", strategy, drop_in=True)


if __name__ == "__main__":
    main(sys.argv[1])
