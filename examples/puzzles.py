"""Trains a solver on puzzle data in the layout of TinyRecursiveModels and HRM.

    python puzzles.py data/sudoku/train

Without a folder, it makes 4 x 4 Latin squares with a few cells blank.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

import ringfeed


def write_latin_squares(folder, count=4096, side=4):
    """Token 0 is padding, 1 is a blank, and the symbols follow."""
    rng = np.random.default_rng(0)
    rows, columns = rng.permuted(np.tile(np.arange(side), (2, count, 1)), axis=2)
    labels = ((rows[:, :, None] + columns[:, None, :]) % side + 2).reshape(count, -1)
    np.save(folder / "all__inputs.npy", np.where(rng.random(labels.shape) < 0.2, 1, labels))
    np.save(folder / "all__labels.npy", labels)
    (folder / "dataset.json").write_text(json.dumps({"vocab_size": side + 2}))


def train(folder, epochs):
    torch.manual_seed(0)
    dataset = ringfeed.PuzzleDataset(folder, dtype="int64")
    with ringfeed.DataLoader(dataset, 128, shuffle=True, framework="torch") as loader:
        cells, tokens = loader.metadata["seq_len"], loader.metadata["vocab_size"]
        model = nn.Sequential(
            nn.Embedding(tokens, 8),
            nn.Flatten(),
            nn.Linear(8 * cells, 256),
            nn.GELU(),
            nn.Linear(256, tokens * cells),
            nn.Unflatten(1, (tokens, cells)),
        )
        optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
        for epoch in range(epochs):
            total = 0.0
            for batch in loader:
                loss = nn.functional.cross_entropy(model(batch["inputs"]), batch["labels"])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                total += loss.item()
            print(f"epoch {epoch}: loss {total / len(loader):.3f}")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if args.folder is None:
            write_latin_squares(Path(scratch))
        train(args.folder or scratch, args.epochs)


if __name__ == "__main__":
    main()
