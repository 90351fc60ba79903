import json
import re
import signal
import socket
from collections import defaultdict
from contextlib import closing
from http.client import HTTPConnection
from itertools import islice

import psutil
import pytest
from commands import HERE, complaint, in_terminal, output, wait_for_log

import ringfeed
from support import descendants, start_python, wait_until

HOSTILE_NAME = 'a\x1b[2J\n"b"\u202e\x9b'
PLAIN_NAME = r'a\x1b[2J\n"b"\u202e\x9b'


def verdict_after(daemon, step, verdict):
    """Take steps until the daemon comes to that verdict."""
    wait_until(lambda: (step(), daemon.status()["verdict"] == verdict)[1], verdict, timeout=60)


def test_status_shows_each_trainer(serve, monkeypatch):
    daemon = serve("served:numbers", "--workers", 1, cwd=HERE)
    monkeypatch.setenv("RINGFEED_TRAINER", "alice")
    with daemon.connect("numbers", 10, shard=(1, 2)) as loader:
        loader.set_epoch(7)
        list(loader)
        wait_until(lambda: daemon.status()["trainers"][0]["samples"] == 50)
        text = output("status", "--address", daemon.address)
        (trainer,) = json.loads(output("status", "--json", RINGFEED_ADDRESS=str(daemon.address)))["trainers"]
    assert re.search(r"^numbers +100 +1$", text, re.MULTILINE)
    assert re.search(r"^alice 1/2 +numbers +7 +█{12} 100% ", text, re.MULTILINE)
    assert [trainer[key] for key in ("name", "epoch", "step", "steps", "rank")] == ["alice", 7, 5, 5, 1]


def test_the_verdict_follows_a_trainer_that_stops_hurrying(serve):
    daemon = serve("served:Costly", "--workers", 1, cwd=HERE)
    assert daemon.status()["verdict"] == "idle"
    with daemon.connect("Costly", 32) as loader:
        batches = iter(loader)
        verdict_after(daemon, lambda: list(islice(batches, 4)), "workers saturated")

        def step_once_more_is_ready():
            wait_until(lambda: loader.stats()["queue_depth"] > 1)
            next(batches)

        verdict_after(daemon, step_once_more_is_ready, "trainer-bound")


def test_the_verdict_blames_a_budget_that_cannot_bridge_two_trainers(serve):
    daemon = serve("served:Costly", "--workers", 1, "--memory", "16MiB", cwd=HERE)
    with daemon.connect("Costly", 8) as ahead, daemon.connect("Costly", 8):
        batches = iter(ahead)
        verdict_after(daemon, lambda: list(islice(batches, 8)), "budget too small to share")


def test_the_verdict_names_a_stuck_worker(serve):
    daemon = serve("served:Stuck", "--workers", 1, cwd=HERE)
    code = "import sys, ringfeed; list(ringfeed.connect('Stuck', address=sys.argv[1]))"
    with start_python(code, daemon.address) as trainer:
        try:
            wait_until(lambda: daemon.status()["verdict"] == "stalled")
            shown = output("status", "--address", daemon.address)
        finally:
            trainer.kill()
    assert f"stalled on pid {daemon.workers()[0].pid}" in shown


def test_status_fails_for_a_daemon_that_does_not_answer(serve):
    daemon = serve("served:numbers", cwd=HERE)
    descendants("ringfeed-loop", daemon.process.pid)[0].suspend()
    assert "No daemon answers" in complaint("status", "--address", daemon.address, "--timeout=0.2")


def test_watch_waits_for_a_daemon_and_restores_the_screen(serve, tmp_path):
    with in_terminal("status", "--watch", "--interval=0.05", "--address", tmp_path / "address") as terminal:
        terminal.read_until("No daemon answers")
        serve("served:numbers", address=tmp_path / "address", cwd=HERE, wait=False)
        terminal.read_until("DATASET")
        terminal.process.send_signal(signal.SIGINT)
        terminal.read_until("\x1b[?25h\x1b[?1049l")
        assert terminal.process.wait(30) == 0


@pytest.fixture
def scrape():
    parser = pytest.importorskip("prometheus_client.parser")

    def samples_of(daemon):
        wait_for_log(daemon, "Metrics are on")
        port = int(re.search(r"Metrics are on 127\.0\.0\.1 port (\d+)", daemon.log.read_text())[1])
        with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            connection.request("GET", "/metrics")
            text = connection.getresponse().read().decode()
        found = defaultdict(list)
        for family in parser.text_string_to_metric_families(text):
            for sample in family.samples:
                found[sample.name].append(sample)
        return found

    return samples_of


def listening(daemon):
    return {each.laddr.ip for each in psutil.Process(daemon.process.pid).net_connections("inet")}


def test_metrics_are_on_loopback_and_outlive_the_event_loop(serve, scrape):
    daemon = serve("served:numbers", "--metrics-port", 0, "--memory", "8MiB", cwd=HERE)
    assert listening(daemon) == {"127.0.0.1"}
    assert psutil.Process(daemon.process.pid).num_threads() == 1
    with daemon.connect("numbers", 10) as one, daemon.connect("numbers", 10):
        list(one)
        wait_until(lambda: any(each["samples"] == 100 for each in daemon.status()["trainers"]))
        metrics = scrape(daemon)
    assert [sample.value for sample in metrics["ringfeed_trainer_samples_total"]] == [100, 0]
    assert len({sample.labels["id"] for sample in metrics["ringfeed_trainer_samples_total"]}) == 2
    assert metrics["ringfeed_dataset_samples"][0][1:3] == ({"dataset": "numbers"}, 100)
    assert metrics["ringfeed_made_bytes_total"][0].value >= 800
    descendants("ringfeed-loop", daemon.process.pid)[0].kill()
    wait_for_log(daemon, "Starting another")
    assert scrape(daemon)["ringfeed_ring_budget_bytes"][0].value == 8 * 2**20


def test_no_port_is_open_unless_asked(serve):
    assert not listening(serve("served:numbers", cwd=HERE))


def test_a_metrics_port_in_use_is_refused_before_the_load(tmp_path, scrape):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = complaint("serve", "served:loads_for_ever", "--address", tmp_path, "--metrics-port", port)
    assert f"port {port}: Address already in use" in line


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_names_from_clients_stay_plain_text(serve, scrape, monkeypatch, log_format):
    daemon = serve("served:numbers", "--metrics-port", 0, "--log-format", log_format, cwd=HERE)
    monkeypatch.setenv("RINGFEED_TRAINER", HOSTILE_NAME)
    with pytest.raises(ringfeed.UnknownDatasetError):
        daemon.connect(HOSTILE_NAME)
    with daemon.connect("numbers"):
        assert scrape(daemon)["ringfeed_trainer_epoch"][0].labels["trainer"] == PLAIN_NAME
        shown = output("status", "--address", daemon.address)
        as_json = output("status", "--json", "--address", daemon.address)
    assert PLAIN_NAME in shown
    assert json.loads(as_json)["trainers"][0]["name"] == HOSTILE_NAME
    daemon.stop()
    log = daemon.log.read_text()
    assert (shown + as_json + log).replace("\n", "").isprintable()
    if log_format == "json":
        messages = [json.loads(line)["message"] for line in log.splitlines()]
        assert f"Trainer {HOSTILE_NAME!r} joined 'numbers'." in messages
    else:
        assert all(re.match(r"[-\d]+ [:\d]+ (INFO|WARNING) ", line) for line in log.splitlines())
