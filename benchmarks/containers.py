"""Throughput from a sidecar container to a trainer container, against the same pair on the host.

    python benchmarks/containers.py [--seconds 3] [--rounds 5]

It builds the image with the engine that `docker` is set up for; BASE_IMAGE replaces the Dockerfile's default.
The image's Python may differ from the host's, so the pair is also measured within one container.
"""

import argparse
import json
import os
import secrets
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import ringfeed

HERE = Path(__file__).resolve().parent
BATCH_SIZES = {"puzzles": 768, "frames": 128}  # By the name of the function that makes the dataset.
PLACES = ("host", "one container", "two containers")


def puzzles() -> ringfeed.ArrayDataset:
    inputs, labels = np.random.default_rng(0).integers(11, size=(2, 1_000_000, 81), dtype=np.uint8)
    return ringfeed.ArrayDataset(inputs=inputs, labels=labels, dtype="int32")


def frames() -> ringfeed.ArrayDataset:
    return ringfeed.ArrayDataset(
        np.random.default_rng(0).integers(256, size=(2048, 224, 224, 3), dtype=np.uint8)
    )


def run(*command: object) -> str:
    return subprocess.run([*map(str, command)], stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


@contextmanager
def daemons(image: str, workload: str) -> Iterator[dict[str, list[str]]]:
    """Starts one on the host and one in a container. Yields the command that runs Python in each place."""
    serve = ["serve", f"bench=containers:{workload}", "--log-level=warning"]
    isolated = ["--rm", "--network=none", "--no-healthcheck", f"--volume={image}:/run/ringfeed"]
    with ExitStack() as stack:
        on_host = ["env", f"RINGFEED_ADDRESS={stack.enter_context(TemporaryDirectory())}", sys.executable]
        daemon = stack.enter_context(subprocess.Popen([*on_host, "-m", "ringfeed_server", *serve], cwd=HERE))
        stack.callback(daemon.terminate)
        datasets = [f"--volume={HERE}:/benchmarks:ro", "--workdir=/benchmarks"]
        sidecar = run("docker", "run", "--detach", *isolated, *datasets, image, *serve)
        stack.callback(run, "docker", "rm", "--force", sidecar)
        beside = ["docker", "run", *isolated, "--entrypoint=python", image]
        yield dict(zip(PLACES, (on_host, ["docker", "exec", sidecar, "python"], beside), strict=True))


def measure(image: str, workload: str, seconds: float, rounds: int) -> dict[str, list[float]]:
    """Samples a second. The places take turns, so that a change in the machine's load reaches them all."""
    rates: dict[str, list[float]] = {place: [] for place in PLACES}
    with daemons(image, workload) as pythons:
        for _ in range(rounds):
            for place, python in pythons.items():
                record = json.loads(
                    run(*python, "-P", "-m", "ringfeed._bench", BATCH_SIZES[workload], seconds)
                )
                rates[place].append(record["batches_per_second"] * BATCH_SIZES[workload])
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    image, root = f"ringfeed-bench-{secrets.token_hex(6)}", HERE.parent
    base = ["--build-arg", "BASE_IMAGE"] if os.environ.get("BASE_IMAGE") else []
    with ExitStack() as stack:
        run(
            "docker",
            "build",
            "--network=host",
            *base,
            "--file",
            root / "docker/Dockerfile",
            "--tag",
            image,
            root,
        )
        stack.callback(run, "docker", "image", "rm", image)
        stack.callback(run, "docker", "volume", "rm", run("docker", "volume", "create", image))
        print("| Workload | Place | Samples/s, median | Range | Against the host |\n|---|---|--:|--:|--:|")
        for workload in BATCH_SIZES:
            rates = measure(image, workload, arguments.seconds, arguments.rounds)
            for place, each in rates.items():
                median, host = statistics.median(each), statistics.median(rates["host"])
                spread = f"{min(each):,.0f} to {max(each):,.0f}"
                print(f"| {workload} | {place} | {median:,.0f} | {spread} | {median / host:.0%} |")


if __name__ == "__main__":
    main()
