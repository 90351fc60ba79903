"""A daemon's address: a folder that holds its two sockets."""

import os
from pathlib import Path

from ringfeed_shared.errors import DaemonError

CONTROL_SOCKET = "control.sock"
MESSAGE_SOCKET = "messages.sock"

Address = str | os.PathLike[str]


def default_address() -> Path:
    # Not $TMPDIR or $XDG_RUNTIME_DIR, which differ between one user's shells, jobs and services.
    return Path(f"/tmp/ringfeed-{os.geteuid()}")


def resolve_address(address: Address | None) -> Path:
    return Path(address or os.environ.get("RINGFEED_ADDRESS") or default_address()).expanduser().absolute()


class Folder:
    """An open address. Paths go through its descriptor, so the 107-byte limit on socket paths never binds."""

    def __init__(self, address: Path) -> None:
        self.fd = os.open(address, os.O_PATH | os.O_DIRECTORY)
        status = os.fstat(self.fd)
        if address == default_address() and (status.st_uid != os.geteuid() or status.st_mode & 0o022):
            self.close()
            raise DaemonError(f"Another user can write to {address}. Remove it, or choose another address.")

    def path(self, name: str) -> str:
        return f"/proc/self/fd/{self.fd}/{name}"

    def close(self) -> None:
        if self.fd >= 0:
            os.close(self.fd)
            self.fd = -1
