"""What a loop sees, whether its batches are made in this process, by a private producer or by a daemon."""

import random
from collections import namedtuple
from itertools import islice

import numpy as np
import pytest

import ringfeed
import samples
from ringfeed import DataLoader
from samples import Numbers, ids
from support import assert_same, descendants, run_python, wait_until

Pair = namedtuple("Pair", "left right")
everywhere = pytest.mark.parametrize("workers", [0, 2])


class Listed:
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


@pytest.mark.parametrize("name", ["Noisy", "InBatches", "Collated", "table"])
def test_the_bytes_do_not_depend_on_how_they_are_made(name, serve):
    daemon, options = serve(f"data=samples:{name}"), {"batch_size": 37, "shuffle": True, "seed": 5}

    def two_epochs(loader):
        with loader:
            return [list(loader), list(loader)]

    dataset = getattr(samples, name)()
    expected = two_epochs(DataLoader(dataset, num_workers=0, **options))
    assert sorted(ids(expected[0])) == sorted(ids(expected[1])) == list(range(len(dataset)))
    assert ids(expected[0]) != ids(expected[1])
    for variant in ({"num_workers": 1}, {"num_workers": 3, "persistent_workers": True}, {"num_workers": 0}):
        for prefetch in (None, 0, 5):
            assert_same(two_epochs(DataLoader(dataset, prefetch=prefetch, **variant, **options)), expected)
    for variant in ({}, {"prefetch": 0}, {"prefetch": 70}, {"readonly": True}):
        assert_same(two_epochs(daemon.connect("data", **variant, **options)), expected)


@everywhere
@pytest.mark.parametrize(
    ("length", "drop_last", "sizes"),
    [
        (10, False, [4, 4, 2]),
        (10, True, [4, 4]),
        (8, False, [4, 4]),
        (3, False, [3]),
        (3, True, []),
        (0, False, []),
    ],
)
def test_lengths_are_exact(workers, length, drop_last, sizes):
    loader = DataLoader(Numbers(length), 4, drop_last=drop_last, num_workers=workers)
    iterator = iter(loader)
    assert len(loader) == len(sizes)
    for step, size in enumerate(sizes):
        assert len(iterator) == len(sizes) - step
        assert len(next(iterator)["id"]) == size
    assert (len(iterator), list(iterator), list(iterator), loader.epoch) == (0, [], [], 1)
    if not sizes:
        with pytest.raises(ValueError, match="never yield"):
            loader.forever()


@everywhere
def test_a_batch_has_the_structure_of_a_sample(workers):
    def sample(i):
        nested = {"pair": Pair(np.float16(i), True), 3: [np.zeros((1, 2), ">i2"), b"raw"]}
        return nested, [i, i + 1], "text" if i else None, 0.5, np.array([(i, 1.5)], "i1,f4")

    nested, numbers, text, half, records = next(
        iter(DataLoader(Listed([sample(0), sample(1)]), 2, num_workers=workers))
    )
    pair = Pair(np.array([0, 1], np.float16), np.array([True, True]))
    assert_same(nested, {"pair": pair, 3: [np.zeros((2, 1, 2), np.int16), [b"raw", b"raw"]]})
    assert_same([numbers, text, half], [np.array([[0, 1], [1, 2]]), [None, "text"], np.array([0.5, 0.5])])
    assert_same(records, np.array([[(0, 1.5)], [(1, 1.5)]], "i1,f4"))


@everywhere
@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"v": [1]}, r"'v' has the shape \(1,\).*\(2,\).*sample 1"),
        ({"v": [1.0, 2.0]}, "'v' has the dtype float64.*int64"),
        ({"v": [1, 2], "w": 0}, "keys"),
        ({"w": [1, 2]}, "keys"),
        ({"v": object()}, "collate_fn"),
    ],
)
def test_a_change_of_shape_dtype_or_structure_is_refused(workers, odd, message):
    with pytest.raises(ringfeed.CollationError, match=message):
        list(DataLoader(Listed([{"v": [1, 2]}, odd]), 2, num_workers=workers))


@everywhere
def test_write_sample_fills_a_zeroed_sample(workers):
    class Sparse(Numbers):
        def write_sample(self, index, out):
            out["x"][index % 4] += 1
            out["id"] = index

    loader = DataLoader(Sparse(5000), 50, num_workers=workers, persistent_workers=True)
    for _ in range(3):
        for batch in loader:
            assert (batch["x"] == np.eye(4)[batch["id"] % 4]).all()
            batch["x"][:] = 7


@everywhere
def test_a_dataset_may_reuse_its_buffer(workers):
    class Reusing(Numbers):
        buffer = np.zeros(1)

        def __getitem__(self, index):
            self.buffer[0] = index
            return self.buffer

    assert np.concatenate(list(DataLoader(Reusing(99), 8, num_workers=workers))).ravel().tolist() == list(
        range(99)
    )


def test_batches_of_any_size_come_from_a_collate_fn():
    def collate(items):
        size = 3_000_000 if items[0]["id"] % 70 == 69 else 3
        return Pair(np.full((2, size), items[0]["id"]).T, {"note": "x" * size})

    for number, batch in enumerate(DataLoader(Numbers(300), collate_fn=collate, num_workers=2)):
        assert (batch.left == number).all() and batch.left.flags.writeable
        assert len(batch.left) == len(batch.right["note"]) == (3_000_000 if number % 70 == 69 else 3)
    assert number == 299


@everywhere
def test_a_pass_binds_its_epoch_at_its_first_batch(workers):
    def epoch(number):
        fresh = DataLoader(Numbers(20), 5, shuffle=True, seed=1, num_workers=0)
        fresh.set_epoch(number)
        return ids(fresh)

    loader = DataLoader(Numbers(20), 5, shuffle=True, seed=1, num_workers=workers, persistent_workers=True)
    iter(loader)
    iterator = iter(loader)
    loader.sampler.set_epoch(7)
    assert ids(iterator) == epoch(7)
    assert ids(islice(loader, 1)) == epoch(8)[:5]
    one, other = iter(loader), iter(loader)
    together = [(next(one), next(other)) for _ in range(4)]
    assert [ids(batches) for batches in zip(*together, strict=True)] == [epoch(9), epoch(10)]
    assert ids(islice(loader.forever(), 10)) == (epoch(11) + epoch(12) + epoch(13))[:50]


@everywhere
def test_peek_moves_nothing(workers):
    loader = DataLoader(samples.Noisy(10), 4, shuffle=True, seed=0, num_workers=workers)
    for _ in range(2):
        iterator = iter(loader)
        for _ in range(3):
            state, peeked = loader.state_dict(), loader.peek()
            assert loader.state_dict() == state
            assert_same(next(iterator), peeked)
    assert loader.stats()["batches"] == 6


@pytest.mark.parametrize("prefetch", [0, 1, 6])
def test_prefetch_bounds_what_is_made_ahead(prefetch, tmp_path):
    dataset = samples.Recorded(path=tmp_path / "reads")
    loader = DataLoader(dataset, 10, prefetch=prefetch, num_workers=2)
    for taken, _ in enumerate(islice(loader, 20), 1):
        wait_until(lambda: loader.stats()["queue_depth"] == prefetch)
        assert dataset.reads() - 1 == 10 * (taken + prefetch)  # Sample 0 is read once more, for its schema.


@everywhere
def test_the_next_pass_sees_changes_to_the_dataset(workers):
    dataset, array = Numbers(8), np.zeros(4)
    loader, arrays = DataLoader(dataset, 4, num_workers=workers), DataLoader(ringfeed.ArrayDataset(array), 4)
    assert next(iter(loader))["x"].shape == (4, 4) and not next(iter(arrays))[0].any()
    dataset.length, dataset.width, array[:] = 12, 2, 1
    assert [batch["x"].shape for batch in loader] == [(4, 2)] * 3 and next(iter(arrays))[0].all()


def test_a_file_dataset_keeps_its_workers_and_prefetches_the_next_epoch(tmp_path):
    np.save(tmp_path / "id.npy", np.arange(100))
    loader = DataLoader(ringfeed.NpyDataset(tmp_path), 10, num_workers=2)
    assert ids(loader) == list(range(100))
    workers = wait_until(lambda: len(found := descendants("ringfeed-worker")) == 2 and found)
    assert ids(loader) == list(range(100))
    assert descendants("ringfeed-worker") == workers


def test_every_sample_draws_its_own_numbers_in_every_epoch():
    loader = DataLoader(samples.Noisy(500), 16, seed=0, num_workers=4)
    draws = np.concatenate([batch["draws"] for _ in range(2) for batch in loader])
    assert len(np.unique(draws)) == draws.size


@everywhere
def test_a_rare_draw_is_seeded_too(workers):
    class Rare(Numbers):
        def __getitem__(self, index):
            return np.random.random() + random.random() if index % 97 == 96 else 0.0

    def epoch(batch_size, workers):
        return np.concatenate(list(DataLoader(Rare(), batch_size, seed=3, num_workers=workers)))

    assert_same(epoch(10, workers), epoch(33, 1))
    assert len(set(epoch(10, workers))) == 11


@everywhere
def test_the_trainers_generators_are_left_alone(workers):
    def draws(between):
        random.seed(1), np.random.seed(1), np.random.standard_normal()
        between()
        return random.random(), np.random.standard_normal(), np.random.random()

    assert draws(lambda: list(DataLoader(samples.Noisy(50), 8, seed=0, num_workers=workers))) == draws(tuple)


def test_the_users_own_seeding_governs_the_default_seed():
    script = """
        import sys, numpy, ringfeed
        assert not {"torch", "jax", "PIL", "pyarrow"} & set(sys.modules)
        for seed in (1, 1, 2):
            numpy.random.seed(seed)
            print(ringfeed.DataLoader([0], shuffle=True).seed)
    """
    first, again, other = run_python(script).split()
    assert first == again != other


def test_torch_tensors_in_and_out():
    torch = pytest.importorskip("torch")

    class Tensors(Numbers):
        def __getitem__(self, index):
            return torch.full((2,), index, dtype=torch.bfloat16), torch.rand(()), torch.initial_seed() % 2**31

    def epoch(workers):
        torch.manual_seed(0)
        batches = list(DataLoader(Tensors(40), 8, shuffle=True, framework="torch", num_workers=workers))
        return [torch.cat(field) for field in zip(*batches, strict=True)], torch.rand(())

    (halves, draws, seeds), after = epoch(2)
    assert halves.dtype == torch.bfloat16 and sorted(halves[:, 0].tolist()) == list(range(40))
    assert len(set(draws.tolist())) == len(set(seeds.tolist())) == 40
    fields, after_in_process = epoch(0)
    assert all(map(torch.equal, fields, (halves, draws, seeds))) and after == after_in_process


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"batch_size": 2.0}, "batch_size must be an integer"),
        ({"num_workers": -1}, "num_workers"),
        ({"prefetch": -1}, "prefetch"),
        ({"timeout": 0}, "timeout"),
        ({"seed": -1}, "seed"),
        ({"shuffle": "False"}, "shuffle"),
        ({"shard": (2, 2)}, "rank"),
        ({"shard": (0, 2), "shuffle": True}, "needs a seed"),
        ({"framework": "tf"}, "framework"),
        ({"device": "cuda"}, "device"),
        ({"sampler": None}, "ringfeed.torch.DataLoader"),
        ({"weights": [1, 2]}, "one number for each of 1,000"),
        ({"weights": np.full(1000, np.nan)}, "finite"),
        ({"max_tokens": 10, "batch_size": 2}, "max_tokens"),
        ({"on_error": "ignore"}, "on_error"),
    ],
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        DataLoader(Numbers(), **options)
