"""`ringfeed serve --ray` on a real cluster: north is the head and runs the daemon, south has two more CPUs."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import node_data
import numpy as np
import psutil
import pytest
from hosts import RAY_ADDRESS, two_hosts

import ringfeed
from ringfeed_server.scheduler import TRIES
from support import assert_same, is_running, wait_until

WORKERS = 3
CLASSES = {"noisy": "Noisy", "ragged": "Ragged", "gated": "Gated", "faulty": "Faulty"}
SOURCES = [
    "rows=node_data:rows",
    *(f"{name}=node_data:{kind}" for name, kind in CLASSES.items()),
    "cached=node_data:cached",
    "drawn=node_data:drawn_at_start",
]


class Cluster:
    """Starting anything here takes seconds, so tests share it, and each asks for the state that it needs."""

    def __init__(self, north, south):
        self.north, self.south, self.folder = north, south, north.folder
        self.daemon = None
        self._daemons = 0
        np.save(self.folder / "rows.npy", np.arange(500_000).reshape(-1, 50))
        for name in ("held", "local", "local-on-south"):
            (self.folder / name).mkdir()
        np.save(self.folder / "local/x.npy", np.arange(4))
        south.run("mount", "--bind", self.folder / "local-on-south", self.folder / "local")

    def ensure_nodes(self):
        for host, cpus in ((self.north, 1), (self.south, 2)):
            if not any(process.name() == "raylet" for process in host.processes()):
                host.start_ray(cpus)

    def new_daemon(self, *sources, host=None, address=RAY_ADDRESS, workers=WORKERS, **variables):
        self.stop_daemon()
        self._daemons += 1
        options = ("--ray", address, "--workers", workers)
        self.daemon = (host or self.north).daemon(
            self.folder / f"daemon{self._daemons}", *sources, *options, **variables
        )
        return self.daemon

    def stop_daemon(self):
        if self.daemon:
            self.daemon.stop()

    def refusal(self, *sources, **options):
        """The last line of a daemon that fails to start."""
        daemon = self.new_daemon(*sources, **options).start(wait=False)
        assert daemon.process.wait(150) == 1, daemon.log.read_text()
        assert "Traceback" not in daemon.log.read_text()
        return daemon.log.read_text().splitlines()[-1]

    def workers(self, host=None):
        labels = [label.split() for label in self.daemon.status()["workers"]["processes"]]
        return {int(pid) for _, pid, _, name in labels if host in (None, name)}

    def wait_for_workers(self, count=WORKERS):
        wait_until(lambda: len(self.workers()) == count, f"{count} workers", timeout=120)

    @contextmanager
    def gate(self):
        for path in (self.folder / "held").iterdir():
            path.unlink()
        (self.folder / "gate").touch()
        try:
            yield
        finally:
            (self.folder / "gate").unlink()

    def held(self):
        return {int(path.name) for path in (self.folder / "held").iterdir()}

    def read_gated_epoch(self, interrupt):
        """Checks an epoch, in the middle of which `interrupt()` is called while south is making a run."""
        with self.daemon.connect("gated", 4, seed=3) as loader, ThreadPoolExecutor() as threads:
            with self.gate():
                epoch = threads.submit(list, loader)
                wait_until(self.held, "south to start a run")
                interrupt()
            assert_same(epoch.result(), in_process(node_data.Noisy(), batch_size=4, seed=3))


def in_process(dataset, **options):
    with ringfeed.DataLoader(dataset, num_workers=0, **options) as loader:
        return list(loader)


@pytest.fixture(scope="module")
def machines():
    with two_hosts() as hosts:
        cluster = Cluster(*hosts)
        yield cluster
        cluster.stop_daemon()


@pytest.fixture(autouse=True)
def leaves_nothing_behind():
    """Turns the audit off: the cluster's processes outlive each test, and end with their hosts."""


@pytest.fixture
def cluster(machines):
    machines.ensure_nodes()
    return machines


@pytest.fixture
def served(cluster):
    daemon = cluster.daemon
    if not (daemon and daemon.process.poll() is None and SOURCES[0] in daemon.arguments):
        cluster.new_daemon(*SOURCES).start()
    wait_until(lambda: not cluster.daemon.status()["workers"]["busy"], "the last test's runs to end")
    cluster.wait_for_workers()
    return cluster.daemon


def test_the_workers_are_on_both_nodes_and_none_is_local(cluster, served):
    assert (len(cluster.workers("north")), len(cluster.workers("south"))) == (1, 2)
    assert cluster.workers("south") <= {process.pid for process in cluster.south.processes()}
    assert served.workers() == []
    assert psutil.Process(served.process.pid).num_threads() == 1


@pytest.mark.parametrize(
    ("name", "make", "options"),
    [
        ("rows", ringfeed.NpyDataset, {"batch_size": 96}),
        ("rows", ringfeed.NpyDataset, {"batch_size": 96, "weights": np.arange(10_000)}),
        ("noisy", lambda _: node_data.Noisy(), {"batch_size": 7, "shard": (1, 3)}),
        ("ragged", lambda _: node_data.Ragged(), {"batch_size": 4, "collate_fn": ringfeed.Pad()}),
        ("ragged", lambda _: node_data.Ragged(), {"max_tokens": 500_000, "collate_fn": ringfeed.Pad()}),
        ("cached", lambda _: node_data.cached(), {"batch_size": 8}),
    ],
)
def test_trainers_get_the_bytes_that_local_workers_make(cluster, served, name, make, options):
    options = {"shuffle": True, "seed": 5, **options}
    dataset = make(cluster.folder / "rows.npy")
    with served.connect(name, **options) as remote, ringfeed.DataLoader(dataset, **options) as local:
        for _ in range(2):
            assert_same(list(remote), list(local))


def test_every_node_has_the_daemons_own_draw_of_a_random_dataset(served):
    with (
        served.connect("drawn", 10, prefetch=4) as one,
        served.connect("drawn", 10, seed=1, prefetch=4) as other,
    ):
        assert_same(list(one), list(other))


def test_a_sample_that_crashes_or_raises_is_named_and_the_epoch_goes_on(served):
    expected = in_process(node_data.Noisy(), batch_size=10, seed=0)
    with served.connect("faulty", 10) as loader:
        batches = iter(loader)
        assert_same(next(batches), expected[0])
        with pytest.raises(ringfeed.WorkerCrashedError, match=r"SIGSEGV.*sample 13\b"):
            next(batches)
        with pytest.raises(KeyError, match=r"sample 27\b"):
            next(batches)
        assert_same(list(batches), expected[3:])


def test_the_loss_of_a_worker_loses_nothing_and_it_is_replaced(cluster, served):
    def kill_a_busy_worker():
        victim = min(cluster.held())
        os.kill(victim, signal.SIGKILL)
        wait_until(lambda: victim not in cluster.workers())

    deaths = served.status()["workers"]["deaths"]
    cluster.read_gated_epoch(kill_a_busy_worker)
    assert served.status()["workers"]["deaths"] == deaths + 1
    cluster.wait_for_workers()


def test_a_worker_stuck_on_a_run_that_nobody_wants_is_replaced(cluster, served):
    with cluster.gate():
        with served.connect("gated", 4, timeout=0.01) as loader:
            batches = iter(loader)

            def south_is_stuck():
                with suppress(ringfeed.BatchTimeoutError):
                    next(batches)
                return cluster.held()

            stuck = psutil.Process(min(wait_until(south_is_stuck)))
        wait_until(lambda: not is_running(stuck), "the stuck worker to be killed")
        wait_until(lambda: not served.status()["workers"]["busy"])
    cluster.wait_for_workers()


def test_a_reload_is_refused_and_service_goes_on(served):
    served.process.send_signal(signal.SIGHUP)
    wait_until(lambda: "cannot reload" in served.log.read_text())
    with served.connect("noisy", 50) as loader:
        assert_same(list(loader), in_process(node_data.Noisy(), batch_size=50, seed=0))


def test_the_loss_of_a_node_loses_nothing_and_a_new_node_is_used(cluster, served):
    cluster.read_gated_epoch(cluster.south.crash)
    cluster.wait_for_workers(1)
    cluster.ensure_nodes()
    cluster.wait_for_workers()


def test_actors_die_with_a_killed_daemon(cluster, served):
    actors = list(map(psutil.Process, cluster.workers()))
    served.stop(signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, actors)), "the actors to die", timeout=120)


@pytest.mark.parametrize("source", ["x=node_data:local_file", "x=node_data:FromFiles"])
@pytest.mark.parametrize(("on_south", "words"), [(None, "cannot open"), ([0, 1, 2, 9], "differs on")])
def test_a_node_that_lacks_the_data_or_has_other_data_stops_the_daemon(cluster, source, on_south, words):
    path = cluster.folder / "local-on-south/x.npy"
    path.unlink(missing_ok=True)
    if on_south:
        np.save(path, np.array(on_south))
    message = cluster.refusal(source)
    assert all(part in message for part in (words, "node south", "'x'", "same paths")), message


def test_a_dataset_that_cannot_be_pickled_is_refused(cluster):
    assert "'x' cannot be pickled for Ray: TypeError" in cluster.refusal("x=node_data:Unpicklable")


@pytest.mark.parametrize(
    ("address", "words"),
    [("127.0.0.1:9", "Cannot reach the Ray cluster at 127.0.0.1:9"), ("local", "--ray takes the HOST:PORT")],
)
def test_a_cluster_that_is_not_there_is_an_error(machines, address, words):
    assert words in machines.refusal("rows=node_data:rows", address=address)


def test_a_daemon_on_a_machine_that_has_not_joined_the_cluster_is_told_to_join(cluster):
    cluster.stop_daemon()
    cluster.south.crash()
    cluster.south.run("mount", "-t", "tmpfs", "empty", cluster.folder / "ray")  # Hide north's sockets.
    try:
        message = cluster.refusal("rows=node_data:rows", host=cluster.south)
    finally:
        cluster.south.run("umount", cluster.folder / "ray")
    assert "Cannot reach the Ray cluster" in message
    assert "ray start --address" in message


@pytest.fixture
def workerless_head(machines):
    machines.stop_daemon()
    for host in (machines.south, machines.north):
        host.crash()
    machines.north.start_ray(0)
    yield machines
    machines.stop_daemon()
    for host in (machines.south, machines.north):
        host.crash()


def test_a_run_does_not_use_up_its_tries_on_the_idle_workers_of_a_dead_node(workerless_head):
    south = workerless_head.south
    south.start_ray(TRIES)
    daemon = workerless_head.new_daemon("noisy=node_data:Noisy", workers=TRIES).start()
    with daemon.connect("noisy", 50, prefetch=0) as loader, ThreadPoolExecutor() as threads:
        south.crash()
        epoch = threads.submit(list, loader)
        south.start_ray(1)
        assert_same(epoch.result(), in_process(node_data.Noisy(), batch_size=50, seed=0))


def test_trainers_are_told_when_no_worker_is_left(workerless_head):
    workerless_head.south.start_ray(1)
    daemon = workerless_head.new_daemon("noisy=node_data:Noisy", workers=1, RINGFEED_RAY_TIMEOUT="20").start()
    with daemon.connect("noisy", 10, prefetch=0) as loader:
        workerless_head.south.crash()
        with pytest.raises(ringfeed.DaemonError, match="gave no worker for 20 s"):
            list(loader)
    assert daemon.process.wait(30) == 1
