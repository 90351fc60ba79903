"""A daemon and trainers that last as long as one `demo` or `bench`."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ringfeed_server.daemon import Daemon
from ringfeed_server.processes import fork
from ringfeed_server.settings import Settings
from ringfeed_server.supervisor import Hooks, Sources
from ringfeed_shared.errors import Error


@contextmanager
def temporary_daemon(sources: Sources, settings: Settings) -> Iterator[Path]:
    """Yields the address. Trainers wait for a daemon, so this does not."""
    with TemporaryDirectory(prefix="ringfeed-") as address:

        def serve() -> None:
            with Daemon(Path(address)) as daemon:
                daemon.serve(sources, settings, Hooks())

        pid = fork("ringfeed", serve, dies_with_parent=True)
        try:
            yield Path(address)
        finally:
            os.kill(pid, signal.SIGTERM)
            os.waitpid(pid, 0)


@contextmanager
def trainer(module: str, address: Path, *arguments: object) -> Iterator[Iterator[Any]]:
    """Runs a module of the client package, and yields the JSON objects that it prints."""
    command = [sys.executable, "-P", "-m", f"ringfeed.{module}", *map(str, arguments)]
    environment = {**os.environ, "RINGFEED_ADDRESS": str(address), "OPENBLAS_NUM_THREADS": "1"}
    # In a session of its own, so that Ctrl-C reaches only this process.
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=environment,
        start_new_session=True,
    ) as process:
        try:
            yield _records(process)
        finally:
            process.kill()


def _records(process: subprocess.Popen[str]) -> Iterator[Any]:
    assert process.stdout is not None
    complaint = ""
    for line in process.stdout:
        if line.startswith("{"):
            yield json.loads(line)
        else:
            complaint = line.strip()
    if process.wait():
        raise Error(f"The trainer failed: {complaint or f'exit code {process.returncode}'}")
