"""Data-parallel training on several nodes, which resumes exactly at any world size.

On every node, from this folder:

    ringfeed serve points=ddp:points &
    torchrun --nnodes 2 --nproc-per-node 2 --node-rank N --master-addr HOST ddp.py /shared/checkpoint.pt

Kill it at any time, and start it again on any number of ranks. Every node must see the checkpoint.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import ringfeed

FEATURES = 8


def points(seed=0):
    """A linear rule to learn. 2,003 samples divide evenly among no number of ranks."""
    x = np.random.default_rng(seed).normal(size=(2003, FEATURES)).astype(np.float32)
    return ringfeed.ArrayDataset(id=np.arange(len(x)), x=x, y=x @ np.arange(FEATURES, dtype=np.float32))


def save(path, **state):
    partial = path.with_suffix(".partial")
    torch.save(state, partial)
    partial.replace(path)


def main(on_step=lambda epoch, step, batch: None):
    parser = argparse.ArgumentParser()
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--save-every", type=int, default=10, help="steps")
    options = parser.parse_args()

    dist.init_process_group("gloo")
    # Each rank reads from its own node's daemon. The daemons never talk to each other.
    loader = ringfeed.connect(
        "points", options.batch_size, shuffle=True, seed=0, shard="auto", framework="torch"
    )
    model = DistributedDataParallel(torch.nn.Linear(FEATURES, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
    step = 0
    if options.checkpoint.exists():
        saved = torch.load(options.checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        loader.load_state_dict(saved["loader"])  # Rank 0's state restores every rank.
        step = saved["step"]

    for epoch in range(loader.epoch, options.epochs):
        loader.set_epoch(epoch)
        for batch in loader:
            loss = torch.nn.functional.mse_loss(model(batch["x"]).squeeze(1), batch["y"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if step % options.save_every == 0 and dist.get_rank() == 0:
                states = {"model": model, "optimizer": optimizer, "loader": loader}
                save(options.checkpoint, step=step, **{k: each.state_dict() for k, each in states.items()})
                print(f"epoch {epoch}, step {step}: loss {loss.item():.4f}", flush=True)
            on_step(epoch, step, batch)
    loader.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
