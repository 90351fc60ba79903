"""Helpers for the tests of the file datasets."""

import numpy as np
import pytest

from ringfeed import DatasetError


def everything(dataset):
    return dataset.read(np.arange(len(dataset))).batch()


def one_epoch(loader):
    """The dict batches of one pass, joined."""
    batches = list(loader)
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def assert_refused(opening, *parts):
    """`opening()` fails with one line that holds all of `parts`."""
    with pytest.raises(DatasetError) as caught:
        opening()
    message = str(caught.value)
    assert "\n" not in message
    assert all(str(part) in message for part in parts), message


def save_puzzles(folder, name="all", **fields):
    folder.mkdir(exist_ok=True)
    for field, values in fields.items():
        np.save(folder / f"{name}__{field}.npy", values)
    return folder


def cut_short(path, by=2):
    path.write_bytes(path.read_bytes()[:-by])
