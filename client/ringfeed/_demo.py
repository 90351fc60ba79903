"""A trainer of `ringfeed demo`. Its arguments are the model, the batch size and the number of epochs."""

import json
import sys
from itertools import pairwise
from typing import Any

import numpy as np

import ringfeed
from ringfeed_shared.tensors import Array

_HIDDEN_LAYERS = {"linear": (), "mlp": (64,)}
_CLASSES = 10
_LEARNING_RATE = 0.1
_REPORTS_PER_EPOCH = 12


class Network:
    """Dense layers with ReLU between them, trained by SGD on the cross-entropy."""

    def __init__(self, widths: tuple[int, ...]) -> None:
        rng = np.random.default_rng(0)
        self._layers = [
            (rng.standard_normal((ins, outs), np.float32) / ins**0.5, np.zeros(outs, np.float32))
            for ins, outs in pairwise(widths)
        ]

    def _activations(self, images: Array) -> list[Array]:
        """The input of each layer, and then the logits."""
        values = [(images.reshape(len(images), -1).astype(np.float32) - 100) / 64]
        for weights, bias in self._layers[:-1]:
            values.append(np.maximum(values[-1] @ weights + bias, 0))
        weights, bias = self._layers[-1]
        return [*values, values[-1] @ weights + bias]

    def predict(self, images: Array) -> Any:
        return self._activations(images)[-1].argmax(1)

    def learn(self, images: Array, labels: Array) -> float:
        """Take one step, and return the loss before it."""
        *inputs, logits = self._activations(images)
        chances = np.exp(logits - logits.max(1, keepdims=True))
        chances /= chances.sum(1, keepdims=True)
        loss = -np.log(chances[np.arange(len(labels)), labels]).mean()
        gradient = (chances - np.eye(_CLASSES, dtype=np.float32)[labels]) / len(labels)
        for (weights, bias), below in zip(self._layers[::-1], inputs[::-1], strict=True):
            passed_down = gradient @ weights.T * (below > 0)
            weights -= _LEARNING_RATE * below.T @ gradient
            bias -= _LEARNING_RATE * gradient.sum(0)
            gradient = passed_down
        return float(loss)


def train(model: str, batch_size: int, epochs: int) -> None:
    with (
        ringfeed.connect("train", batch_size, shuffle=True, seed=0, shard=False) as loader,
        ringfeed.connect("test", 1000, shard=False) as held_out,
    ):
        network = Network((loader.peek()["image"][0].size, *_HIDDEN_LAYERS[model], _CLASSES))
        reports = {len(loader) * n // _REPORTS_PER_EPOCH for n in range(_REPORTS_PER_EPOCH)}
        for epoch in range(epochs):
            losses, seen = [], []
            for step, batch in enumerate(loader):
                losses.append(network.learn(batch["image"], batch["label"]))
                seen += batch["id"].tolist()
                if step in reports:
                    _report(epoch=epoch, done=step / len(loader))
            if sorted(seen) != list(range(loader.state_dict()["length"])):
                sys.exit(f"Epoch {epoch} did not hold every sample once.")
            right = np.concatenate([network.predict(batch["image"]) == batch["label"] for batch in held_out])
            _report(epoch=epoch, loss=np.mean(losses), accuracy=right.mean(), **loader.stats())


def _report(**facts: Any) -> None:
    print(json.dumps(facts), flush=True)


if __name__ == "__main__":
    train(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
