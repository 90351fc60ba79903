import gc
import multiprocessing
import os
import pickle
import random
import signal
from pathlib import Path

import numpy as np
import pytest

from ringfeed_shared.datasets import store
from ringfeed_shared.datasets.arrays import ArrayDataset
from ringfeed_shared.datasets.cache import Cache
from ringfeed_shared.datasets.compose import Mix
from ringfeed_shared.datasets.transform import Map
from ringfeed_shared.errors import DatasetError
from ringfeed_shared.seeding import epoch_key, rng, seeded

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


class Photos:
    """Samples that differ in size."""

    def __init__(self):
        self.calls = []

    def __len__(self):
        return 20

    def __getitem__(self, index):
        self.calls.append(index)
        return {"image": np.full((index + 1, 1000), index, np.uint8), "name": str(index), "label": index}


def is_photo(sample, index):
    np.testing.assert_equal(sample, Photos()[index])
    return True


def exit_status(work):
    """Run `work` in a forked child."""
    if not (pid := os.fork()):
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def test_what_one_process_computed_serves_the_others():
    photos = Photos()
    cache = Cache(photos)
    assert exit_status(lambda: list(cache)) == 0
    assert all(is_photo(cache[index], index) for index in range(20))
    assert photos.calls == []


def test_writing_to_a_sample_leaves_the_cache_alone():
    cache = Cache(Photos())
    for _ in range(2):
        cache[3]["image"][:] = 0
    assert is_photo(cache[3], 3)


def test_a_full_cache_keeps_what_it_has():
    photos = Photos()
    cache = Cache(photos, memory="12KiB")
    assert all(is_photo(cache[index % 20], index % 20) for index in range(40))
    assert photos.calls == [*range(20), *range(4, 20)]
    assert cache.stats()["samples"] == 4 and cache.stats()["bytes"] <= 12 * 1024


def test_a_cache_stops_growing_when_memory_is_short(monkeypatch, caplog):
    monkeypatch.setattr(store, "memory_to_spare", lambda: 0)
    cache = Cache(Photos())
    assert all(is_photo(cache[index], index) for index in range(20))
    assert (cache.stats()["samples"], len(caplog.records)) == (0, 1)


@pytest.mark.parametrize("writes", range(6))
def test_a_writer_killed_halfway_leaves_no_lock_and_no_half_sample(writes):
    cache = Cache(Photos())

    def die_while_writing():
        write, left = os.pwrite, iter(range(writes, -1, -1))
        os.pwrite = lambda *args: write(*args) if next(left) else os.kill(os.getpid(), signal.SIGKILL)
        cache[9]

    assert exit_status(die_while_writing) == -signal.SIGKILL
    assert all(is_photo(cache[index], index) for index in (2, 9, 2, 9))
    assert cache.dataset.calls == [2, 9]


def test_processes_that_race_for_the_same_samples_store_each_once():
    def sample(index):
        return np.full(index % 50, index)

    cache = Cache(Map(range(1500), sample))

    def check():
        assert all(np.array_equal(cache[index], sample(index)) for index in range(len(cache)))

    racers = [multiprocessing.get_context("fork").Process(target=check) for _ in range(3)]
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join()
    assert [racer.exitcode for racer in racers] == [0, 0, 0]
    alone = Cache(cache.dataset)
    assert len(list(alone)) == 1500 and cache.stats() == alone.stats()
    check()


def test_fixed_rows_are_gathered_from_hits_and_misses():
    x, y = np.arange(60.0).reshape(10, 2, 3), np.arange(10, dtype=np.int8)
    cache, expected = Cache(ArrayDataset(x, y)), (x.copy(), y.copy())
    cache.read(np.array([1, 5, 1]))
    x[[1, 5]] = y[[1, 5]] = -1  # A hit does not look at the dataset.
    order = np.array([5, 0, 1, 9, 0])
    np.testing.assert_equal(cache.read(order).batch(), tuple(array[order] for array in expected))
    assert cache.stats()["samples"] == 4


def test_hits_have_the_types_of_misses_and_keep_only_their_row():
    torch = pytest.importorskip("torch")
    table = torch.arange(100_000.0).reshape(1000, 100)
    cache = Cache([(table[3], table[:2, :2].bfloat16(), np.eye(2, 3, dtype=">f4").T, np.int8(1), None)])
    assert repr(cache[0]) == repr(cache[0])
    assert cache.stats()["samples"] == 1 and cache.stats()["bytes"] < 4000


def torch_draw():
    return pytest.importorskip("torch").rand(1)


@pytest.mark.parametrize(
    "draw", [random.random, np.random.rand, torch_draw, lambda: rng().random(), lambda: epoch_key("a")]
)
def test_a_dataset_that_draws_is_refused(draw):
    cache = Cache(Map(range(3), lambda index: draw()))
    with pytest.raises(DatasetError, match="freeze its augmentations"):
        cache[0]
    with seeded(0, 0) as seeder, pytest.raises(DatasetError, match="freeze its augmentations"):
        seeder.start(0)
        rng()
        cache[0]


@pytest.mark.parametrize("kind", [np.random.default_rng, np.random.RandomState, random.Random])
def test_a_generator_kept_by_a_transform_is_noticed(kind):
    class Jitter:
        def __init__(self):
            self.generator = kind(0)

        def __call__(self, index):
            return self.generator.random() if index else 0

    cache = Cache(Map(range(3), Jitter()))
    assert cache[0] == 0
    with pytest.raises(DatasetError, match="a generator of its own"):
        cache[1]


def test_what_cannot_be_cached_is_refused():
    with pytest.raises(DatasetError, match="changes each epoch"):
        Cache(Mix([Photos()], [1]))
    with pytest.raises(ValueError, match="index alone"):
        Cache(range(10**6), memory="1MiB")
    with pytest.raises(DatasetError, match="pickled"):
        Cache([lambda: 0])[0]


def test_a_pickled_cache_starts_empty_and_a_dropped_one_leaves_nothing():
    def held():
        gc.collect()
        return len(os.listdir("/proc/self/fd")), Path("/proc/self/maps").read_text().count("ringfeed-cache")

    before = held()
    cache = Cache(Photos())
    sample = cache[1]
    assert pickle.loads(pickle.dumps(cache)).stats()["samples"] == 0
    del cache
    assert held() == before and is_photo(sample, 1)
