"""What the drop-in does when things go wrong, and what it does that torch does not."""

import multiprocessing
import os
import threading
import warnings
from contextlib import closing

import numpy as np
import pytest

from ringfeed_shared.connection import Connection
from support import descendants, is_running, wait_until

torch = pytest.importorskip("torch")

from dropin_support import Noisy  # noqa: E402
from torch.utils import data  # noqa: E402

from ringfeed.torch import DataLoader  # noqa: E402


class Calls(data.Dataset):
    def __init__(self, length, read):
        self.length, self.read = length, read

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.read(index)


def values(batches):
    return [int(batch) for batch in batches]


@pytest.fixture
def gate():
    """Sample 0 is not read until the gate is opened."""
    reader, writer = os.pipe()
    yield Calls(9, lambda i: len(os.read(reader, 1)) - 1 if i == 0 else i), lambda: os.write(writer, b"x")
    os.close(reader)
    os.close(writer)


def test_an_error_comes_at_its_own_batch_and_the_pass_goes_on():
    batches = iter(DataLoader(Calls(4, lambda i: 6 // (i - 1)), num_workers=2))
    assert int(next(batches)) == -6
    with pytest.raises(ZeroDivisionError, match="worker process 1"):
        next(batches)
    assert values(batches) == [6, 3]


def test_an_error_of_a_local_class_still_arrives():
    class Private(Exception):
        pass

    def fail(_):
        raise Private("the reason")

    with pytest.raises(RuntimeError, match="Private: the reason"):
        next(iter(DataLoader(range(4), num_workers=1, worker_init_fn=fail)))


def test_a_batch_that_cannot_be_pickled_is_an_error():
    with pytest.raises(TypeError, match="pickle"):
        next(iter(DataLoader(range(4), num_workers=1, collate_fn=lambda _: threading.Lock())))


def test_a_worker_that_dies_is_an_error_and_never_repeats():
    batches, seen = iter(DataLoader(Calls(50, lambda i: os._exit(3) if i == 21 else i), num_workers=2)), []
    with pytest.raises(RuntimeError, match="Worker 1 exited with code 3"):
        seen.extend(map(int, batches))
    assert seen == list(range(len(seen)))
    with pytest.raises(RuntimeError, match="stopped"):
        next(batches)


@pytest.mark.parametrize("victim", ["ringfeed-worker", "ringfeed"])
def test_a_death_between_passes_is_an_error_and_the_next_pass_starts_afresh(victim):
    loader = DataLoader(range(8), num_workers=2, persistent_workers=True)
    assert values(loader) == list(range(8))
    process = descendants(victim)[0]
    process.kill()
    wait_until(lambda: not is_running(process))
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        list(loader)
    assert values(loader) == list(range(8))


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("victim", ["ringfeed-worker", "ringfeed-loop"])
def test_so_is_one_among_many_workers_whose_event_loop_is_a_process(victim):
    loader = DataLoader(range(70), num_workers=65, persistent_workers=True)
    assert values(loader) == list(range(70))
    process = descendants(victim)[0]
    process.kill()
    wait_until(lambda: not is_running(process))
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        list(loader)


def test_a_death_is_named_on_a_connection_that_comes_after_it_and_every_time():
    loader = DataLoader(range(8), num_workers=2, persistent_workers=True)
    assert values(loader) == list(range(8))
    crew = loader._iterator._crew
    descendants("ringfeed-worker")[0].kill()
    for _ in range(2):  # With pin_memory, the first to hear of it is a look ahead.
        with pytest.raises(RuntimeError, match="killed by SIGKILL"):
            crew.lanes[0].wait(None)
    with closing(Connection()) as late, pytest.raises(RuntimeError, match="killed by SIGKILL"):
        late.open(crew._endpoint.address(), None)


def test_workers_exit_during_the_last_step():
    batches = iter(DataLoader(range(4), 2, num_workers=2))
    kept = [next(batches), next(batches)]
    wait_until(lambda: not descendants("ringfeed-worker"))
    assert [batch.tolist() for batch in kept] == [[0, 1], [2, 3]]
    assert list(batches) == []
    assert not descendants()


def test_the_pass_goes_on_after_a_timeout(gate):
    dataset, open_gate = gate
    batches = iter(DataLoader(dataset, num_workers=2, timeout=0.05))
    with pytest.raises(RuntimeError, match=r"timed out after 0\.05 seconds"):
        next(batches)
    open_gate()
    batches._timeout = 0
    assert values(batches) == list(range(9))


def test_out_of_order_passes_a_stuck_worker(gate):
    dataset, open_gate = gate
    batches = iter(DataLoader(dataset, num_workers=2, prefetch_factor=1, in_order=False))
    assert sorted(int(next(batches)) for _ in range(8)) == list(range(1, 9))
    open_gate()
    assert values(batches) == [0]


def test_dropping_the_iterator_ends_a_stuck_worker(gate):
    batches = iter(DataLoader(gate[0], num_workers=2))
    assert descendants("ringfeed")
    del batches
    assert not descendants()


@pytest.mark.framework_descriptors
@pytest.mark.parametrize("prefetch", [1, 6])
def test_workers_make_prefetch_factor_batches_ahead(prefetch):
    reads = multiprocessing.RawArray("b", 30)
    dataset = Calls(30, lambda i: reads.__setitem__(i, 1) or np.zeros(9 * 2**20, np.uint8))
    batches = iter(DataLoader(dataset, num_workers=2, prefetch_factor=prefetch))
    next(batches)
    wait_until(lambda: sum(reads) >= 2 * prefetch + 1)
    del batches
    assert sum(reads) == 2 * prefetch + 1


def test_kept_batches_stay_valid_and_take_no_descriptors_or_dev_shm():
    def collate(samples):
        batch = data.default_collate(samples)
        return batch, batch.is_shared()

    dataset = Calls(1200, lambda i: torch.full((4096,), i))
    before, kept = len(os.listdir("/proc/self/fd")), []
    for batch, in_dev_shm in DataLoader(dataset, 2, num_workers=2, collate_fn=collate):
        assert not in_dev_shm
        assert len(os.listdir("/proc/self/fd")) < before + 60
        kept.append(batch.add_(1))
    assert torch.equal(torch.cat(kept), torch.arange(1, 1201)[:, None].expand(-1, 4096))


def test_each_pass_sees_the_dataset_as_it_is_by_then():
    loader = DataLoader(Noisy(2), num_workers=1)
    for offset in (4, 5):
        loader.dataset.offset = offset
        assert [int(batch["worker"][3]) for batch in loader] == [offset] * 2


@pytest.mark.framework_descriptors
def test_workers_have_their_own_connections_to_a_manager():
    with multiprocessing.get_context("fork").Manager() as manager:
        squares = manager.dict({i: i * i for i in range(400)})
        assert squares[2] == 4  # This process now has a connection for the workers to inherit.
        assert values(DataLoader(Calls(400, squares.get), num_workers=2, timeout=60)) == squares.values()


def test_a_stream_longer_than_its_length_warns():
    class Stream(data.IterableDataset):
        def __len__(self):
            return 2

        def __iter__(self):
            return iter(range(2))

    loader = DataLoader(Stream(), num_workers=2)
    assert len(loader) == 2
    with pytest.warns(UserWarning, match="reported to be 2"):
        assert values(list(loader)) == [0, 0, 1, 1]


class Pinnable:
    def __init__(self, samples):
        [self.index], self.pinned = samples, False

    def pin_memory(self):
        self.pinned = True
        return self


@pytest.mark.parametrize("workers", [0, 2])
def test_pin_memory_calls_the_batchs_own_method(monkeypatch, workers):
    """With a pretended accelerator, so that the pinning thread runs without a GPU."""
    pretence = {"is_available": True, "current_device_index": 0, "current_accelerator": torch.device("cuda")}
    for name, value in {**pretence, "set_device_index": None}.items():
        monkeypatch.setattr(torch.accelerator, name, lambda *_, value=value, **__: value)
    options = {"num_workers": workers, "persistent_workers": workers > 0}
    loader = DataLoader(range(200), collate_fn=Pinnable, pin_memory=True, **options)
    assert [batch.index for batch, _ in zip(loader, range(90), strict=False)] == list(range(90))
    assert [(batch.index, batch.pinned) for batch in loader] == [(i, True) for i in range(200)]


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine with no accelerator")
def test_pin_memory_only_warns_without_an_accelerator():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert values(DataLoader(range(3), num_workers=1, pin_memory=True)) == [0, 1, 2]
    assert any("no accelerator" in str(warning.message) for warning in caught)


def test_ctrl_c_stops_persistent_workers_and_the_next_pass_starts_afresh():
    interrupts = [KeyboardInterrupt]

    class Interrupted:
        def __iter__(self):
            yield from range(6)
            if interrupts:
                raise interrupts.pop()

    loader = DataLoader(range(6), sampler=Interrupted(), num_workers=2, persistent_workers=True)
    with pytest.raises(KeyboardInterrupt):
        values(loader)
    assert not descendants()
    assert values(loader) == list(range(6))
