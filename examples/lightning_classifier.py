"""A Lightning classifier with validation, on one process or several.

python lightning_classifier.py --devices 2
"""

import argparse

import lightning
import torch
from torch import nn
from torch.utils.data import TensorDataset

import ringfeed

FEATURES, CLASSES = 16, 4


def blobs(count, seed):
    """Noisy points around one axis for each class."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(CLASSES, (count,), generator=generator)
    noise = torch.randn(count, FEATURES, generator=generator)
    return TensorDataset(4 * torch.eye(FEATURES)[labels] + noise, labels)


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(FEATURES, 32), nn.ReLU(), nn.Linear(32, CLASSES))

    def training_step(self, batch):
        points, labels = batch
        return nn.functional.cross_entropy(self.layers(points), labels)

    def validation_step(self, batch):
        points, labels = batch
        self.log("accuracy", (self.layers(points).argmax(1) == labels).float().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-2)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()

    lightning.seed_everything(0)
    # Lightning shards only torch's loaders, so these shard themselves.
    options = {"batch_size": 64, "shard": "auto", "framework": "torch"}
    train = ringfeed.DataLoader(blobs(2000, seed=0), shuffle=True, seed=0, **options)
    validation = ringfeed.DataLoader(blobs(500, seed=1), **options)
    trainer = lightning.Trainer(
        max_epochs=args.epochs, devices=args.devices, logger=False, enable_checkpointing=False
    )
    trainer.fit(Classifier(), train, validation)
    trainer.print(f"accuracy {trainer.callback_metrics['accuracy']:.3f}")


if __name__ == "__main__":
    main()
