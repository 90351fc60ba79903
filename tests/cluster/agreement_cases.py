"""Run by each of two ranks: `agreement_cases.py RANK RESULT`. It notes the error, if any, of every case."""

import json
import sys
from pathlib import Path

import numpy as np
import torch.distributed as dist

import ringfeed

rank = int(sys.argv[1])


def loader(first=0, length=40, batch_size=4, **options):
    options = {"shuffle": True, "seed": 0, "shard": "auto", "num_workers": 0, **options}
    return ringfeed.DataLoader(ringfeed.ArrayDataset(first + np.arange(length)), batch_size, **options)


def only_rank_0_iterates():
    made = loader()
    return list(made) if rank == 0 else None


def only_rank_1_peeks():
    made = loader()
    if rank == 1:
        made.peek()
    list(made)


def train_and_validation_start_in_another_order():
    both = [loader(length=length) for length in (40, 24)]
    for made in both[::-1] if rank else both:
        list(made)


def rank_0_makes_a_loader_of_its_own_first():
    if rank == 0:
        list(loader(length=16))
    list(loader())


def a_loaded_state_brings_the_same_seed():
    made = loader(seed=rank)
    made.load_state_dict(loader(seed=7).state_dict())
    list(made)


def the_data_grows_on_every_rank():
    data = list(range(8))
    made = ringfeed.DataLoader(data, 2, shard="auto", num_workers=0)
    list(made)
    data += range(8)
    list(made)


def unsharded_loaders_hold_other_data():
    list(loader(first=rank, shard=False))


CASES = {
    **{
        case.__name__: case
        for case in (
            only_rank_0_iterates,
            only_rank_1_peeks,
            train_and_validation_start_in_another_order,
            rank_0_makes_a_loader_of_its_own_first,
            a_loaded_state_brings_the_same_seed,
            the_data_grows_on_every_rank,
            unsharded_loaders_hold_other_data,
        )
    },
    "data": lambda: list(loader(first=rank)),
    "seed": lambda: list(loader(seed=rank)),
    "order": lambda: list(loader(shuffle=bool(rank))),
    "batches": lambda: list(loader(batch_size=4 + rank)),
}

dist.init_process_group("gloo", init_method="tcp://north:29500", rank=rank, world_size=2)
errors = dict.fromkeys(CASES)
for name, case in CASES.items():
    for turn in (
        0,
        1,
    ):  # Rank 0 is through with a case before rank 1 starts it, so any wait would be for good.
        try:
            if turn == rank:
                case()
        except ringfeed.ShardingError as error:
            errors[name] = str(error)
        dist.barrier()
Path(sys.argv[2]).write_text(json.dumps(errors))
dist.destroy_process_group()
