import os
import signal
from contextlib import suppress

import numpy as np
import psutil
import pytest
from commands import HERE, wait_for_log

import ringfeed
from support import descendants, wait_until

KEPT = '[datasets.kept]\nfactory = "served:numbers"\nargs = [1000]\n'
OTHER = '[datasets.other]\nfactory = "served:numbers"\n'


@pytest.fixture
def config(tmp_path):
    (tmp_path / "served.py").symlink_to(HERE / "served.py")
    return tmp_path / "ringfeed.toml"


@pytest.fixture
def serve_text(serve, config):
    def start(text, **options):
        config.write_text(text)
        return serve("--config", config, "--workers", 1, **options)

    return start


def hang_up(daemon, config, text):
    config.write_text(text)
    daemon.process.send_signal(signal.SIGHUP)


def served_sizes(daemon):
    return {dataset["name"]: dataset["samples"] for dataset in daemon.status()["datasets"]}


def test_a_reload_adds_and_removes_datasets_and_leaves_the_others_alone(serve_text, config):
    daemon = serve_text(KEPT + OTHER)
    with daemon.connect("kept", 10, prefetch=1) as kept, daemon.connect("other", prefetch=0) as other:
        batches = iter(kept)
        seen = next(batches)["n"].tolist()
        connections = [each["id"] for each in daemon.status()["trainers"] if each["dataset"] == "kept"]
        hang_up(
            daemon, config, f'memory = "9MiB"\n{KEPT}[datasets.new]\nfactory = "served:numbers"\nargs = [7]'
        )
        wait_until(lambda: served_sizes(daemon) == {"kept": 1000, "new": 7})
        assert seen + [n for batch in batches for n in batch["n"]] == list(range(1000))
        assert [each["id"] for each in daemon.status()["trainers"]] == connections
        with pytest.raises(ringfeed.UnknownDatasetError, match="'other'"):
            list(other)
    with daemon.connect("new", 7) as new:
        assert new.peek()["n"].tolist() == list(range(7))
    assert "Opening 'kept'" not in daemon.log.read_text()
    assert "A change of memory needs a restart." in daemon.log.read_text()
    wait_until(lambda: len(daemon.workers()) == 2, "the earlier workers to exit")


def test_a_bad_file_changes_nothing(serve_text, config):
    daemon = serve_text(KEPT)
    workers = daemon.workers()
    faults = {
        "[datasets.kept": "Expected ']'",
        "": "There is nothing to serve",
        OTHER + "arg = [1]": "Did you mean 'args'?",
        OTHER + '[datasets.gone]\npath = "gone.npy"': "gone.npy does not exist",
        '[datasets.kept]\nfactory = "served:raising"': "no such split",
        '[datasets.kept]\nfactory = "sys:exit"': "SystemExit",
        '[datasets.kept]\nfactory = "served:Unreadable"': "the disk is gone",
        '[datasets.kept]\nfactory = "served:Crashing"': "SIGSEGV",
    }
    for number, (text, reason) in enumerate(faults.items(), start=1):
        hang_up(daemon, config, text)
        wait_for_log(daemon, "The reload changed nothing.", times=number)
        assert reason in daemon.log.read_text().splitlines()[-1]
    assert served_sizes(daemon) == {"kept": 1000}
    assert daemon.workers() == workers


def test_a_reload_opens_a_replaced_file_again(serve_text, config, tmp_path):
    np.save(tmp_path / "x.npy", np.arange(3))
    daemon = serve_text('[datasets.x]\npath = "x.npy"')
    np.save(tmp_path / "next.npy", np.arange(5))
    os.replace(tmp_path / "next.npy", tmp_path / "x.npy")
    daemon.process.send_signal(signal.SIGHUP)
    wait_until(lambda: served_sizes(daemon) == {"x": 5})


def test_text_keeps_its_ids_when_the_first_text_is_removed(serve_text, config, tmp_path):
    texts = {"first": "a b c", "second": "c b a", "third": "c c c"}
    for name, text in texts.items():
        (tmp_path / f"{name}.txt").write_text(text)
    first, second, third = (f'[datasets.{name}]\npath = "{name}.txt"\nseq_len = 2\n' for name in texts)
    daemon = serve_text(first + second)
    hang_up(daemon, config, second + third)
    wait_until(lambda: "third" in served_sizes(daemon))
    assert "Opening 'second'" not in daemon.log.read_text()
    with daemon.connect("third") as loader:
        assert loader.peek()["inputs"].tolist() == [[4, 4]]


@pytest.mark.parametrize("when", ["start", "reload"])
def test_a_hangup_during_a_load_is_answered_after_it(serve_text, config, tmp_path, when):
    os.mkfifo(gate := tmp_path / "gate")
    slow = f'[datasets.slow]\nfactory = "served:loads_until"\nargs = ["{gate}"]\n'
    daemon = serve_text(slow if when == "start" else KEPT, wait=when == "reload")
    if when == "reload":
        hang_up(daemon, config, KEPT + slow)
    wait_for_log(daemon, "The load has begun.")
    if when == "reload":
        with daemon.connect("kept", 100) as loader:
            assert len(list(loader)) == 10
    hang_up(daemon, config, slow + OTHER)
    gate.write_bytes(b"")
    wait_for_log(daemon, "Serving 'slow', 'other'.")


@pytest.mark.parametrize(
    ("when", "factory", "stop", "exit_codes"),
    [
        ("start", "loads_for_ever", signal.SIGTERM, {0}),
        ("start", "loads_for_ever", signal.SIGINT, {0}),
        ("reload", "loads_for_ever", signal.SIGTERM, {0}),
        # The signal may come just before the native call does.
        ("start", "loads_for_ever_in_native_code", signal.SIGINT, {0, -signal.SIGKILL}),
        ("reload", "loads_for_ever_in_native_code", signal.SIGTERM, {0, -signal.SIGKILL}),
    ],
)
def test_a_signal_stops_an_endless_load_quietly(serve_text, config, when, factory, stop, exit_codes):
    endless = f'[datasets.endless]\nfactory = "served:{factory}"'
    daemon = serve_text(endless if when == "start" else KEPT, wait=when == "reload")
    if when == "reload":
        hang_up(daemon, config, endless)
    wait_for_log(daemon, "The load has begun.")
    assert daemon.stop(stop) in exit_codes
    assert daemon.log.read_text().endswith("The load has begun.\n")


def test_a_stop_on_the_heels_of_a_hangup_does_not_wait_for_the_load(serve_text, config):
    daemon = serve_text(KEPT)
    hang_up(daemon, config, '[datasets.endless]\nfactory = "served:loads_for_ever"')
    assert daemon.stop() == 0


def test_a_signal_to_every_process_is_a_clean_stop(serve_text):
    daemon = serve_text(KEPT)
    children = descendants(pid=daemon.process.pid)
    daemon.process.terminate()
    for child in children:
        with suppress(psutil.NoSuchProcess):
            child.terminate()
    assert daemon.process.wait(30) == 0
    assert "ERROR" not in daemon.log.read_text()
    assert [path.name for path in daemon.address.iterdir()] == ["daemon.lock"]
