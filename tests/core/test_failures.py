"""A sample that raises, crashes its worker or never returns."""

import os
import signal
import traceback

import numpy as np
import pytest

import ringfeed
import samples
from ringfeed import DataLoader
from samples import Broken, Numbers, ids
from support import assert_same, descendants, is_running, wait_until


class Picky(Exception):
    """Cannot be unpickled, like many exceptions with their own constructor."""

    def __init__(self, code, reason):
        super().__init__(f"{code}: {reason}")


class BrokenInBatches(Broken):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


def outcomes(loader):
    """Each step's ids, or its error."""
    found, iterator = [], iter(loader)
    while len(iterator):
        try:
            found.append(ids([next(iterator)]))
        except Exception as error:
            found.append(error.with_traceback(None))
    return found


def tens(*but):
    return [list(range(step * 10, step * 10 + 10)) for step in range(10) if step not in but]


def collate(items):
    return {"id": np.array([item["id"] for item in items])}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("collate_fn", [None, collate])
@pytest.mark.parametrize("kind", [Broken, BrokenInBatches])
def test_an_error_surfaces_at_its_own_batch_and_the_loop_can_go_on(workers, collate_fn, kind):
    dataset = kind(samples.fail, {0, 37, 38, 99})
    loader = DataLoader(dataset, 10, num_workers=workers, collate_fn=collate_fn, persistent_workers=True)
    for _ in range(2):
        found = outcomes(loader)
        assert [each for each in found if isinstance(each, list)] == tens(0, 3, 9)
        for step, index in ((0, 0), (3, 37), (9, 99)):
            assert type(found[step]) is ZeroDivisionError and str(found[step]) == f"no luck [sample {index}]"
    assert not workers or "in fail" in "".join(traceback.format_exception(found[3]))


@pytest.mark.parametrize(
    ("error", "arrives_as"),
    [
        (Picky(3, "why"), Picky),
        (KeyError("key"), KeyError),
        (FileNotFoundError(2, "No such file", "caf\udce9"), FileNotFoundError),
        (TimeoutError("slow disk"), TimeoutError),
        (StopIteration(), ringfeed.SampleError),
        (ValueError("long " * 100_000), ValueError),
    ],
)
@pytest.mark.parametrize("workers", [0, 1])
def test_an_exception_keeps_its_type(error, arrives_as, workers):
    def fault():
        raise error

    with pytest.raises(arrives_as, match="sample 5") as raised:
        list(DataLoader(Broken(fault, {5}), 4, num_workers=workers))
    assert type(raised.value) is arrives_as
    error.__traceback__ = None


def test_a_bad_row_of_an_array_fails_its_own_batch(tmp_path):
    values = np.arange(100)
    values[55] = 2**40
    np.save(tmp_path / "id.npy", values)
    found = outcomes(DataLoader(ringfeed.NpyDataset(tmp_path, dtype="int32"), 10, num_workers=2))
    assert found[:5] + found[6:] == tens(5)
    assert "sample 55" in str(found[5]) and "id.npy" in str(found[5])


def test_a_failing_collate_fn_names_its_batch():
    with pytest.raises(ZeroDivisionError, match="collating the batch of samples 0, 1, 2"):
        list(DataLoader(Numbers(), 3, collate_fn=lambda _: 1 / 0, num_workers=1))


@pytest.mark.parametrize("kind", [Broken, BrokenInBatches])
def test_a_sample_that_always_crashes_its_worker_is_named(kind):
    found = outcomes(DataLoader(kind(samples.crash, {37}), 10, num_workers=2))
    assert found[:3] + found[4:] == tens(3)
    assert isinstance(found[3], ringfeed.WorkerCrashedError)
    assert "SIGSEGV" in str(found[3]) and "sample 37" in str(found[3])


def test_a_crash_in_the_first_sample_is_named():
    with pytest.raises(ringfeed.WorkerCrashedError, match=r"exited with code 3.*sample 0"):
        list(DataLoader(Broken(lambda: os._exit(3), {0}), 10, num_workers=1))


def test_the_daemon_outlives_a_crashing_sample(serve):
    daemon = serve("bad=samples:crashing", "good=samples:Numbers")
    with pytest.raises(ringfeed.WorkerCrashedError, match="sample 37"):
        list(daemon.connect("bad", 10))
    assert ids(daemon.connect("good", 10)) == list(range(1000))


@pytest.mark.parametrize("victim", ["ringfeed-worker", "ringfeed-loop", "ringfeed"])
def test_the_trainer_notices_nothing_when_a_process_of_its_producer_is_killed(victim):
    options = {"batch_size": 10, "shuffle": True, "seed": 0}
    found = []
    for step, batch in enumerate(DataLoader(samples.Noisy(), num_workers=2, prefetch=4, **options)):
        found.append(batch)
        if step in (5, 50):
            wait_until(lambda: len(descendants("ringfeed-worker")) == 2)
            for process in descendants(victim):
                process.send_signal(signal.SIGKILL)
    assert_same(found, list(DataLoader(samples.Noisy(), num_workers=0, **options)))


def test_a_timeout_names_the_batch_and_the_worker_and_close_ends_it():
    loader = DataLoader(samples.hanging(), 10, num_workers=2, timeout=2)
    with pytest.raises(ringfeed.BatchTimeoutError, match=r"Step \d of epoch 0.*pid \d+, at sample 37"):
        list(loader)
    loader.close()
    assert not descendants()


def test_the_batch_can_still_be_had_after_a_timeout(tmp_path):
    gate = tmp_path / "open"
    iterator = iter(
        DataLoader(Broken(lambda: wait_until(gate.exists), {15}, 20), 10, num_workers=1, timeout=2)
    )
    first = next(iterator)
    with pytest.raises(TimeoutError):
        next(iterator)
    gate.touch()
    assert ids([first, *iterator]) == list(range(20))


def test_a_worker_stuck_on_work_that_nobody_wants_is_replaced(serve):
    daemon = serve("data=samples:hanging", "--workers", 1)
    (stuck,) = daemon.workers()
    with pytest.raises(TimeoutError), daemon.connect("data", 50, timeout=0.5) as loader:
        list(loader)
    wait_until(lambda: not is_running(stuck))
    assert ids([next(iter(daemon.connect("data", 10, prefetch=0)))]) == list(range(10))


@pytest.mark.parametrize("kind", [Broken, BrokenInBatches])
@pytest.mark.parametrize("collate_fn", [None, collate])
def test_skipped_samples_are_replaced_the_same_way_counted_and_logged_once(kind, collate_fn, caplog):
    def two_epochs(batch_size, workers, fault=samples.fail):
        options = {"on_error": "skip", "seed": 0, "num_workers": workers, "collate_fn": collate_fn}
        loader = DataLoader(kind(fault, {3, 4, 50}), batch_size, **options)
        return ids(loader) + ids(loader), loader.stats()["skipped"]

    found, skipped = two_epochs(10, 2)
    assert [record.args[0] for record in caplog.records] == [3, 4, 50] and skipped == 6
    assert [at % 100 for at, index in enumerate(found) if index != at % 100] == [3, 4, 50] * 2
    assert not {3, 4, 50} & set(found)
    assert two_epochs(7, 0) == two_epochs(10, 1, samples.crash) == (found, 6)


def test_too_many_skips_raise():
    dataset = Broken(samples.fail, set(range(10, 100, 10)))
    with pytest.raises(ringfeed.SampleError, match=r"max_skips=3.*no luck"):
        list(DataLoader(dataset, 10, on_error="skip", max_skips=3, num_workers=1))
    with pytest.raises(ringfeed.SampleError, match="replacements"):
        list(DataLoader(Broken(samples.fail, range(100)), 10, on_error="skip", num_workers=1))


@pytest.mark.parametrize("rows", [1000, 10])
def test_a_file_that_changes_while_served_is_named(rows, tmp_path, serve):
    np.save(tmp_path / "id.npy", np.arange(1000))
    iterator = iter(serve(f"data={tmp_path / 'id.npy'}").connect("data", 10, prefetch=0, on_error="skip"))
    next(iterator)
    np.save(tmp_path / "id.npy", np.ones(rows, int))
    with pytest.raises(ringfeed.DatasetChangedError, match=r"id\.npy"):
        next(iterator)
