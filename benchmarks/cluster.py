"""jpeg on local workers, on Ray workers and on Ray Data, and what a run and a trainer cost the event loop.

`python benchmarks/cluster.py`, as root: Ray runs in two network namespaces that have no route out. They share
this machine's cores, so every contender has the same ones, and pays for both ends of the network.
"""

import argparse
import statistics
import sys
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from time import perf_counter

import numpy as np

from ringfeed_server.sizing import RUN_SECONDS
from ringfeed_shared.limits import usable_cores
from trial import consume, endless, run_for
from workloads import Jpeg, Tabular

HERE = Path(__file__).parent.absolute()
sys.path += [str(HERE.parent / "tests"), str(HERE.parent / "tests/cluster")]
from hosts import RAY_ADDRESS, two_hosts, why_impossible  # noqa: E402

from support import descendants  # noqa: E402

CORES = usable_cores()
CROWD = 32
RAY_PLACES = {"on the daemon's node": (CORES, 0), "on another node": (0, CORES)}  # CPUs of north and south.
LOCAL = "local workers"
ALONE, SHARED = "small, 1 trainer", f"small, {CROWD} trainers that all read it"
SMALL_RUNS = {
    ALONE: [0],
    f"small, {CROWD} trainers with a stream each": range(CROWD),
    SHARED: [0] * CROWD,
}  # Seeds.


def warmed_up(batches, seconds):
    consume(islice(batches, 4))
    run_for(batches, seconds / 2)
    return batches


def ray_data_trial(compute, seconds):
    """In a process of its own on north. Blocks are one batch each, so that nothing is cut or joined."""
    import ray

    ray.init(RAY_ADDRESS, runtime_env={"env_vars": {"PYTHONPATH": str(HERE)}})
    ray.data.DataContext.get_current().enable_progress_bars = False

    class Decode:
        def __init__(self):
            self.workload = Jpeg()

        def __call__(self, batch):
            return dict(zip(("image", "label"), self.workload.fetch(batch["id"]), strict=True))

    blocks = int(CORES * seconds * 100)  # More than can be read in the time.
    ids = ray.data.range(blocks * Jpeg.batch_size, override_num_blocks=blocks)
    if compute == "actors":
        pool = ray.data.ActorPoolStrategy(size=CORES)
        images = ids.materialize().map_batches(Decode, batch_size=Jpeg.batch_size, compute=pool)
    else:
        images = ids.map_batches(Decode(), batch_size=Jpeg.batch_size)
    batches = warmed_up(iter(images.iter_batches(batch_size=None, prefetch_batches=2)), seconds)
    print("rate", run_for(batches, seconds), flush=True)


def ray_data_rate(host, compute, seconds):
    log = host.folder / f"ray-data-{compute}.log"
    if host.start(
        log, sys.executable, HERE / "cluster.py", "--ray-data", compute, "--seconds", seconds
    ).wait():
        raise RuntimeError(log.read_text())
    return next(float(line.split()[1]) for line in log.read_text().splitlines() if line.startswith("rate "))


@contextmanager
def serving(host, *options):
    sources = ("jpeg=workloads:Jpeg", "tabular=workloads:Tabular")
    options += ("--memory", "192MiB")  # Full by the end of the warm-up, so that slots are being reused.
    daemon = host.daemon(host.folder / "daemon", *sources, "--workers", CORES, *options, cwd=HERE)
    try:
        yield daemon.start()
    finally:
        daemon.stop()


@contextmanager
def loop_cost(daemon):
    """Gives a list that, after the block, holds seconds per run: the CPU of the loop's threads, and a worker's."""
    (loop,) = descendants("ringfeed-loop", daemon.process.pid)

    def totals():
        workers = daemon.status()["workers"]
        return np.array([sum(loop.cpu_times()[:2]), workers["busy_s"], workers["runs"]])

    result, before = [], totals()
    yield result
    *seconds, runs = totals() - before
    result += [each / runs for each in seconds]


def jpeg(daemon, seconds):
    """The rate, and the costs of a run."""
    with daemon.connect("jpeg", Jpeg.batch_size, shuffle=True, seed=0) as loader:
        batches = warmed_up(endless(loader), seconds)
        with loop_cost(daemon) as cost:
            rate = run_for(batches, seconds)
    return rate, cost


def small_runs(daemon, seeds, seconds):
    """The loop's cost per run of one small batch. Trainers with the same seed share each run."""
    with ExitStack() as stack:
        options = {"shuffle": True, "prefetch": CORES + 1}
        loaders = [stack.enter_context(daemon.connect("tabular", 32, seed=seed, **options)) for seed in seeds]
        steps = zip(*map(endless, loaders), strict=True)
        next(steps)
        with loop_cost(daemon) as cost:
            deadline = perf_counter() + seconds / 4
            while perf_counter() < deadline:
                next(steps)
    return cost


def one_round(rates, costs, seconds):
    def measure(host, name, *options):
        with serving(host, *options) as daemon:
            rate, costs_of_jpeg = jpeg(daemon, seconds)
            rates[f"ringfeed, {name}"].append(rate)
            costs[name, "jpeg (9.6 MB), 1 trainer"].append(costs_of_jpeg)
            for run, seeds in SMALL_RUNS.items():
                costs[name, run].append(small_runs(daemon, seeds, seconds))

    with two_hosts() as (north, _):
        measure(north, LOCAL)
    for place, cpus in RAY_PLACES.items():
        with two_hosts() as hosts:
            hosts[0].start_ray(cpus[0], store_bytes=2**31)
            if cpus[1]:
                hosts[1].start_ray(cpus[1], store_bytes=2**31)
            measure(hosts[0], f"Ray workers {place}", "--ray", RAY_ADDRESS)
            for compute in ("tasks", "actors"):
                rates[f"Ray Data, {compute} {place}"].append(ray_data_rate(hosts[0], compute, seconds))


def print_tables(rates, costs):
    local = statistics.median(rates[f"ringfeed, {LOCAL}"])
    print(f"| jpeg, {CORES} cores | Samples/s | Range | Of local workers |\n|---|---|---|---|")
    for name, values in rates.items():
        rate = statistics.median(values)
        print(f"| {name} | {rate:,.0f} | {min(values):,.0f}-{max(values):,.0f} | {rate / local:.0%} |")
    print("\n| Pool | Run | Loop CPU per run | A worker's time per run | Workers for one core of the loop |")
    print("|---|---|---|---|---|")
    medians = {key: np.median(values, axis=0) for key, values in costs.items()}
    for (pool, run), (loop, worker) in medians.items():
        worker = max(worker, RUN_SECONDS)  # Runs grow to this where prefetch allows.
        print(f"| {pool} | {run} | {loop * 1e3:.2f} ms | {worker * 1e3:.0f} ms | {worker / loop:.0f} |")
    further = (medians[LOCAL, SHARED][0] - medians[LOCAL, ALONE][0]) / (CROWD - 1)
    print(f"\nEach further trainer that reads a run costs the loop {further * 1e3:.2f} ms.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=6.0, help="of one measurement")
    parser.add_argument("--ray-data", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.ray_data:
        ray_data_trial(options.ray_data, options.seconds)
        return
    if reason := why_impossible():
        sys.exit(reason)
    Jpeg()[0], Tabular()[0]  # Write the data files.
    rates, costs = defaultdict(list), defaultdict(list)
    for _ in range(options.rounds):
        one_round(rates, costs, options.seconds)
    print_tables(rates, costs)


if __name__ == "__main__":
    main()
