"""The example's dataset, so that it needs no files."""

import numpy as np

import ringfeed


def points(count: int) -> ringfeed.ArrayDataset:
    """Noisy points on the line y = 3x."""
    x, noise = np.random.default_rng(0).standard_normal((2, count), np.float32)
    return ringfeed.ArrayDataset(x=x, y=3 * x + noise / 10)
