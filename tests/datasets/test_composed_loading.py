"""Composed datasets through real loaders and their workers."""

import os
import random
import time

import numpy as np
import pytest

import ringfeed
from ringfeed import ArrayDataset, Cache, Concat, DataLoader, Map, Mix, Pad, Subset


def epochs(dataset, count=2, **options):
    with DataLoader(dataset, **{"batch_size": 8, "shuffle": True, "seed": 1, **options}) as loader:
        return [list(loader) for _ in range(count)]


def joined(batches, field):
    return np.concatenate([batch[field] for batch in batches]).tolist()


def jitter(sample):
    return {**sample, "noise": random.random() + np.random.rand() + ringfeed.rng().random()}


def numbers(start, stop):
    return ArrayDataset(x=np.arange(start, stop))


def test_augmentations_depend_on_neither_workers_nor_batch_size_nor_a_cache():
    plain = Subset(Concat([numbers(0, 20), numbers(20, 40)]), range(5, 35))
    expected = [joined(epoch, "noise") for epoch in epochs(Map(plain, jitter), num_workers=0)]
    assert len({*expected[0], *expected[1]}) == 60
    for dataset in (plain, Cache(plain), Cache(Map(plain, dict))):
        found = epochs(Map(dataset, jitter), batch_size=7, num_workers=2)
        assert [joined(epoch, "noise") for epoch in found] == expected


def test_a_cache_serves_later_epochs_and_other_seeds(tmp_path):
    log = os.open(tmp_path / "log", os.O_CREAT | os.O_WRONLY | os.O_APPEND)

    def decode(index):
        os.write(log, b".")
        return {"x": np.full(index + 1, index)}

    cache = Cache(Map(range(30), decode))
    for seed in (1, 2):
        for epoch in epochs(cache, seed=seed, num_workers=2, collate_fn=Pad(lengths=True)):
            assert sorted(joined(epoch, "x_lengths")) == list(range(1, 31))
    os.close(log)
    assert len((tmp_path / "log").read_bytes()) == 30


def stamped():
    """A cache whose samples would differ if they were computed again."""
    return Map(
        Cache(Map(range(30), lambda index: {"x": [index] * (index + 1), "at": time.time_ns()})), jitter
    )


def test_trainers_with_different_seeds_share_a_cache_on_a_daemon(serve):
    daemon = serve("data=test_composed_loading:stamped", "--workers", 2, cwd=os.path.dirname(__file__))
    found = []
    for seed in (1, 2):
        options = {"address": daemon.address, "shuffle": True, "seed": seed, "collate_fn": Pad(lengths=True)}
        # Workers that ran ahead into the next epoch could both miss the same sample.
        with ringfeed.connect("data", 8, prefetch=0, **options) as loader:
            batches = list(loader)
        found.append(list(zip(joined(batches, "x_lengths"), joined(batches, "at"), strict=True)))
    assert len(found[0]) == 30 and found[0] != found[1] and sorted(found[0]) == sorted(found[1])


def test_the_trainer_learns_that_a_cache_refuses_augmentations():
    with pytest.raises(ringfeed.DatasetError, match="freeze its augmentations"):
        epochs(Cache(Map(numbers(0, 9), jitter)), num_workers=1)


def test_a_batched_map_sees_the_trainers_batches():
    def count(batch):
        return {"rows": np.full(len(batch["x"]), len(batch["x"]))}

    (epoch,) = epochs(Map(numbers(0, 20), count, batched=True), 1, num_workers=2)
    assert joined(epoch, "rows") == [8] * 16 + [4] * 4


def test_a_mix_is_exact_under_sharding_and_resume():
    mix = Mix([numbers(0, 100), numbers(100, 110)], [3, 1], length=40)
    whole = [joined(epoch, "x") for epoch in epochs(mix, num_workers=0)]
    assert set(whole[0]) != set(whole[1]) and sum(x >= 100 for x in whole[1]) == 10
    ranks = [joined(epochs(Map(mix, dict), shard=(rank, 2), num_workers=1)[1], "x") for rank in (0, 1)]
    assert ranks == [whole[1][0::2], whole[1][1::2]]
    with (
        DataLoader(mix, 8, shuffle=True, seed=1) as first,
        DataLoader(mix, 8, shuffle=True, seed=1) as second,
    ):
        first.set_epoch(1)
        next(iter(first))
        second.load_state_dict(first.state_dict())
        assert joined(second, "x") == whole[1][8:]


def test_parquet_lists_are_batched_under_a_token_budget(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows = {"ids": [[n] * (1 + n % 9) for n in range(100)], "name": [str(n) for n in range(100)]}
    parquet.write_table(arrow.table(rows), tmp_path / "a.parquet", row_group_size=10)
    table = ringfeed.ParquetDataset(tmp_path)
    with DataLoader(table, max_tokens=32, shuffle=True, collate_fn=Pad(-1), num_workers=2) as loader:
        batches = list(loader)
    assert max(batch["ids"].size for batch in batches) <= 32
    found = {
        name: ids[ids >= 0].tolist() for b in batches for name, ids in zip(b["name"], b["ids"], strict=True)
    }
    assert found == dict(zip(rows["name"], rows["ids"], strict=True))


def test_a_damaged_image_is_named_or_skipped(tmp_path):
    pytest.importorskip("PIL")
    for shade in range(9):
        (tmp_path / f"{shade}.ppm").write_bytes(b"P6 1 1 255 " + bytes([shade] * 3))
    (tmp_path / "4.ppm").write_bytes(b"")
    images = Cache(ringfeed.ImageFolder(tmp_path, 2))
    with pytest.raises(ringfeed.DatasetError, match=r"4\.ppm"):
        epochs(images, num_workers=1)
    for epoch in epochs(images, num_workers=1, on_error="skip"):
        assert np.unique(joined(epoch, "image")).tolist() == [0, 1, 2, 3, 5, 6, 7, 8]
