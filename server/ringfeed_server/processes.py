"""Forking a process that runs one function, and nothing of its parent's."""

import ctypes
import gc
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from ringfeed_shared.memory import libc

_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_FROM_THE_TERMINAL = (signal.SIGINT, signal.SIGHUP)
_HANDLED = (*_FROM_THE_TERMINAL, signal.SIGTERM, signal.SIGCHLD)
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS")
_OPENBLAS_SETTERS = (
    "scipy_openblas_set_num_threads64_",
    "openblas_set_num_threads64_",
    "openblas_set_num_threads",
)


def fork(name: str, main: Callable[[], object], *, dies_with_parent: bool) -> int:
    """Run `main` in a child, and return its pid. `dies_with_parent` follows the calling thread."""
    parent = os.getpid()
    flush_output()
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED)  # Or Ctrl-C could unwind in the child.
    try:
        with warnings.catch_warnings():
            # Python and JAX warn of threads. Those are ours or JAX's, and the child touches neither.
            warnings.filterwarnings("ignore", message=r".*(multi-?threaded)")
            pid = os.fork()
        if pid == 0:
            _run_child(name, main, parent if dies_with_parent else None)
        return pid
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def _run_child(name: str, main: Callable[[], object], parent: int | None) -> None:
    code = 1
    try:
        if parent is not None:
            libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
            if os.getppid() != parent:
                return
        detach(name)
        main()
        code = 0
    except SystemExit as exit:
        code = exit.code if isinstance(exit.code, int) else 1
    except BaseException:
        traceback.print_exc()
    finally:
        flush_output()
        os._exit(code)


def detach(name: str) -> None:
    """Shed the parent's signal handlers, and never collect its garbage."""
    gc.freeze()
    libc.prctl(_PR_SET_NAME, name.encode())
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            # A handler that checkpoints on a signal to the whole job is for the trainer alone.
            signal.signal(number, signal.SIG_DFL if number in _HANDLED else signal.SIG_IGN)
    for number in _FROM_THE_TERMINAL:
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _HANDLED)


def renew_multiprocessing_objects() -> None:
    """As multiprocessing's own children do. Else a Manager's proxies would all talk on the parent's connection."""
    if util := sys.modules.get("multiprocessing.util"):
        util._finalizer_registry.clear()
        util._run_after_forkers()


def describe_exit(status: int) -> str:
    code = os.waitstatus_to_exitcode(status)
    if code >= 0:
        return f"exited with code {code}"
    hints: dict[int, str] = {
        signal.SIGBUS: " (was a mapped file truncated?)",
        signal.SIGKILL: " (out of memory?)",
    }
    name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
    return f"was killed by {name}{hints.get(-code, '')}"


def limit_compute_threads() -> None:
    """One thread for each library, here and in children, unless RINGFEED_WORKER_THREADS says otherwise."""
    threads = int(os.environ.get("RINGFEED_WORKER_THREADS", "1"))
    os.environ.update(dict.fromkeys((*_THREAD_VARIABLES, "OPENCV_FOR_THREADS_NUM"), str(threads)))
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(threads)
    if opencv := sys.modules.get("cv2"):
        opencv.setNumThreads(threads)
    numpy_library = ctypes.CDLL(np.linalg._umath_linalg.__file__)
    for setter in _OPENBLAS_SETTERS:
        with suppress(AttributeError):
            getattr(numpy_library, setter)(threads)
            break


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
