import gc
import os
import threading
from contextlib import suppress

import psutil
import pytest
from hypothesis import HealthCheck, settings

from support import Daemon, wait_until

settings.register_profile(
    "ringfeed", deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("ringfeed")

# Started once by Python or a framework, and kept by it for good.
_OTHERS_PROCESSES = ("multiprocessing.resource_tracker", "multiprocessing.forkserver")
_OTHERS_THREADS = ("zarr_io", "zarr_pool", "asyncio_", "tqdm_monitor", "QueueFeederThread")


def _resources():
    """Every child process, Python or ZeroMQ thread, descriptor, and mapped slot of this process."""
    found = set()
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if not any(name in " ".join(child.cmdline()) for name in _OTHERS_PROCESSES):
                found.add(("process", child.pid, child.name()))
    for thread in threading.enumerate():
        if not thread.name.startswith(_OTHERS_THREADS) and type(thread).__name__ != "TMonitor":
            found.add(("thread", thread.ident, thread.name))
    for task in os.listdir("/proc/self/task"):
        with suppress(OSError), open(f"/proc/self/task/{task}/comm") as comm:
            if (name := comm.read().strip()).startswith("ZMQ"):
                found.add(("thread", task, name))
    for fd in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            found.add(("descriptor", fd, os.readlink(f"/proc/self/fd/{fd}")))
    with open("/proc/self/maps") as maps:
        found.update(("mapping", line) for line in maps if "ringfeed-slot" in line)
    return found


@pytest.fixture(autouse=True)
def leaves_nothing_behind(request):
    """Fails a test that leaks. Under `framework_descriptors`, only ringfeed's own descriptors count."""
    before = _resources()
    yield
    lenient = request.node.get_closest_marker("framework_descriptors")

    def leaked():
        new = _resources() - before
        return {each for each in new if not lenient or each[0] != "descriptor" or "ringfeed" in each[2]}

    if leaked():
        gc.collect()
        with suppress(AssertionError):
            wait_until(lambda: not leaked(), timeout=3)
        assert not leaked()


def pytest_configure(config):
    config.addinivalue_line("markers", "framework_descriptors: a framework keeps descriptors of its own open")


@pytest.fixture
def serve(tmp_path, leaves_nothing_behind):
    """`serve("name=module:callable", "--workers", 2)` starts a daemon, which stops after the test."""
    daemons = []

    def start(*arguments, address=None, wait=True, **options):
        daemons.append(Daemon(address or tmp_path / f"daemon{len(daemons)}", *arguments, **options))
        return daemons[-1].start(wait)

    yield start
    for daemon in daemons:
        daemon.stop()
