"""Helpers for tests that run real processes."""

import os
import re
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

import ringfeed
from ringfeed_shared.connection import fetch_status

TESTS = Path(__file__).parent
ROOT = TESTS.parent
RINGFEED = [sys.executable, "-m", "ringfeed_server"]
WAIT_SECONDS = float(os.environ.get("RINGFEED_TEST_WAIT", 60))


def wait_until(condition, what="the condition", timeout=WAIT_SECONDS):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Timed out waiting for {what}."
        time.sleep(0.005)
    return value


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def descendants(name=None, pid=None):
    """The live processes below `pid`, by name: ringfeed, ringfeed-loop or ringfeed-worker."""
    found = []
    for process in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if name in (None, process.name()) and is_running(process):
                found.append(process)
    return found


def private_bytes(processes):
    """Their anonymous memory, with pages that forks share counted once. Mapped files and slots are left out."""
    rollups = (Path(f"/proc/{process.pid}/smaps_rollup").read_text() for process in processes)
    return sum(int(size) * 1024 for rollup in rollups for size in re.findall(r"Pss_Anon:\s*(\d+)", rollup))


def environment(**extra):
    """For child processes, which can then import the modules in tests/."""
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(TESTS), os.environ.get("PYTHONPATH", "")]),
        **extra,
    }


def start_python(code, *arguments, **options):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, text=True, **{"env": environment(), **pipes, **options})


def run_python(code, *arguments, **options):
    """Run a script to its successful end, and return what it printed."""
    with start_python(code, *arguments, **options) as process:
        try:
            out, err = process.communicate(timeout=150)
        finally:
            process.kill()
    assert process.returncode == 0, err
    return out


def assert_same(actual, expected):
    """Batches, or lists of them, are equal in structure, dtypes and values."""
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_same(list(actual.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected)
        for one, other in zip(actual, expected, strict=True):
            assert_same(one, other)
    elif isinstance(expected, np.ndarray):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert actual.tobytes() == expected.tobytes(), f"{actual} != {expected}"
    else:
        assert actual == expected


class Daemon:
    """`ringfeed serve` in a process of its own. Its output goes to `self.log`."""

    def __init__(self, address, *arguments, env=None, cwd=None, prefix=()):
        self.address, self.arguments = Path(address), [str(argument) for argument in arguments]
        self.log = self.address.with_suffix(".log")
        self._options = {"env": environment(**(env or {})), "cwd": cwd}
        self.process, self._prefix = None, prefix

    def start(self, wait=True):
        with self.log.open("a") as log:
            command = [*self._prefix, *RINGFEED, "serve", *self.arguments, "--address", str(self.address)]
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **self._options
            )
        if wait:
            wait_until(self.answers, "the daemon to start", timeout=120)
        return self

    def answers(self):
        assert self.process.poll() is None, self.log.read_text()
        with suppress(ringfeed.DaemonError):
            return fetch_status(self.address, 1)

    def status(self):
        return fetch_status(self.address, 30)

    def connect(self, *arguments, **options):
        return ringfeed.connect(*arguments, address=self.address, **options)

    def workers(self):
        return descendants("ringfeed-worker", self.process.pid)

    def stop(self, with_signal=signal.SIGTERM):
        """Returns the exit code, once the daemon and all its children are gone."""
        if self.process is None or self.process.poll() is not None:
            return self.process and self.process.returncode
        children = descendants(pid=self.process.pid)
        self.process.send_signal(with_signal)
        try:
            code = self.process.wait(30)
        finally:
            self.process.kill()
        wait_until(lambda: not any(map(is_running, children)), "the daemon's children to exit")
        return code
