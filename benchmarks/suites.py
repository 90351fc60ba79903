"""Each suite runs its trials and returns a table: a header, then rows."""

import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from contenders import IN_PROCESS, PREFETCHING, WORKERS
from launch import HERE, next_line, process, rates_together, trial
from limits import BARE_WORK
from workloads import HEADLINE, WIDE, WORKLOADS

REPEATS = 3  # For ringfeed and for the peer that came out best; the median counts.
INTERFACES = ("DataLoader", "connect", "DataLoader, torch", "connect, torch")
LIKELY_BEST = ("torch, batches as arrays", "SPDL, threads", "Grain, threads")
headline_rates = {}  # By workload and contender, for the chart and the table of limits.
# How many times the rate of the best prefetching peer, and of in-process torch, ringfeed aims at.
TARGETS = {
    "puzzles": (4, 4),
    "tabular": (15, 15),
    "tokens": (10, 1.3),
    "images": (2, 1),
    "augment": (2, 2),
    "jpeg": (1.15, 1.15),
}


def count(rate):
    if not rate:
        return "failed"
    unit, suffix = (1e6, "M") if rate >= 999_500 else (1e3, "k") if rate >= 9995 else (1, "")
    return f"{rate / unit:.3g}{suffix}" if suffix else f"{rate:,.0f}"


def duration(seconds):
    unit, suffix = (1, "s") if seconds >= 1 else (1e-3, "ms") if seconds >= 1e-3 else (1e-6, "µs")
    return f"{float(f'{seconds / unit:.3g}'):g} {suffix}"


def times(one, other):
    if not one or not other:
        return "-"
    return f"{one / other:,.0f}x" if one >= 10 * other else f"{one / other:.2f}x"


def rates(workload, contenders):
    return {contender: trial("rate", workload, contender) or 0 for contender in contenders}


def headline():
    yield (
        "Workload",
        *INTERFACES,
        "Best prefetching peer",
        "Ratio",
        "In-process torch",
        "Ratio",
        "Usual torch",
    )
    for workload in HEADLINE:
        first = rates(workload, [*INTERFACES, *PREFETCHING, *IN_PROCESS, "bare"])
        best = max(PREFETCHING, key=first.get)
        again = [rates(workload, [*INTERFACES[:2], best, *IN_PROCESS, "bare"]) for _ in range(REPEATS - 1)]
        found = {
            name: statistics.median([each[name] for each in (first, *again) if name in each])
            for name in first
        }
        ours, in_process = min(found["DataLoader"], found["connect"]), found[next(iter(IN_PROCESS))]
        headline_rates[workload] = found | {"ours": ours, "best": found[best], "in-process": in_process}
        yield (
            workload,
            *(count(found[name]) for name in INTERFACES),
            f"{count(found[best])} ({best})",
            times(ours, found[best]),
            count(in_process),
            times(ours, in_process),
            count(found["torch"]),
        )


def limits():
    yield (
        "Workload",
        "The work alone",
        "Its rate",
        "`connect`'s share of that",
        "Aim",
        "Rate that the aim takes",
    )
    if not headline_rates:
        list(headline())
    for workload, found in headline_rates.items():
        over_best, over_in_process = TARGETS[workload]
        aim = (
            f"{over_best}x every peer" if over_best == over_in_process else f"{over_best}x prefetching peers"
        )
        yield (
            workload,
            BARE_WORK[workload][0],
            count(found["bare"]),
            f"{found['connect'] / found['bare']:.0%}",
            aim,
            count(max(over_best * found["best"], over_in_process * found["in-process"])),
        )


def wide():
    usual_torch = f"torch, {WORKERS} workers"
    yield (
        "Workload",
        "DataLoader",
        "connect",
        "0 workers",
        "Best prefetching peer",
        "In-process torch",
        "Usual torch",
    )
    for workload in WIDE:
        found = rates(
            workload, [*INTERFACES[:2], "DataLoader, 0 workers", *LIKELY_BEST, *IN_PROCESS, usual_torch]
        )
        best, ours = max(LIKELY_BEST, key=found.get), found["DataLoader"]
        peers = (found[name] for name in (best, *IN_PROCESS, usual_torch))
        yield (
            workload,
            *map(count, list(found.values())[:3]),
            *(f"{count(p)} ({times(ours, p)})" for p in peers),
        )


def same_workers():
    yield "Workload", "Workers", "torch", "ringfeed.torch", "`DataLoader`, torch output"
    shapes = "batch 1", "4-byte rows, batch 4,096", "10 MB rows", "30 fields", "uneven costs", "Pad"
    cases = [
        (workload, workload, "") for workload in (*HEADLINE, *shapes, "100 rows, file", "100 rows, Python")
    ]
    for label, workload, suffix in (("TensorDataset", "tabular, in memory", ", TensorDataset"), *cases):
        for workers, native in ((WORKERS, "DataLoader, torch"), (0, "DataLoader, torch, 0 workers")):
            names = [f"{name}, {workers} workers{suffix}" for name in ("torch", "ringfeed.torch")]
            theirs, *ours = rates(workload, [*names, native]).values()
            yield label, workers, count(theirs), *(f"{count(each)} ({times(each, theirs)})" for each in ours)


def sharing():
    yield (
        "Workload",
        "Trainers",
        "connect, each",
        "Separate torch loaders",
        "TensorSocket",
        "Ratio to the better",
    )
    for workload, trainers, peer in (
        ("jpeg", 4, "torch"),
        ("jpeg", 16, "torch"),
        ("puzzles", 4, "torch, in-process"),
        ("puzzles", 16, "torch, in-process"),
    ):
        ours, theirs = (rates_together(workload, name, trainers) for name in ("connect", peer))
        socket = tensorsocket(workload, trainers) if (workload, trainers) == ("jpeg", 4) else None
        better = max(theirs or 0, socket or 0)
        yield (
            workload,
            trainers,
            count(ours),
            count(theirs),
            "-" if socket is None else count(socket),
            times(ours, better),
        )


def tensorsocket(workload, trainers):
    """In a network namespace with only loopback, which needs root."""
    code = f"import launch; print(launch.rates_together({workload!r}, 'TensorSocket', {trainers}) or 0)"
    command = [
        "unshare",
        "-n",
        "sh",
        "-c",
        'ip link set lo up && exec "$@"',
        "sh",
        sys.executable,
        "-c",
        code,
    ]
    return float(subprocess.run(command, cwd=HERE, stdout=subprocess.PIPE, text=True).stdout or 0)


def neighbour():
    yield "Workload", "Alone", "Beside a stopped trainer", "Ratio"
    for workload in ("puzzles", "jpeg"):
        pairs = [
            [rates_together(workload, "connect", 1, stop) for stop in (False, True)] for _ in range(REPEATS)
        ]
        alone, beside = map(statistics.median, zip(*pairs, strict=True))
        yield workload, count(alone), count(beside), times(beside, alone)


def latency():
    yield "Measure", "DataLoader", "connect", "Best peer", "Usual torch"
    for workload in ("puzzles", "tokens", "augment"):
        found = {
            name: trial("time_in_next", workload, name) for name in (*INTERFACES[:2], *LIKELY_BEST, "torch")
        }
        best = min(LIKELY_BEST, key=found.get)
        ours = (duration(found[name]) for name in INTERFACES[:2])
        yield (
            f"Time in `next()`, {workload}",
            *ours,
            f"{duration(found[best])} ({best})",
            duration(found["torch"]),
        )
    for workload in ("puzzles", "augment", "jpeg"):
        found = [
            trial("first_batch_and_drop", workload, n) for n in (*INTERFACES[:2], f"torch, {WORKERS} workers")
        ]
        for measure, (embedded, served, torch) in zip(
            ("First batch", "One batch and drop"), zip(*found, strict=True), strict=True
        ):
            yield f"{measure}, {workload}", duration(embedded), duration(served), "-", duration(torch)


def resume():
    yield "Samples", "connect", "DataLoader", "StatefulDataLoader", "Grain"
    for length in (20_000_000, 10**9):
        row = []
        for contender in ("connect", "embedded", "stateful", "grain"):
            with tempfile.TemporaryDirectory() as folder:
                env = {"RINGFEED_ADDRESS": folder, "LENGTH": str(length)}
                if contender == "stateful" and length > 10**8:
                    row.append("not run: its order alone takes 40 GB")
                    continue
                with (
                    process("-m", "ringfeed_server", "serve", "bench=resume:Counting", env=env),
                    process("resume.py", contender, length, env=env) as child,
                ):
                    row.append(duration(float(next_line(child))))
        yield f"{length:,}", *row


def scale():
    yield "Workload", "Rows", "Rate", "Private memory after 1 s", "After 10 s"
    for workload in ("puzzles, a tenth", "puzzles", "tabular", "tabular, tenfold"):
        memory = (f"{size / 2**20:.0f} MiB" for size in trial("private_memory", workload, "DataLoader"))
        yield (
            workload,
            f"{WORKLOADS[workload].length:,}",
            count(trial("rate", workload, "DataLoader")),
            *memory,
        )


def from_disk():
    contenders = "DataLoader", "torch, batches as arrays", "SPDL, threads", "torch, in-process"
    yield "puzzles, 1.3 GB", *contenders
    for case, limit in (("Cold in the page cache, first 3 s", None), ("Under a 1 GiB memory limit", 2**30)):
        row = []
        for contender in contenders:
            for path in WORKLOADS["puzzles"]().paths():
                with path.open("rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            with memory_group(limit) as prefix:
                row.append(
                    "needs root"
                    if prefix is None
                    else count(trial("cold_rate", "puzzles", contender, prefix))
                )
        yield case, *row


@contextmanager
def memory_group(limit):
    """A command prefix that runs a process in a new cgroup below this one, or None if none can be made."""
    if limit is None:
        yield ()
        return
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    parent, knob = (f"memory{own['memory']}", "limit_in_bytes") if "memory" in own else (f".{own['']}", "max")
    group = Path("/sys/fs/cgroup", parent, f"ringfeed-bench-{os.getpid()}")
    try:
        group.mkdir()
        (group / f"memory.{knob}").write_text(str(limit))
        prefix = "sh", "-c", 'echo $$ > "$0" && exec "$@"', str(group / "cgroup.procs")
    except OSError:
        prefix = None
    try:
        yield prefix
    finally:
        while group.exists() and (group / "cgroup.procs").read_text():
            os.sched_yield()
        if group.exists():
            group.rmdir()


SUITES = {
    each.__name__: each
    for each in (headline, limits, sharing, neighbour, latency, resume, same_workers, wide, scale, from_disk)
}
