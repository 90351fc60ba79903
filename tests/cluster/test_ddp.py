"""examples/ddp.py under a real torchrun, on two nodes that each have a daemon."""

import json
import sys
from collections import defaultdict
from pathlib import Path

import pytest
from hosts import two_hosts

from support import wait_until

SCRIPT = Path(__file__).with_name("traced_ddp.py")
SAMPLES = 2003


class Job:
    def __init__(self, folder):
        self.checkpoint, self.folder = folder / "checkpoint.pt", folder

    def serve(self, sources):
        daemons = [
            host.daemon(self.folder / host.name, f"points=traced_ddp:{source}", "--workers", 1).start(
                wait=False
            )
            for host, source in sources.items()
        ]
        for daemon in daemons:
            wait_until(daemon.answers, "the daemon to start", timeout=120)
        return daemons

    def start(self, name, hosts, ranks_each, *arguments, **variables):
        self.trace, self.log = self.folder / name, self.folder / f"{name}.log"
        self.trace.mkdir()
        return [
            host.start(
                self.log,
                *(sys.executable, "-m", "torch.distributed.run", f"--nnodes={len(hosts)}"),
                *(f"--nproc-per-node={ranks_each}", f"--node-rank={node}", f"--master-addr={hosts[0].ip}"),
                *(SCRIPT, self.checkpoint, *arguments),
                RINGFEED_ADDRESS=str(self.folder / host.name),
                TRACE=str(self.trace),
                **variables,
            )
            for node, host in enumerate(hosts)
        ]

    def steps(self):
        return [json.loads(path.read_text()) for path in self.trace.glob("*.json")]


@pytest.fixture
def nodes(leaves_nothing_behind):
    with two_hosts() as hosts:
        yield hosts


def test_a_job_killed_on_two_nodes_resumes_on_one_with_each_sample_once_an_epoch(nodes, tmp_path):
    north, south = nodes
    job = Job(tmp_path)
    daemons = job.serve({north: "points", south: "points"})
    launchers = job.start("first", nodes, 2, FREEZE_AT="23")  # 16 steps an epoch, and a checkpoint every 10.

    def all_ranks_froze():
        assert all(launcher.poll() is None for launcher in launchers), job.log.read_text()
        return len(list(job.trace.glob("23-*.json"))) == 4

    wait_until(all_ranks_froze, "step 23", timeout=150)
    ranks = [sorted(trainer["rank"] for trainer in daemon.status()["trainers"]) for daemon in daemons]
    assert ranks == [[0, 1], [2, 3]]
    for host in nodes:
        host.crash()
    for daemon in daemons:
        daemon.stop()
    saved = [each for each in job.steps() if each[1] <= 20]  # What the later ones taught died with the job.

    (daemon,) = job.serve({south: "points"})
    (launcher,) = job.start("second", [south], 3, "--batch-size=20")
    assert launcher.wait(150) == 0, job.log.read_text()
    daemon.stop()

    seen = defaultdict(list)
    for epoch, _, ids in saved + job.steps():
        seen[epoch] += ids
    assert {epoch for epoch, _, _ in saved} & {epoch for epoch, _, _ in job.steps()} == {1}
    assert [sorted(seen[epoch]) for epoch in sorted(seen)] == [list(range(SAMPLES))] * 3
    assert "loss 0.0000" in job.log.read_text()


def test_nodes_that_hold_different_data_fail_before_the_first_step(nodes, tmp_path):
    north, south = nodes
    job = Job(tmp_path)
    daemons = job.serve({north: "points", south: "other_points"})
    fingerprints = [daemon.status()["datasets"][0]["fingerprint"] for daemon in daemons]
    assert all(launcher.wait(150) != 0 for launcher in job.start("job", nodes, 1))
    for daemon in daemons:
        daemon.stop()
    (message,) = {line for line in job.log.read_text().splitlines() if "differ in their data" in line}
    assert all(part in message for part in ("ShardingError", "on north", "on south", *fingerprints))
    assert not job.steps()
