"""Seconds from loading a state at 90% of a shuffled epoch to the next batch: `resume.py CONTENDER LENGTH`."""

import os
import sys
from time import perf_counter

import numpy as np

import ringfeed

BATCH_SIZE = 1000


class Counting:
    def __init__(self, length=None):
        self._length = length or int(os.environ["LENGTH"])

    def __len__(self):
        return self._length

    def __getitem__(self, index):
        return np.int64(index)


def ours(loader, position):
    return loader, loader.load_state_dict, {**loader.state_dict(), "position": position}


def connect(dataset, position):
    return ours(ringfeed.connect("bench", BATCH_SIZE, shuffle=True, seed=0), position)


def embedded(dataset, position):
    return ours(ringfeed.DataLoader(dataset, BATCH_SIZE, shuffle=True, seed=0), position)


def stateful(dataset, position):
    from torchdata.stateful_dataloader import StatefulDataLoader

    class Skimming(Counting):
        def __getitems__(self, indices):
            return None

    first = StatefulDataLoader(Skimming(len(dataset)), BATCH_SIZE, shuffle=True, collate_fn=bool)
    iterator = iter(first)
    for _ in range(position // BATCH_SIZE):
        next(iterator)
    loader = StatefulDataLoader(dataset, BATCH_SIZE, shuffle=True)
    return loader, loader.load_state_dict, first.state_dict()


def grain(dataset, position):
    import grain

    batches = grain.MapDataset.source(dataset).shuffle(0).batch(BATCH_SIZE)
    iterator = iter(batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)))
    return iterator, iterator.set_state, {**iterator.get_state(), "next_index": position // BATCH_SIZE}


if __name__ == "__main__":
    length = int(sys.argv[2])
    loader, load, state = globals()[sys.argv[1]](Counting(length), length * 9 // 10)
    started = perf_counter()
    load(state)
    iterator = iter(loader)
    next(iterator)
    print(perf_counter() - started, flush=True)
