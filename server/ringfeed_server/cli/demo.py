"""`ringfeed demo`: two models learn to read noisy digits from one daemon."""

import sys
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from ringfeed_server.cli.rehearsal import temporary_daemon, trainer
from ringfeed_server.config.defaults import fitted_memory
from ringfeed_server.settings import Settings
from ringfeed_server.terminal import ERASE_LINE, bar, format_rate
from ringfeed_shared.datasets.npy import NpyDataset
from ringfeed_shared.source import DatasetSource

_SIZES = {"train": 60_000, "test": 5_000}
_EPOCHS = 5
_BATCH_SIZES = {"linear": 256, "mlp": 128}  # By model.
_SIDE = 10
_NOISE = 30  # Grey levels, against ink of 100.
_FONT = """
###  #  ### ### # # ### ### ### ### ###
# # ##    #   # # # #   #     # # # # #
# #  #  ### ### ### ### ###   # ### ###
# #  #  #     #   #   # # #   # # #   #
### ### ### ###   # ### ###   # ### ###
"""


def run(_: Namespace) -> None:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="ringfeed-")))
        sources = {name: _digits(folder / name, count) for name, count in _SIZES.items()}
        address = stack.enter_context(temporary_daemon(sources, Settings(2, fitted_memory(None))))
        print(
            f"A daemon serves {_SIZES['train']:,} noisy digits from shared memory to two trainer processes.\n"
        )
        trainers = [
            stack.enter_context(trainer("_demo", address, model, batch_size, _EPOCHS))
            for model, batch_size in _BATCH_SIZES.items()
        ]
        for records in zip(*trainers, strict=True):
            _show(records)
    print("\nIn every epoch, each trainer got every sample exactly once.")
    print("Next: `ringfeed inspect PATH` and `ringfeed serve NAME=PATH` on your own data.")


def _digits(folder: Path, count: int) -> DatasetSource:
    """Digits at random places in a noisy square, saved as a folder of .npy files."""
    rng = np.random.default_rng(count)
    ink = np.array([[mark == "#" for mark in row] for row in _FONT.strip("\n").splitlines()])
    glyphs = np.stack([ink[:, 4 * digit : 4 * digit + 3] for digit in range(10)]).repeat(2, axis=2)
    labels = rng.integers(10, size=count)
    images = rng.normal(80, _NOISE, (count, _SIDE, _SIDE))
    top, left = rng.integers(1, 4, (2, count, 1, 1))
    rows, columns = np.indices(glyphs.shape[1:])
    images[np.arange(count)[:, None, None], top + rows, left + columns] += 100 * glyphs[labels]
    folder.mkdir()
    np.save(folder / "image", images.clip(0, 255).astype(np.uint8))
    np.save(folder / "label", labels)
    np.save(folder / "id", np.arange(count))
    return DatasetSource(NpyDataset(folder))


def _show(records: tuple[dict[str, Any], ...]) -> None:
    """The records are for the same point of an epoch. Only those of its end stay on the screen."""
    erase = ERASE_LINE * sys.stdout.isatty()
    for model, record in zip(_BATCH_SIZES, records, strict=True):
        if "accuracy" in record:
            print(
                f"{erase}epoch {record['epoch']}  {model:6}  loss {record['loss']:.3f}  "
                f"test accuracy {record['accuracy']:6.1%}  {format_rate(record['samples_per_second']):>6} samples/s  "
                f"waited {record['wait_share']:.0%}"
            )
        elif erase:
            print(f"{erase}epoch {record['epoch']}  {bar(record['done'], 1)}", end="", flush=True)
