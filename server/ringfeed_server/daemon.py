"""Takes an address and serves datasets there until SIGTERM or Ctrl-C."""

import fcntl
import os
import socket
import stat
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from types import TracebackType

from ringfeed_server.door import bind_guarded
from ringfeed_server.settings import Settings
from ringfeed_server.supervisor import Hooks, Sources, Supervisor
from ringfeed_shared.address import CONTROL_SOCKET, MESSAGE_SOCKET, Folder
from ringfeed_shared.errors import DaemonError

_LOCK = "daemon.lock"


class Daemon:
    """Holds the address from the start, so that a second daemon is refused before it loads any data."""

    def __init__(self, address: Path, group: int | None = None) -> None:
        self._group = group
        with ExitStack() as stack:
            try:
                self._folder = _prepare_folder(address, group)
                stack.callback(self._folder.close)
                self._lock = os.open(self._folder.path(_LOCK), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
                stack.callback(os.close, self._lock)
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # A bind would steal a live address.
            except BlockingIOError:
                raise DaemonError(
                    f"Another daemon is serving at {address}. Choose another --address."
                ) from None
            except DaemonError:
                raise
            except OSError as error:
                raise DaemonError(f"Cannot serve at {address}: {error.strerror}.") from None
            self._remove_sockets(address)
            stack.callback(self._remove_sockets, address)
            self._resources = stack.pop_all()

    def serve(self, sources: Sources, settings: Settings, hooks: Hooks) -> None:
        with socket.socket(socket.AF_UNIX) as listener:
            path = self._folder.path(CONTROL_SOCKET)
            bind_guarded(path, self._group, lambda: listener.bind(path))
            listener.listen(socket.SOMAXCONN)
            settings = replace(settings, folder=self._folder, group=self._group)
            Supervisor(sources, settings, listener, replace(hooks, private_fds=[self._lock])).run()

    def _remove_sockets(self, address: Path) -> None:
        for name in (CONTROL_SOCKET, MESSAGE_SOCKET):
            with suppress(FileNotFoundError):
                path = self._folder.path(name)
                if not stat.S_ISSOCK(os.lstat(path).st_mode):
                    raise DaemonError(
                        f"{address / name} is not a socket. Move it, or choose another --address."
                    )
                os.unlink(path)

    def __enter__(self) -> "Daemon":
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._resources.close()


def _prepare_folder(address: Path, group: int | None) -> Folder:
    address.mkdir(0o700, parents=True, exist_ok=True)
    status = address.stat()
    if status.st_uid not in (os.geteuid(), 0):
        raise DaemonError(f"{address} belongs to another user. Choose another --address.")
    if group is not None and status.st_uid == os.geteuid() and not status.st_mode & stat.S_IXOTH:
        os.chown(address, -1, group)
        os.chmod(address, stat.S_IMODE(status.st_mode) | stat.S_IXGRP)
    return Folder(address)
