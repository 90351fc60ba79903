"""Trainers of mixed speeds on one daemon, under random kills and stops: `soak.py [--seconds N] [--seed N]`.

Every batch is checked against a loader in the trainer's own process. The exit code is 0 if none was wrong,
nothing hung, and neither memory nor descriptors grew.
"""

import argparse
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, deque
from contextlib import suppress
from copy import deepcopy
from itertools import islice
from pathlib import Path

import numpy as np
import psutil

import ringfeed
import samples
from support import Daemon, assert_same, descendants, environment, private_bytes

DATASETS = ("table", "Noisy", "Collated", "InBatches", "wide_table")
TRAINERS = 6  # Trainer 0 is stopped but never killed, so that growth in a trainer shows.
HANG_SECONDS = 60
RESTARTS_UNTIL = 0.4  # After this share of the time the daemon lives on, so that growth in it shows.
WRONG = 3  # A trainer's exit code.


def train(address, counters, number, seed):
    chance, checked = random.Random(seed), np.memmap(counters, np.int64, "r+")
    datasets = {name: getattr(samples, name)() for name in DATASETS}
    kept = deque(maxlen=12)
    while True:
        name = chance.choice(DATASETS)
        options = {
            "batch_size": chance.choice([32, 50, 128]),
            "shuffle": True,
            "seed": chance.choice([0, 0, 1]),
        }
        options["shard"] = chance.choice([None, None, (1, 3)])
        extras = {"prefetch": chance.choice([None, None, 0, 7]), "readonly": chance.random() < 0.2}
        reference = ringfeed.DataLoader(datasets[name], num_workers=0, **options)
        with ringfeed.connect(
            name, address=address, connect_timeout=HANG_SECONDS, **extras, **options
        ) as loader:
            for _ in range(4):
                pause = chance.choice([0, 0, 0.001, 0.02])
                for batch, expected in islice(zip(loader.forever(), reference.forever(), strict=True), 40):
                    assert_same(batch, expected)
                    if chance.random() < 0.2:
                        kept.append((batch, deepcopy(expected)))
                    elif batch["id"].flags.writeable:
                        batch["id"].fill(-1)
                    checked[number] += 1
                    time.sleep(pause)
                check_kept(kept, in_a_child=chance.random() < 0.2)
                loader.load_state_dict(reference.state_dict())
                reference.load_state_dict(reference.state_dict())


def check_kept(kept, in_a_child):
    if in_a_child and not (child := os.fork()):
        try:
            check_kept(kept, in_a_child=False)
            for batch, _ in kept:
                with suppress(ValueError):
                    batch["id"].fill(-2)
            os._exit(0)
        finally:
            os._exit(WRONG)
    assert not in_a_child or os.waitpid(child, 0)[1] == 0
    for pair in kept:
        assert_same(*pair)


class Soak:
    def __init__(self, folder, seed):
        self.chance, self.counters = random.Random(seed), folder / "counters"
        self.checked = np.memmap(self.counters, np.int64, "w+", shape=TRAINERS)
        served = [f"{name}=samples:{name}" for name in DATASETS]
        self.daemon = Daemon(folder / "daemon", *served, "--workers", 2, "--memory", "256MiB").start()
        self.trainers = [self.start_trainer(number) for number in range(TRAINERS)]
        self.progress = [(0, time.monotonic())] * TRAINERS
        self.stopped, self.faults, self.problems, self.usage = {}, Counter(), Counter(), []

    def start_trainer(self, number):
        arguments = self.daemon.address, self.counters, number, self.chance.getrandbits(32)
        command = [
            sys.executable,
            "-W",
            "ignore::DeprecationWarning",
            __file__,
            "--train",
            *map(str, arguments),
        ]
        return psutil.Popen(command, env=environment(), stdin=subprocess.DEVNULL)

    def inject(self, may_restart):
        kinds = ["kill worker"] * 4 + [
            "kill trainer",
            "stop trainer",
            "stop trainer",
            "stop worker",
            "stop loop",
        ]
        kind = self.chance.choice(kinds + ["kill loop", "kill daemon", "terminate daemon"] * may_restart)
        action, victim = kind.split()
        if victim == "daemon":
            self.resume(everything=True)
            self.daemon.stop(signal.SIGKILL if action == "kill" else signal.SIGTERM)
            self.daemon.start()
        elif kind == "kill trainer":
            number = self.chance.randrange(1, TRAINERS)
            self.trainers[number].kill(), self.trainers[number].wait()
            self.trainers[number] = self.start_trainer(number)
        else:
            found = (
                self.trainers
                if victim == "trainer"
                else descendants(f"ringfeed-{victim}", self.daemon.process.pid)
            )
            try:
                process = self.chance.choice(found)
                process.kill() if action == "kill" else process.suspend()
            except (IndexError, psutil.NoSuchProcess):
                return
            if action == "stop":
                self.stopped[process] = time.monotonic() + self.chance.uniform(
                    0.1, 4 if victim == "trainer" else 0.5
                )
        self.faults[kind] += 1

    def resume(self, everything=False):
        for process in [
            each for each, until in self.stopped.items() if everything or until < time.monotonic()
        ]:
            del self.stopped[process]
            with suppress(psutil.NoSuchProcess):
                process.resume()

    def watch(self):
        now = time.monotonic()
        for number, trainer in enumerate(self.trainers):
            count, since = self.progress[number]
            if self.checked[number] != count:
                self.progress[number] = int(self.checked[number]), now
            elif trainer.poll() is not None or now - since > HANG_SECONDS:
                print(f"Trainer {number} makes no progress. Its exit code: {trainer.poll()}")
                self.problems[{None: "hangs", WRONG: "wrong batches"}.get(trainer.poll(), "errors")] += 1

    def measure(self, elapsed):
        def use(processes):
            return private_bytes(processes) / 2**20, sum(each.num_fds() for each in processes)

        pid = self.daemon.process.pid
        with suppress(psutil.Error, OSError):
            self.usage.append(
                (elapsed, *use([psutil.Process(pid), *descendants(pid=pid)]), *use(self.trainers[:1]))
            )

    def run(self, seconds, faults):
        """Until both the time is up and that many faults are in, and then until every trainer has moved again."""
        started, interval = time.monotonic(), seconds / faults
        while (elapsed := time.monotonic() - started) < seconds or self.faults.total() < faults:
            if self.problems:
                return
            if elapsed > self.faults.total() * interval:
                self.inject(may_restart=elapsed < RESTARTS_UNTIL * seconds)
            if elapsed > len(self.usage):
                self.measure(elapsed)
            self.resume(), self.watch()
            time.sleep(0.1)
        self.resume(everything=True)
        before = self.checked.copy()
        while not self.problems and (self.checked == before).any():
            self.watch()
            time.sleep(0.1)

    def report(self):
        print(f"Faults injected: {self.faults.total()} {dict(sorted(self.faults.items()))}")
        print(f"Batches checked: {self.checked.sum():,}")
        print(
            "Medians over each tenth of the time\n  seconds  daemon MiB  descriptors  trainer MiB  descriptors"
        )
        tenths = [part for part in np.array_split(self.usage, 10) if len(part)]
        medians = [[statistics.median(column) for column in part.T] for part in tenths]
        for row in medians:
            print("{:9.0f} {:11.0f} {:12.0f} {:12.0f} {:12.0f}".format(*row))
        if medians and medians[-1][0] > 120:  # A shorter run is all warm-up.
            middle, end = np.mean(medians[5:7], 0), np.mean(medians[8:], 0)
            self.problems["growth"] += int((end > 1.15 * middle + 20)[1:].sum())
        self.problems["errors"] += self.daemon.log.read_text().count("Traceback")
        print(
            ", ".join(
                f"{kind}: {self.problems[kind]}" for kind in ("wrong batches", "hangs", "errors", "growth")
            )
        )

    def close(self):
        self.resume(everything=True)
        for trainer in self.trainers:
            if trainer.poll() is None:
                trainer.kill(), trainer.wait()
        self.daemon.stop()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--faults", type=int, help="default: one a second")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--train", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.train:
        try:
            train(*arguments.train[:2], *map(int, arguments.train[2:]))
        except AssertionError:
            sys.excepthook(*sys.exc_info())
            return WRONG
    with tempfile.TemporaryDirectory() as folder:
        soak = Soak(Path(folder), arguments.seed)
        try:
            soak.run(arguments.seconds, arguments.faults or int(arguments.seconds))
        finally:
            soak.close()
        soak.report()
    return int(soak.problems.total() > 0)


if __name__ == "__main__":
    sys.exit(main())
