import os

import numpy as np

import ringfeed
from ringfeed_shared.datasets import paging


def test_a_file_that_may_not_fit_in_memory_gives_the_same_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(paging, "_ALWAYS_FITS", 0)
    monkeypatch.setattr(paging, "memory_limit", lambda: 2**20)
    rows = np.arange(2**20).reshape(-1, 64)
    with open(tmp_path / "x.npy", "wb") as file:
        np.save(file, rows)
        os.fsync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    loader = ringfeed.DataLoader(ringfeed.NpyDataset(tmp_path), 500, shuffle=True, num_workers=1)
    found = np.concatenate([batch["x"] for batch in loader])
    assert np.array_equal(found[found[:, 0].argsort()], rows)
