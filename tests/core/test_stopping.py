"""Stopping is prompt and leaves nothing. The fixture in conftest.py checks the second half of that."""

import gc
import os
import signal
import threading

import psutil
import pytest

import ringfeed
import samples
from ringfeed import DataLoader
from samples import Numbers, ids
from support import descendants, environment, is_running, run_python, start_python, wait_until

TRAINER = """
    import os, sys, time, ringfeed, samples
    loader = ringfeed.DataLoader(samples.hanging(), 10, num_workers=2, prefetch=2)
    for batch in loader:
        print("training", flush=True)
"""


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("how", ["del", "close", "raise"])
def test_dropping_an_iterator_with_a_full_queue_stops_its_producer(how, no_collector):
    loader = DataLoader(Numbers(10**6), 10, num_workers=2, prefetch=4)

    def train():
        iterator = iter(loader)
        next(iterator)
        wait_until(lambda: loader.stats()["queue_depth"] == 4, "a full queue")
        if how == "raise":
            raise KeyError
        return iterator if how == "close" and not iterator.close() else None

    try:
        closed = train()
    except KeyError:
        closed = None
    wait_until(lambda: not descendants(), "the producer to exit")
    assert closed is None or list(closed) == []


def test_dropping_an_iterator_stops_a_thread_that_is_blocked_on_its_full_queue(serve, no_collector):
    daemon = serve("data=samples:wide_table")
    loader, threads = daemon.connect("data", 256), threading.active_count()
    iterator = iter(loader)
    next(iterator)
    ahead = iterator._pass._ahead
    wait_until(lambda: len(ahead._queue) == 2, "a full queue")
    assert threading.active_count() == threads + 1
    del iterator
    assert threading.active_count() == threads
    assert ids(loader) == list(range(4096))


def test_dropping_the_loader_leaves_no_process_even_after_an_error(no_collector):
    loader = DataLoader(samples.Broken(samples.fail, {15}), 10, persistent_workers=True)
    try:
        list(loader)
    except ZeroDivisionError:
        del loader
    assert not descendants()


def test_a_thousand_abandoned_iterators_cost_nothing(serve, no_collector):
    daemon = serve("data=samples:table")
    loader, me = daemon.connect("data", 10), psutil.Process()
    next(iter(loader))
    before = me.num_threads(), me.num_fds() + 20
    for _ in range(1000):
        assert ids([next(iter(loader))]) == list(range(10))
    assert me.num_threads() == before[0] and me.num_fds() < before[1]
    wait_until(
        lambda: not daemon.status()["workers"]["busy"] and daemon.status()["trainers"][0]["held"] < 2**18
    )
    del loader
    wait_until(lambda: daemon.status()["ring"]["used"] == 0)


def test_close_wakes_a_thread_that_waits_for_a_batch():
    loader, seen = DataLoader(samples.hanging(), 10, num_workers=2, prefetch=2), []

    def train():
        try:
            seen.extend(len(batch["id"]) for batch in loader)
        except ringfeed.ClosedError:
            seen.append("closed")

    thread = threading.Thread(target=train)
    thread.start()
    wait_until(lambda: len(seen) == 3)
    loader.close()
    thread.join()
    assert seen == [10, 10, 10, "closed"]


def test_a_closed_loader_raises_rather_than_end_the_epoch_early():
    with DataLoader(Numbers(), 10) as loader:
        iterator = iter(loader)
        next(iterator)
    for action in (lambda: next(iterator), lambda: iter(loader)):
        with pytest.raises(ringfeed.ClosedError):
            action()


def test_a_loader_outlives_the_thread_that_started_it():
    iterator = iter(DataLoader(Numbers(), 10, prefetch=0))
    thread = threading.Thread(target=next, args=[iterator])
    thread.start(), thread.join()
    before = descendants("ringfeed")
    assert ids([next(iterator)]) == list(range(10, 20)) and descendants("ringfeed") == before


@pytest.mark.parametrize("with_signal", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_no_process_outlives_the_trainer(with_signal):
    with start_python(TRAINER, start_new_session=True) as trainer:
        for _ in range(3):
            trainer.stdout.readline()
        children = wait_until(lambda: len(found := descendants(pid=trainer.pid)) == 4 and found)
        (os.killpg if with_signal == signal.SIGINT else os.kill)(trainer.pid, with_signal)
        errors = trainer.communicate()[1]
    wait_until(lambda: not any(map(is_running, children)))
    assert errors.count("Traceback") == errors.count("KeyboardInterrupt") == (with_signal == signal.SIGINT)


def test_a_loop_goes_on_exactly_after_an_interrupt(tmp_path):
    script = """
        import os, signal, ringfeed, samples
        def interrupt():
            if not os.path.exists("interrupted"):
                open("interrupted", "w").close()
                os.kill(trainer, signal.SIGINT)
                samples.hang()
        trainer, seen = os.getpid(), []
        iterator = iter(ringfeed.DataLoader(samples.Broken(interrupt, {37}), 10, prefetch=0))
        try:
            seen.extend(iterator)
        except KeyboardInterrupt:
            print(len(seen), samples.ids([*seen, *iterator]) == list(range(100)))
    """
    assert run_python(script, cwd=tmp_path) == "3 True\n"


def test_exit_in_the_middle_of_a_pass_is_quiet():
    script = """
        import ringfeed, samples
        class Talkative(samples.Numbers):
            def __getitem__(self, index):
                if index == 5:
                    print("from a worker")
                return index
        print("once")
        iterator = iter(ringfeed.DataLoader(Talkative(), 10))
        batch = next(iterator)
    """
    with start_python(script, env=environment(PYTHONWARNINGS="error")) as trainer:
        assert trainer.communicate() == ("once\nfrom a worker\n", "")
    assert trainer.returncode == 0


def test_an_idle_daemon_never_wakes(serve):
    daemon = serve("data=samples:table")
    iterator = iter(daemon.connect("data", 10))
    next(iterator)
    processes = [psutil.Process(daemon.process.pid), *descendants(pid=daemon.process.pid)]
    history = []

    def has_been_still():
        history.append([sum(process.num_ctx_switches()) for process in processes])
        return len(history) > 200 and history[-200] == history[-1]

    wait_until(has_been_still, "the daemon to be still")


def test_workers_run_one_compute_thread():
    script = """
        import os, numpy, ringfeed, torch
        class Counting:
            def __len__(self): return 8
            def __getitem__(self, index):
                numpy.ones((400, 400)) @ numpy.ones((400, 400)), torch.ones(400, 400) @ torch.ones(400, 400)
                return len(os.listdir("/proc/self/task"))
        threads = torch.get_num_threads()
        Counting()[0]
        counts = numpy.concatenate(list(ringfeed.DataLoader(Counting(), 2)))
        print(set(counts.tolist()), torch.get_num_threads() == threads)
    """
    pytest.importorskip("torch")
    assert run_python(script) == "{1} True\n"
