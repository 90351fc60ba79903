"""A learning-rate sweep on one daemon. The trainers ask for the same order, so they can share its batches.

    python sweep.py 0.001 0.01 0.1

It starts a daemon of its own. With one already running, `train` is all that a trial needs.
"""

import argparse
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import ringfeed

FEATURES = 32


class Measurements:
    """A linear rule, with fresh noise in each epoch as a stand-in for costly augmentation."""

    def __init__(self):
        self.points = np.random.default_rng(0).normal(size=(4096, FEATURES))

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        point = self.points[index]
        return {"x": point + ringfeed.rng().normal(0, 0.1, FEATURES), "y": point.sum()}


def train(learning_rate, address):
    weights = np.zeros(FEATURES)
    with ringfeed.connect("measurements", 64, shuffle=True, seed=0, address=address) as loader:
        for _ in range(3):
            for batch in loader:
                error = batch["x"] @ weights - batch["y"]
                weights -= learning_rate * error @ batch["x"] / len(error)
    return np.mean(error**2)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("rates", nargs="*", type=float, default=[0.001, 0.01, 0.1])
    rates = parser.parse_args().rates
    with tempfile.TemporaryDirectory() as address:
        ringfeed_command = [sys.executable, "-m", "ringfeed_server"]
        serve = [*ringfeed_command, "serve", "measurements=sweep:Measurements", "--address", address]
        with subprocess.Popen(serve, cwd=Path(__file__).parent) as daemon:
            try:
                with ProcessPoolExecutor(len(rates)) as trials:
                    losses = trials.map(partial(train, address=address), rates)
                    for rate, loss in zip(rates, losses, strict=True):
                        print(f"rate {rate}: loss {loss:.3f}")
            finally:
                daemon.terminate()


if __name__ == "__main__":
    main()
