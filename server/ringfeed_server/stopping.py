"""Stops the daemon promptly while it opens datasets, which may take long and runs a user's code."""

import os
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ringfeed_server.processes import fork

STOP_SIGNALS = frozenset({signal.SIGTERM, signal.SIGINT})
_GRACE_SECONDS = 0.6  # For a Python handler, which cannot run during a long native call.


def exit_at_once(*_: object) -> None:
    """No exception, which the user's code could swallow. The kernel ends the children and frees the rest."""
    os._exit(0)


@contextmanager
def stoppable() -> Iterator[None]:
    """Within it, a stop signal ends the process. SIGHUP and SIGCHLD are put off until its end."""
    heard, wakeup = socket.socketpair()
    wakeup.setblocking(False)
    hangups: list[int] = []
    with heard, wakeup:
        watchdog = fork("ringfeed-watch", lambda: _kill_parent_if_deaf(heard), dies_with_parent=True)
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, {*STOP_SIGNALS, signal.SIGHUP})
        handlers = {number: signal.signal(number, exit_at_once) for number in STOP_SIGNALS}
        handlers[signal.SIGHUP] = signal.signal(signal.SIGHUP, lambda number, _: hangups.append(number))
        earlier_wakeup = signal.set_wakeup_fd(wakeup.fileno(), warn_on_full_buffer=False)
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        try:
            yield
        finally:
            signal.set_wakeup_fd(earlier_wakeup, warn_on_full_buffer=False)
            for number, handler in handlers.items():
                signal.signal(number, handler)
            os.kill(watchdog, signal.SIGKILL)
            os.waitpid(watchdog, 0)
            for put_off in {signal.SIGCHLD, *hangups}:
                signal.raise_signal(put_off)


def _kill_parent_if_deaf(heard: socket.socket) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A service manager sends it to every process.
    while STOP_SIGNALS.isdisjoint(heard.recv(4096)):
        pass
    time.sleep(_GRACE_SECONDS)
    os.kill(os.getppid(), signal.SIGKILL)
