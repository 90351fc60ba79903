"""A batch is yours: writable, and valid for as long as anything refers to it."""

import os
import resource
import signal
from itertools import islice

import numpy as np
import psutil
import pytest

import samples
from ringfeed import ArrayDataset, DataLoader
from ringfeed._leases import MAX_LEASES
from samples import ids
from support import run_python


@pytest.fixture(params=["embedded", "daemon"])
def load(request, serve):
    if request.param == "daemon":
        daemon = serve("data=samples:table")
        return lambda *arguments, **options: daemon.connect("data", *arguments, **options)
    return lambda *arguments, **options: DataLoader(
        samples.table(), *arguments, persistent_workers=True, **options
    )


def is_in_the_ring(array):
    with open("/proc/self/maps") as maps:
        spans = [
            [int(edge, 16) for edge in line.split()[0].split("-")] for line in maps if "ringfeed-slot" in line
        ]
    return any(begin <= array.ctypes.data < end for begin, end in spans)


def test_a_loop_that_keeps_nothing_reads_shared_memory_in_place(load):
    with load(500, prefetch=8) as loader:
        in_place = [is_in_the_ring(batch["x"]) and batch["x"].flags.writeable for batch in loader]
        # Not all: a daemon keeps a run for trainers yet to start if it happened to take long.
        assert loader.stats()["zero_copy_share"] == np.mean(in_place) > 0.5


def test_kept_batches_and_slices_stay_valid_without_pinning_the_ring(load):
    descriptors = psutil.Process().num_fds()
    with load(8, prefetch=4) as loader:
        kept = list(loader)
        slices = [batch["x"][2:3, :1] for batch in loader]
        assert psutil.Process().num_fds() < descriptors + 40
    assert ids(kept) == list(range(20_000))
    assert np.concatenate(slices).ravel().tolist() == list(range(2, 20_000, 8))
    assert 0 < sum(is_in_the_ring(batch["x"]) for batch in kept[:100]) <= 8


def test_lending_resumes_when_kept_batches_are_dropped(load):
    with load(8, prefetch=4) as loader:
        iterator = iter(loader)
        assert not is_in_the_ring(list(islice(iterator, 50))[-1]["x"])
        assert any(is_in_the_ring(batch["x"]) for batch in islice(iterator, 50))


def test_a_write_never_reaches_a_later_batch(load):
    with load(64, shuffle=True, seed=0) as loader:
        for epoch in (0, 0, 1):
            loader.set_epoch(epoch)
            seen = []
            for batch in loader:
                seen += ids([batch])
                batch["x"][:] = batch["id"][:] = -1
            assert sorted(seen) == list(range(20_000))


@pytest.mark.filterwarnings("ignore:.*multi-?threaded")
@pytest.mark.parametrize("close_first", [False, True])
def test_a_forked_child_keeps_its_own_copy(load, close_first):
    loader = load(100, prefetch=2)
    iterator = iter(loader)
    mine, theirs = next(iterator), next(iterator)
    if close_first:
        loader.close()
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            theirs["x"][:] = -1
            os.read(reader, 1)
            with pytest.raises(RuntimeError):
                next(iterator)
            os._exit(0 if ids([mine]) == list(range(100)) else 1)
        finally:
            os._exit(2)
    mine["x"][:] = -2
    del mine
    if not close_first:
        assert ids(iterator) == list(range(200, 20_000))
    os.write(writer, b".")
    assert os.waitpid(child, 0)[1] == 0
    assert ids([theirs]) == list(range(100, 200))
    os.close(reader), os.close(writer)


def test_a_forked_child_can_use_the_loader_itself(serve):
    script = """
        import os, sys, ringfeed, samples
        for loader in (ringfeed.connect("data", 100, address=sys.argv[1]), ringfeed.DataLoader(samples.table(), 100)):
            iterator = iter(loader)
            next(iterator)
            if not os.fork():
                print(len(samples.ids(loader)), flush=True)
                sys.exit()  # Runs every finalizer.
            os.wait()
            print(len(samples.ids(iterator)), flush=True)
    """
    assert run_python(script, serve("data=samples:table").address).split() == ["20000", "19900"] * 2


def test_batches_outlive_the_daemon(serve):
    daemon = serve("data=samples:table")
    loader = daemon.connect("data", 100)
    kept = list(islice(loader, 5))
    daemon.stop(signal.SIGKILL)
    daemon.start()
    assert len(ids(loader)) == 20_000
    del loader
    assert ids(kept) == list(range(500))


def test_readonly_batches_cannot_be_written(serve):
    batch = next(iter(serve("data=samples:table").connect("data", 100, readonly=True)))
    with pytest.raises(ValueError, match="read-only"):
        batch["x"][0] = 0


def test_thousands_of_kept_batches_need_few_descriptors():
    script = "import ringfeed, samples; print(len(list(ringfeed.DataLoader(samples.table(), 4, prefetch=2))))"
    assert (
        run_python(script, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100)))
        == "5000\n"
    )


def test_a_batch_over_two_gibibytes():
    class Huge(samples.Numbers):
        def __getitem__(self, index):
            return np.broadcast_to(np.uint8(index), 2**24)

    (batch,) = DataLoader(Huge(130), 130, num_workers=1)
    assert batch.nbytes > 2**31 and batch[:, -1].tolist() == list(range(130))


def test_batches_kept_from_an_in_process_loader_pin_few_runs():
    rows = np.zeros((2**15, 2**12), np.uint8)  # 128 MiB.
    loader = DataLoader(ArrayDataset(rows), 2, num_workers=0)
    kept = [batch for step, (batch,) in enumerate(loader) if step % 256 == 0]
    pinned = {id(batch.base) for batch in kept if batch.base is not None}
    assert 0 < len(pinned) <= MAX_LEASES
