"""Length-prefixed messages and file descriptors on a Unix stream socket.

ZeroMQ can neither pass a descriptor nor tell that a peer died. End-of-file here does, at once.
"""

import os
import socket
import struct
from array import array
from collections import deque
from collections.abc import Sequence
from typing import Any

from ringfeed_shared.codec import Codec
from ringfeed_shared.errors import ProtocolError

_LENGTH = struct.Struct("<Q")
_READ_BYTES = 64 * 1024
_ANCILLARY_BYTES = socket.CMSG_SPACE(8 * array("i").itemsize)
_TRUNCATED, _CLOSE_ON_EXEC = int(socket.MSG_CTRUNC), int(socket.MSG_CMSG_CLOEXEC)
_DONT_WAIT, _NO_SIGNAL = int(socket.MSG_DONTWAIT), int(socket.MSG_NOSIGNAL)


class Channel:
    def __init__(self, stream: socket.socket, codec: Codec, max_bytes: float = float("inf")) -> None:
        stream.setblocking(True)  # Whatever socket.setdefaulttimeout says.
        self.stream, self._codec, self._max_bytes = stream, codec, max_bytes
        self._buffer = bytearray()
        self.fds: deque[int] = deque()  # Received, in order, and not yet taken.

    def fileno(self) -> int:
        return self.stream.fileno()

    def send(self, message: tuple[Any, ...], fds: Sequence[int] = (), *, wait: bool = True) -> None:
        """Raises OSError if the peer is gone or, without `wait`, has stopped reading."""
        body = self._codec.encode(message)
        data = _LENGTH.pack(len(body)) + body
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", fds))] if fds else []
        flags = _NO_SIGNAL | (0 if wait else _DONT_WAIT)
        sent = self.stream.sendmsg([data], rights, flags)
        if sent < len(data):
            self.stream.sendall(memoryview(data)[sent:], flags)

    def receive(self, *, wait: bool = False) -> Any:
        """The next message, or None if there is none yet. Raises EOFError once the peer is gone."""
        while True:
            if len(self._buffer) >= _LENGTH.size:
                (length,) = _LENGTH.unpack_from(self._buffer)
                if length > self._max_bytes:
                    raise ProtocolError(
                        f"A message of {length:,} bytes is over the limit, {self._max_bytes:,}."
                    )
                end = _LENGTH.size + length
                if len(self._buffer) >= end:
                    body = bytes(self._buffer[_LENGTH.size : end])
                    del self._buffer[:end]
                    return self._codec.decode(body)
            try:
                self._read(wait)
            except BlockingIOError:
                return None

    def _read(self, wait: bool) -> None:
        try:
            data, ancillary, flags, _ = self.stream.recvmsg(
                _READ_BYTES, _ANCILLARY_BYTES, _CLOSE_ON_EXEC | (0 if wait else _DONT_WAIT)
            )
        except ConnectionResetError:
            raise EOFError from None
        for _, _, rights in ancillary:
            self.fds.extend(array("i", rights))
        if flags & _TRUNCATED:
            raise ProtocolError(
                "A file descriptor was lost: this process has too many open. Raise `ulimit -n`."
            )
        if not data:
            raise EOFError
        self._buffer += data

    def close(self) -> None:
        self.stream.close()
        while self.fds:
            os.close(self.fds.pop())
