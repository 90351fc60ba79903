"""Checks of `framework="jax"`, on one process with four CPU devices or on several with two each."""

import json
import os
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import ringfeed

RANK, WORLD = int(os.environ.pop("RANK", 0)), int(os.environ.pop("WORLD_SIZE", 1))


def loader(values, batch_size, **options):
    return ringfeed.DataLoader(
        ringfeed.ArrayDataset(x=values), batch_size, framework="jax", num_workers=1, **options
    )


def over_all_devices(*axes):
    return NamedSharding(Mesh(np.array(jax.devices()), "data"), PartitionSpec(*axes))


def kept_batches_stay_valid():
    rows = np.arange(2**22, dtype=np.float32).reshape(512, -1)
    kept = [batch["x"] for batch in loader(rows, 4, prefetch=2)]
    assert all(isinstance(batch, jax.Array) for batch in kept)
    assert np.array_equal(np.concatenate(kept), rows)


def wide_integers_are_never_cut():
    assert loader(np.array([-(2**31), 5]), 2).peek()["x"].tolist() == [-(2**31), 5]
    for values in (np.array([1, 2**31]), np.array([1, 2**32], np.uint64)):
        for options in ({}, {"collate_fn": lambda samples: [np.array([s["x"] for s in samples])]}):
            with pytest.raises(OverflowError, match="jax_enable_x64"):
                loader(values, 2, **options).peek()
    with jax.enable_x64():
        assert loader(np.array([2**40]), 1).peek()["x"].tolist() == [2**40]


def bfloat16_arrives():
    batch = loader(np.array([1.5, 3], jax.numpy.bfloat16), 2).peek()["x"]
    assert (batch.dtype, batch.tolist()) == (jax.numpy.bfloat16, [1.5, 3])


def device_and_sharding():
    assert loader(np.arange(4), 2, device=jax.devices()[3]).peek()["x"].devices() == {jax.devices()[3]}
    full, short = (batch["x"] for batch in loader(np.arange(11), 8, device=over_all_devices("data")))
    assert [shard.data.tolist() for shard in full.addressable_shards] == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert (short.tolist(), short.is_fully_replicated, len(short.devices())) == ([8, 9, 10], True, 4)
    with pytest.raises(ValueError, match="partitioned 4 times"):
        loader(np.arange(11), 6, device=over_all_devices("data")).peek()


def one_array_over_processes():
    options = {"shard": "auto", "drop_last": True}
    batches = [batch["x"] for batch in loader(np.arange(17), 4, device=over_all_devices("data"), **options)]
    assert [batch.shape for batch in batches] == [(8,), (8,)]
    mine = [i for batch in batches for shard in batch.addressable_shards for i in shard.data.tolist()]
    assert mine == list(range(RANK, 16, 2))
    with pytest.raises(ValueError, match="shape"):
        loader(np.arange(17), 4, device=over_all_devices(), **options).peek()


def processes_must_shard_evenly():
    with pytest.raises(ringfeed.ShardingError, match="2 ranks"):
        loader(np.arange(17), 4).peek()
    with pytest.raises(ringfeed.ShardingError, match="drop_last"):
        loader(np.arange(17), 4, shard="auto", device=over_all_devices("data")).peek()


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4 // WORLD)
    checks = [kept_batches_stay_valid, wide_integers_are_never_cut, bfloat16_arrives, device_and_sharding]
    if WORLD > 1:
        address = f"127.0.0.1:{os.environ['MASTER_PORT']}"
        jax.config.update("jax_cpu_collectives_implementation", None)
        jax.distributed.initialize(
            address, WORLD, RANK, coordinator_bind_address=address, cluster_detection_method="deactivate"
        )
        checks = [one_array_over_processes, processes_must_shard_evenly]
    for check in checks:
        check()
    Path(f"report{RANK}.json").write_text(json.dumps(len(checks)))
