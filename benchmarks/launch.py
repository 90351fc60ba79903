"""Starts trials, and the daemons and producers that they read from."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from contenders import WORKERS

HERE = Path(__file__).resolve().parent
PATIENCE_SECONDS = 90


@contextmanager
def process(*arguments, env=None, prefix=()):
    """A Python process that is killed at the end, with everything that it started."""
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(
            [*prefix, sys.executable, *map(str, arguments)],
            cwd=HERE,
            env={**os.environ, **(env or {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            start_new_session=True,
        ) as child,
    ):
        child.errors = errors
        try:
            yield child
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGTERM)
                with suppress(subprocess.TimeoutExpired):
                    child.wait(5)
                os.killpg(child.pid, signal.SIGKILL)


def next_line(child):
    """None if the child fails or stalls."""

    def stalled(*_):
        raise TimeoutError

    signal.signal(signal.SIGALRM, stalled)
    signal.alarm(PATIENCE_SECONDS)
    try:
        if line := child.stdout.readline():
            return line
    except TimeoutError:
        pass
    finally:
        signal.alarm(0)
    child.errors.seek(0)
    print(f"{child.args[-3:]} gave no result:\n{child.errors.read()[-1500:]}", file=sys.stderr)
    return None


@contextmanager
def source_for(workload, contender, prefix=(), trainers=1):
    """Whatever the contender's trainers connect to. Yields their environment."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        env = {"RINGFEED_ADDRESS": folder, "WORKLOAD": workload}
        if contender.startswith("connect"):
            serve = "-m", "ringfeed_server", "serve", "bench=workloads:served", "--workers", WORKERS
            stack.enter_context(process(*serve, env=env, prefix=prefix))
        elif contender == "TensorSocket":
            stack.enter_context(process("tensorsocket_producer.py", workload, trainers))
        yield env


def trial(measure, workload, contender, prefix=()):
    with (
        source_for(workload, contender, prefix) as env,
        process("trial.py", measure, workload, contender, env=env, prefix=prefix) as child,
    ):
        result = json.loads(next_line(child) or "null")
    print(f"{measure} | {workload} | {contender}: {result}", file=sys.stderr)
    return result


def rates_together(workload, contender, trainers, stop_one=False):
    """The rate of each of several trainers that start at once. With `stop_one`, one more sits under SIGSTOP."""
    with source_for(workload, contender, trainers=trainers) as env, ExitStack() as stack:
        command = "trial.py", "rate_together", workload, contender
        children = [stack.enter_context(process(*command, env=env)) for _ in range(trainers + stop_one)]
        if not all(map(next_line, children)):
            return None
        if stop_one:
            children.pop().send_signal(signal.SIGSTOP)
        for child in children:
            print(file=child.stdin, flush=True)
        rates = list(map(json.loads, takewhile(bool, map(next_line, children))))
        if len(rates) < trainers:
            return None
    print(f"{trainers} together | {workload} | {contender}: {rates}", file=sys.stderr)
    return sum(rates) / trainers
