import json
import os

import numpy as np
import pytest
from sidecars import docker, output_of, state

import ringfeed
from support import ROOT, wait_until

pytestmark = pytest.mark.timeout(600)  # The first test builds the image.

NUMBERS, FRAMES = "numbers=sidecar_datasets:numbers", "frames=sidecar_datasets:Frames"
READ_FRAMES = """
    import shutil, ringfeed
    assert shutil.disk_usage("/dev/shm").total == 64 * 2**20
    seen = []
    for images, indices in ringfeed.connect("frames", 128, shuffle=True, seed=0):
        assert images.nbytes > 19e6
        assert (images == (indices % 251).astype("u1")[:, None, None, None]).all()
        seen += indices.tolist()
    print(sorted(seen) == list(range(128 * 40)))
"""


def status_of(sidecar):
    def answer():
        assert state(sidecar)["Running"], docker("logs", sidecar).stderr
        return docker("exec", sidecar, "ringfeed", "status", "--json", check=False).stdout

    return json.loads(wait_until(answer, "the sidecar to serve", timeout=120))


def test_large_batches_need_no_shm_size(containers):
    containers.sidecar(FRAMES)
    for trainer in [containers.trainer(READ_FRAMES) for _ in range(2)]:
        assert output_of(trainer) == "True\n"


def test_the_daemon_fits_a_memory_limit(containers):
    sidecar = containers.sidecar(FRAMES, options=["--memory=256m", "--memory-swap=256m"])
    assert output_of(containers.trainer(READ_FRAMES)) == "True\n"
    status = status_of(sidecar)
    assert 64 * 2**20 < status["ring"]["budget"] <= 128 * 2**20
    assert status["workers"]["deaths"] == 0
    assert not state(sidecar)["OOMKilled"]


def test_only_the_granted_group_may_connect(containers):
    status_of(containers.sidecar(NUMBERS))
    code = "import ringfeed; print(len(list(ringfeed.connect('numbers', 100))))"
    assert output_of(containers.trainer(code)) == "10\n"
    _, complaint = containers.trainer(code, in_group=False).communicate(timeout=120)
    assert "DaemonError: This user may not use the daemon at /run/ringfeed" in complaint
    assert "--group" in complaint


def test_a_trainer_waits_for_the_sidecar_and_outlives_its_death(containers):
    trainer = containers.trainer("""
        import ringfeed
        try:
            ringfeed.connect("numbers", connect_timeout=0)
        except ringfeed.DaemonError:
            print("nobody there")
        loader = ringfeed.connect("numbers", 10, shuffle=True, seed=3, prefetch=2, connect_timeout=120)
        seen = []
        for (batch,) in loader:
            seen += batch.tolist()
            if len(seen) == 300:
                input("mid-epoch\\n")
        print(seen)
    """)
    assert trainer.stdout.readline() == "nobody there\n"
    sidecar = containers.sidecar(NUMBERS)
    assert trainer.stdout.readline() == "mid-epoch\n"
    docker("kill", sidecar)
    docker("wait", sidecar)
    print(file=trainer.stdin, flush=True)
    docker("start", sidecar)
    dataset = ringfeed.ArrayDataset(np.arange(1000))
    with ringfeed.DataLoader(dataset, 1000, shuffle=True, seed=3, num_workers=0) as reference:
        assert json.loads(output_of(trainer)) == reference.peek()[0].tolist()


def test_the_sidecar_is_unprivileged_healthy_and_stops_in_time(containers):
    sidecar = containers.sidecar(FRAMES, options=["--health-interval=1s"])
    trainer = containers.trainer("""
        import ringfeed
        for step, _ in enumerate(ringfeed.connect("frames", 128).forever()):
            if not step:
                print("reading")
    """)
    assert trainer.stdout.readline() == "reading\n"
    wait_until(lambda: state(sidecar)["Health"]["Status"] == "healthy", "the health check", timeout=120)
    assert docker("exec", sidecar, "id", "-u").stdout == "10001\n"
    docker("stop", "-t", 2, sidecar)  # After two seconds the engine would kill it, with exit code 137.
    assert state(sidecar)["ExitCode"] == 0
    assert "Traceback" not in docker("logs", sidecar).stderr


def test_the_sidecar_stops_in_time_while_it_loads(containers):
    sidecar = containers.sidecar("never=signal:pause")
    processes = ["top", sidecar, "-o", "pid,comm"]
    wait_until(lambda: "ringfeed-watch" in docker(*processes).stdout, "the load to begin", timeout=120)
    docker("stop", "-t", 2, sidecar)
    assert state(sidecar)["ExitCode"] == 0


def test_the_compose_file_trains_two_models(image):
    def compose(*arguments):
        project = ["--file", ROOT / "docker/compose.yaml", "--project-name", image]
        return docker("compose", *project, *arguments, env={**os.environ, "RINGFEED_IMAGE": image}).stdout

    try:
        compose("up", "--detach", "--no-build")
        for trainer in ("trainer-a", "trainer-b"):
            container = compose("ps", "--all", "--quiet", trainer).strip()
            assert docker("wait", container).stdout == "0\n", docker("logs", container).stderr
            assert docker("logs", container).stdout.endswith("epoch 2: 100,000 samples, slope 3.0\n")
    finally:
        compose("down", "--volumes")
