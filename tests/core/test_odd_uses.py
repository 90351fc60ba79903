"""Datasets, collators and loops that are legal but unusual."""

import os
import signal
import threading

import numpy as np
import pytest

import ringfeed
import samples
from ringfeed import DataLoader
from samples import Broken, Numbers, ids
from support import wait_until

everywhere = pytest.mark.parametrize("workers", [0, 1])


@pytest.fixture
def on_signal():
    yield lambda handler: signal.signal(signal.SIGUSR1, lambda *_: handler())
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)


@everywhere
def test_a_batch_is_a_copy_of_what_the_collate_fn_returned(workers):
    buffer = np.zeros(1)

    def collate(items):
        buffer[0] = items[0]["id"]
        return buffer

    batches = list(DataLoader(Numbers(50), collate_fn=collate, num_workers=workers))
    batches[-1] *= -1
    assert np.concatenate(batches).tolist() == [*range(49), -49] and buffer[0] >= 0


@everywhere
def test_lists_of_strings_are_not_shared_between_batches(workers):
    for batch in DataLoader([{"words": ["a"]}] * 50, 2, num_workers=workers):
        assert batch["words"] == [["a"], ["a"]]
        batch["words"][0].append("b")


def test_text_that_suddenly_grows_does_not_overflow_the_budget(serve):
    loader = serve("data=samples:Blobs", "--memory", "16MiB").connect("data", 4)
    assert [len(blob) for batch in loader for blob in batch] == [100] * 2800 + [200_000] * 200


@everywhere
def test_a_falsy_exception_is_still_an_error(workers):
    class Empty(Exception):
        def __len__(self):
            return 0

    def fault():
        raise Empty

    with pytest.raises(ringfeed.SampleError, match="sample 5"):
        list(DataLoader(Broken(fault, {5}), 4, num_workers=workers))


def test_samples_with_no_field_are_refused():
    with pytest.raises(ringfeed.CollationError, match="nothing to stack"):
        list(DataLoader([{}] * 5, num_workers=0))


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
def test_an_exception_from_a_signal_handler_ends_the_pass_like_a_break(error, on_signal):
    def interrupt():
        loader.stats()
        raise error

    def ring_once_and_hang():
        os.kill(trainer, signal.SIGUSR1)
        samples.hang()

    on_signal(interrupt)
    trainer, loader = os.getpid(), DataLoader(Broken(ring_once_and_hang, {15}), 10, prefetch=0)
    try:
        list(loader)
    except error as raised:
        assert type(raised) is error
    assert (loader.epoch, ids([loader.peek()])) == (1, list(range(10)))


def test_an_exception_from_a_signal_handler_is_not_lost_in_a_gather():
    class Interrupted(ringfeed.ArrayDataset):
        errors = (InterruptedError,)

        def gather(self, indices, out):
            errors, self.errors = self.errors, ()
            for error in errors:
                raise error
            super().gather(indices, out)

    iterator = iter(DataLoader(Interrupted(id=np.arange(20)), 4, num_workers=0))
    with pytest.raises(InterruptedError):
        next(iterator)
    assert ids(iterator) == list(range(20))


def test_a_second_thread_in_one_iterator_is_refused(tmp_path):
    gate, seen = tmp_path / "open", []
    iterator = iter(DataLoader(Broken(lambda: wait_until(gate.exists), {5}, 20), 10, num_workers=1))
    thread = threading.Thread(target=seen.extend, args=[iterator])
    thread.start()
    wait_until(lambda: iterator._busy)
    with pytest.raises(RuntimeError, match="already in next"):
        next(iterator)
    gate.touch()
    thread.join()
    assert ids(seen) == list(range(20))


def test_a_loaded_state_survives_a_pass_that_delivered_nothing():
    dataset = Broken(samples.fail, {9}, 20)
    loader = DataLoader(dataset, 4, num_workers=0)
    loader.load_state_dict({**loader.state_dict(), "position": 8})
    with pytest.raises(ZeroDivisionError):
        list(loader)
    dataset.bad = ()
    loader.set_epoch(0)
    assert ids(loader) == list(range(8, 20))


def test_timeout_holds_while_the_daemon_is_lost(serve):
    daemon = serve("data=samples:Numbers")
    iterator = iter(daemon.connect("data", 10, prefetch=0, timeout=2, connect_timeout=10_000))
    next(iterator)
    daemon.stop()
    with pytest.raises(ringfeed.BatchTimeoutError, match="does not answer"):
        next(iterator)
