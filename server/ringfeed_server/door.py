"""The producer's two sockets to its trainers: ZeroMQ for messages, a Unix socket for descriptors and deaths."""

import logging
import os
import secrets
import socket
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import zmq

from ringfeed_server.reactor import Reactor
from ringfeed_server.settings import Settings
from ringfeed_shared.address import MESSAGE_SOCKET
from ringfeed_shared.channel import Channel
from ringfeed_shared.connection import is_readable
from ringfeed_shared.errors import DaemonError, Error, ProtocolError
from ringfeed_shared.protocol import CODEC, MAX_MESSAGE_BYTES, Descriptor, Greeting, Refused, Report

log = logging.getLogger("ringfeed")

MAX_CONNECTIONS = 1024
_CUT_OFF_BYTES = 256 * MAX_MESSAGE_BYTES  # ZeroMQ drops these unread, and can give the sender no reason.
_MESSAGES_PER_TURN = 256  # So that a flood from one trainer cannot keep the loop from the workers.
_CREDENTIALS = struct.Struct("3i")
_DONT_WAIT, _MORE = int(zmq.DONTWAIT), int(zmq.SNDMORE)


@dataclass(eq=False)
class Peer:
    id: bytes
    channel: Channel
    name: str = ""
    dataset: str = ""  # Its key in the catalog.
    table: str = ""
    report: Report = field(default_factory=Report)
    closed_slots: list[int] = field(default_factory=list)


class Door:
    def __init__(
        self,
        settings: Settings,
        reactor: Reactor,
        on_message: Callable[[Peer, Any], None],
        on_gone: Callable[[Peer], None],
    ) -> None:
        self._reactor, self._on_message, self._on_gone = reactor, on_message, on_gone
        self._private = settings.folder is None
        self.peers: dict[bytes, Peer] = {}
        self._refusal: Exception | None = None
        self._router: zmq.Socket[bytes] = zmq.Context().socket(zmq.ROUTER)
        self._router.setsockopt(zmq.LINGER, 0)
        self._router.setsockopt(zmq.ROUTER_MANDATORY, 1)  # Or a full queue loses messages silently.
        if settings.folder is None:
            # An abstract name leaves no file behind. Only holders of a routing id that we gave out are heard.
            self._endpoint = f"ipc://@ringfeed-{secrets.token_hex(12)}"
            self._router.bind(self._endpoint)
        else:
            self._endpoint = ""
            self._router.setsockopt(zmq.MAXMSGSIZE, _CUT_OFF_BYTES)
            path = settings.folder.path(MESSAGE_SOCKET)
            bind_guarded(path, settings.group, lambda: self._router.bind(f"ipc://{path}"))
        # ZeroMQ's descriptor signals changes, not messages: `has_message` must be asked before every wait.
        reactor.watch(self._router.fileno(), lambda: None)

    def open(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        self._reactor.watch(listener.fileno(), partial(self._accept, listener))

    def has_message(self) -> bool:
        return is_readable(self._router)

    def receive(self) -> None:
        for _ in range(_MESSAGES_PER_TURN):
            if not self.has_message():
                return
            identity, *frames = self._router.recv_multipart(_DONT_WAIT)
            if peer := self.peers.get(identity):
                try:
                    self._on_message(peer, self._decode(frames))
                except Error as error:
                    self.drop(peer, error)

    def _decode(self, frames: list[bytes]) -> Any:
        size = sum(map(len, frames))
        if size > MAX_MESSAGE_BYTES and not self._private:
            raise ProtocolError(f"A message of {size:,} bytes is over the limit of {MAX_MESSAGE_BYTES:,}.")
        if len(frames) != 1:
            raise ProtocolError(f"A message has one frame, not {len(frames)}.")
        return CODEC.decode(frames[0])

    def send(self, peer: Peer, message: tuple[Any, ...], fds: Sequence[int] = ()) -> None:
        """Never blocks. Credits bound what a trainer is sent, so one whose queue is full is broken."""
        try:
            if fds:
                peer.channel.send(Descriptor(), fds, wait=False)
            self._router.send(peer.id, _DONT_WAIT | _MORE)
            self._router.send(CODEC.encode(message), _DONT_WAIT)
        except (OSError, zmq.ZMQError):
            self.drop(peer)

    def take_fd(self, peer: Peer) -> int:
        """The descriptor that the peer sent ahead of the message in hand."""
        self._hear(peer)
        if not peer.channel.fds:
            raise ProtocolError("A recipe with a table came without the table's descriptor.")
        return peer.channel.fds.popleft()

    def drop(self, peer: Peer, reason: Exception | None = None) -> None:
        if self.peers.pop(peer.id, None) is None:
            return
        if reason is not None:
            log.log(
                logging.DEBUG if self._private else logging.WARNING, "Refused %r: %r", peer.name, str(reason)
            )
            with suppress(OSError):
                peer.channel.send(Refused.because(reason), wait=False)
        self._reactor.unwatch(peer.channel.fileno())
        peer.channel.close()
        self._on_gone(peer)

    def refuse_all(self, reason: Exception) -> None:
        """Those who are here, and those who come later."""
        self._refusal = reason
        for peer in list(self.peers.values()):
            self.drop(peer, reason)

    def _accept(self, listener: socket.socket) -> None:
        try:
            stream, _ = listener.accept()
        except OSError:
            return
        peer = Peer(secrets.token_hex(12).encode(), Channel(stream, CODEC, MAX_MESSAGE_BYTES))
        self.peers[peer.id] = peer
        self._reactor.watch(stream.fileno(), partial(self._hear, peer))
        _, uid, _ = _CREDENTIALS.unpack(
            stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        )
        if self._private and uid != os.geteuid():
            self.drop(peer, DaemonError("This producer is private to another user's process."))
        elif self._refusal:
            self.drop(peer, self._refusal)
        elif len(self.peers) > MAX_CONNECTIONS:
            self.drop(peer, DaemonError(f"The daemon has its limit of {MAX_CONNECTIONS:,} connections."))
        else:
            with suppress(OSError):
                peer.channel.send(Greeting(peer.id, self._endpoint), wait=False)

    def _hear(self, peer: Peer) -> None:
        try:
            while peer.id in self.peers and (message := peer.channel.receive()) is not None:
                if not isinstance(message, Descriptor) or len(peer.channel.fds) != 1:
                    raise ProtocolError("Only the descriptor of one table may be sent on the Unix socket.")
        except EOFError:
            self.drop(peer)
        except ProtocolError as error:
            self.drop(peer, error)


def bind_guarded(path: str, group: int | None, bind: Callable[[], object]) -> None:
    """Bind a socket that only the user, and `group`, can ever have connected to."""
    umask = os.umask(0o177)
    try:
        bind()
    finally:
        os.umask(umask)
    if group is not None:
        os.chown(path, -1, group)
        os.chmod(path, 0o660)
