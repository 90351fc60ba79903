"""Many trainers on one daemon: sharing, independence, and surviving deaths."""

import os
import signal
from contextlib import ExitStack
from itertools import islice

import numpy as np
import psutil
import pytest

import ringfeed
import samples
from samples import ids
from support import assert_same, descendants, private_bytes, start_python, wait_until

SHUFFLED = {"shuffle": True, "seed": 0}
TRAINER = """
    import os, sys, time, ringfeed
    iterator = iter(ringfeed.connect("data", 100, address=sys.argv[1], shuffle=True, seed=0))
    kept = [next(iterator) for _ in range(20)]
    if sys.argv[2:] and not os.fork():
        sys.stdin.read()
        os._exit(0)
    print("training", flush=True)
    sys.stdin.read()
"""


def reference(dataset, batch_size=100):
    return ringfeed.DataLoader(dataset, batch_size, num_workers=0, **SHUFFLED)


@pytest.fixture
def record(tmp_path):
    return samples.Recorded(path=tmp_path / "reads")


def test_trainers_with_different_batch_sizes_cost_the_work_of_one(serve, record):
    script = """
        import sys, ringfeed, samples
        loader = ringfeed.connect("data", int(sys.argv[2]), address=sys.argv[1], shuffle=True, seed=0)
        print(samples.ids(loader), flush=True)
        sys.stdin.read()
    """
    daemon = serve("data=samples:costly", env={"SAMPLES_RECORD": str(record.path)})
    with ExitStack() as stack:
        trainers = [stack.enter_context(start_python(script, daemon.address, 2**n)) for n in (5, 6, 7, 8)]
        epochs = {trainer.stdout.readline() for trainer in trainers}
    assert epochs == {f"{ids(reference(samples.Numbers(768)))}\n"}
    made = np.fromfile(record.path)
    assert 768 < len(made) <= 1.15 * len(set(made))


def test_a_late_joiner_gets_its_whole_epoch_from_the_runs_already_made(serve, record):
    daemon = serve("data=samples:costly", env={"SAMPLES_RECORD": str(record.path)})
    early = daemon.connect("data", 32, prefetch=0, **SHUFFLED)
    expected = ids(early)
    assert ids(daemon.connect("data", 48, prefetch=0, **SHUFFLED)) == expected
    assert record.reads() == 1 + 768


@pytest.mark.parametrize("name", ["table", "wide_table", "Collated"])
def test_one_trainers_writes_are_never_seen_by_another(serve, name):
    daemon = serve(f"data=samples:{name}")
    loaders = [
        daemon.connect("data", 256, readonly=readonly, **SHUFFLED) for readonly in (False, True, False)
    ]
    for expected, *batches in zip(reference(getattr(samples, name)(), 256), *loaders, strict=True):
        for batch in batches:
            assert_same(batch, expected)
            for array in batch.values():
                if array.flags.writeable:
                    array.fill(-1)
    assert any(loader.stats()["shared_share"] for loader in loaders)


@pytest.mark.parametrize("fate", [signal.SIGSTOP, signal.SIGKILL])
def test_a_stopped_or_dead_trainer_holds_up_nobody(serve, fate):
    daemon = serve("data=samples:table", "--memory", "2MiB")
    with start_python(TRAINER, daemon.address) as neighbour:
        assert neighbour.stdout.readline() == "training\n"
        neighbour.send_signal(fate)
        loader, expected = daemon.connect("data", 100, **SHUFFLED), reference(samples.table())
        for _ in range(3):
            assert_same(list(loader), list(expected))
            assert daemon.status()["ring"]["used"] <= 2**21
        neighbour.kill()


def test_a_dead_trainers_share_is_freed_although_its_child_lives(serve):
    daemon = serve("data=samples:table")
    with start_python(TRAINER, daemon.address, "fork") as trainer:
        trainer.stdout.readline()
        (child,) = descendants(pid=trainer.pid)
        trainer.kill()
        wait_until(lambda: not any(daemon.status()["ring"][key] for key in ("used", "reserved")))
        assert child.is_running()


def test_a_stuck_dataset_does_not_hold_up_another(serve):
    daemon = serve("stuck=samples:hanging", "fine=samples:Numbers", "--workers", 2)
    stuck = [iter(daemon.connect("stuck", 50, seed=seed, timeout=0.1)) for seed in range(4)]
    for iterator in stuck:
        with pytest.raises(TimeoutError):
            next(iterator)
    assert ids(daemon.connect("fine", 10)) == list(range(1000))


def test_sixty_four_trainers_work_and_one_too_many_is_refused(serve):
    daemon = serve("data=samples:Numbers", "other=samples:Noisy", "--memory", f"{64 * 128}KiB")
    with ExitStack() as stack:
        options = [{"shuffle": True, "seed": number % 5} for number in range(64)]
        loaders = [
            stack.enter_context(daemon.connect(["data", "other"][n % 2], 100, **options[n]))
            for n in range(64)
        ]
        iterators = list(map(iter, loaders))
        first = list(map(next, iterators))
        with pytest.raises(ringfeed.MemoryBudgetError, match=r"64 other trainers.*--memory"):
            daemon.connect("data", 100)
        for batches in zip(first, *zip(*iterators, strict=True), strict=True):
            assert sorted(ids(batches)) == list(range(1000))
        assert daemon.status()["ring"]["used"] <= 64 * 128 * 1024


def test_a_batch_too_large_for_the_budget_is_refused_with_both_sizes(serve):
    daemon = serve("data=samples:wide_table", "swollen=samples:Swollen", "--memory", "8MiB")
    with pytest.raises(ringfeed.MemoryBudgetError, match=r"needs \d+.*MiB.* 8.*MiB"):
        daemon.connect("data", 256)
    with pytest.raises(ringfeed.MemoryBudgetError, match=r"needs at least \d+.*MiB.* 4.*MiB"):
        list(daemon.connect("swollen", 10))


@pytest.mark.parametrize("victim", ["daemon", "terminated", "ringfeed-loop", "ringfeed-worker"])
@pytest.mark.parametrize("name", ["Noisy", "Collated"])
def test_trainers_go_on_at_the_exact_next_batch_after_a_death(serve, victim, name):
    daemon = serve(f"data=samples:{name}")
    loader, found = daemon.connect("data", 10, prefetch=5, **SHUFFLED), []
    for step, batch in enumerate(islice(loader.forever(), 250)):
        found.append(batch)
        if step not in (30, 99):
            continue
        if victim.startswith("ringfeed"):
            for process in descendants(victim, daemon.process.pid):
                process.kill()
        else:
            daemon.stop(signal.SIGKILL if victim == "daemon" else signal.SIGTERM)
            daemon.start(wait=False)
    assert_same(found, list(islice(reference(getattr(samples, name)(), 10).forever(), 250)))


def test_a_daemon_that_comes_back_with_other_data_is_refused(serve):
    first = serve("data=samples:sized_by_environment", env={"SAMPLES_LENGTH": "100"})
    started, unstarted = iter(first.connect("data", 10, prefetch=0)), first.connect("data", 10)
    next(started)
    first.stop()
    serve("data=samples:sized_by_environment", env={"SAMPLES_LENGTH": "101"}, address=first.address)
    for iterator in (started, started, iter(unstarted)):
        with pytest.raises(ringfeed.DatasetChangedError, match=r"100 samples.*101"):
            next(iterator)


def test_a_lost_daemon_is_an_error_after_connect_timeout_and_the_pass_can_go_on_later(serve):
    daemon = serve("data=samples:Numbers")
    iterator = iter(daemon.connect("data", 10, prefetch=0, connect_timeout=1))
    first = next(iterator)
    daemon.stop(signal.SIGKILL)
    with pytest.raises(ringfeed.DaemonError, match="went away"):
        next(iterator)
    daemon.start()
    assert ids([first, *iterator]) == list(range(1000))


def test_no_daemon_and_no_such_dataset_are_clear_errors(serve, tmp_path):
    with pytest.raises(ringfeed.DaemonError, match=r"No daemon answered at .*nowhere.*ringfeed serve"):
        ringfeed.connect("data", address=tmp_path / "nowhere", connect_timeout=0)
    daemon = serve("one=samples:Numbers", "two=samples:Noisy")
    with pytest.raises(ringfeed.UnknownDatasetError, match=r"'three'.*'one', 'two'"):
        daemon.connect("three")
    with pytest.raises(ValueError, match="needs a seed"):
        daemon.connect("one", shuffle=True)


def test_an_address_is_private_and_may_be_long(serve, tmp_path, monkeypatch):
    daemon = serve("data=samples:Numbers", address=tmp_path / ("é " * 70))
    assert all(not path.stat().st_mode & 0o077 for path in (daemon.address, *daemon.address.iterdir()))
    monkeypatch.setenv("RINGFEED_ADDRESS", str(daemon.address))
    assert len(ids(ringfeed.connect("data", 100))) == 1000
    processes = [psutil.Process(daemon.process.pid), *descendants(pid=daemon.process.pid)]
    assert not [connection for process in processes for connection in process.net_connections("inet")]


def test_ranks_cross_the_end_of_an_epoch_at_different_times(serve):
    daemon = serve("data=samples:Numbers")
    ranks = [daemon.connect("data", 7, shard=(rank, 2), **SHUFFLED) for rank in range(2)]
    epochs = [[ids(loader) for _ in range(3)] for loader in ranks]
    assert [sorted(one + other) for one, other in zip(*epochs, strict=True)] == [list(range(1000))] * 3


def test_private_memory_does_not_grow_with_a_mapped_dataset(serve, tmp_path):
    def private_bytes_after_an_epoch(size):
        path = tmp_path / f"{size}.bin"
        path.touch()
        os.truncate(path, size)
        daemon = serve(f"data={path}", "--dtype", "uint16", "--seq-len", 1024, "--workers", 2)
        assert sum(1 for _ in daemon.connect("data", 256, **SHUFFLED)) == size // 2**19
        processes = [psutil.Process(daemon.process.pid), *descendants(pid=daemon.process.pid)]
        return private_bytes(processes)

    assert private_bytes_after_an_epoch(2**29) - private_bytes_after_an_epoch(2**25) < 2**25
