"""Runs frameworks in processes of their own, so that their threads never reach the one that pytest forks."""

import json
import socket
import subprocess
import sys
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import pytest

from support import environment

HERE = Path(__file__).parent


def needs(*modules):
    """As importorskip, without the import."""
    missing = [module for module in modules if find_spec(module) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def run_scripts(script, *arguments, cwd, variables=({},)):
    """One process for each set of variables, all at once. Returns what each printed."""
    quiet = {
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    logs = [cwd / f"output{number}.txt" for number in range(len(variables))]
    with ExitStack() as stack:
        processes = []
        for log, extra in zip(logs, variables, strict=True):
            command, output = (
                [sys.executable, script, *map(str, arguments)],
                stack.enter_context(log.open("w")),
            )
            env = environment(**quiet, **extra)
            processes.append(subprocess.Popen(command, cwd=cwd, env=env, stdout=output, stderr=output))
            stack.callback(processes[-1].wait)
            stack.callback(processes[-1].kill)
        codes = [process.wait(170) for process in processes]
    printed = [log.read_text() for log in logs]
    assert not any(codes), "\n".join(printed)
    return printed


def ranks(world):
    """The variables that torchrun would set."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": world, "LOCAL_WORLD_SIZE": world}
    return [{k: str(v) for k, v in {**shared, "RANK": r, "LOCAL_RANK": r}.items()} for r in range(world)]


def reports(script, *arguments, cwd, world=1, own_launcher=False):
    """Run a script of this folder, and return the JSON that each rank left in report<rank>.json."""
    variables = ranks(world) if world > 1 and not own_launcher else [{}]
    run_scripts(HERE / script, *arguments, cwd=cwd, variables=variables)
    return [json.loads((cwd / f"report{rank}.json").read_text()) for rank in range(world)]
