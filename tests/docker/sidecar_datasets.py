"""What the sidecars serve."""

import numpy as np

import ringfeed


class Frames:
    """128 of these make a batch of 19.3 MB."""

    def __len__(self):
        return 128 * 40

    def __getitem__(self, index):
        return np.full((224, 224, 3), index % 251, np.uint8), index


def numbers():
    return ringfeed.ArrayDataset(np.arange(1000))
