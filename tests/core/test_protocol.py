"""A client that breaks the protocol ends its own connection, and nothing else."""

import re
from time import monotonic

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ringfeed
from ringfeed_shared import protocol
from ringfeed_shared.codec import PROTOCOL_VERSION
from ringfeed_shared.connection import Connection
from ringfeed_shared.plan import Cuts, Plan, Recipe
from ringfeed_shared.protocol import CODEC, Ask, Hello, Join, Joined, Seek, Want
from samples import ids
from support import ROOT

JOIN = Join(Recipe(10), None, False)
CUTS = Cuts(0, 10, 100, 990, 1000)
SEEK = Seek(1, Plan(0, 0, CUTS), 0, CUTS)
VALID = [Hello("data", "me"), Ask("lengths"), JOIN, SEEK, Want(0, 50, 0, report=protocol.Report())]

scalars = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text() | st.binary()
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=4), max_leaves=8)


@st.composite
def nearly_valid(draw):
    """A real message with one value, at any depth, replaced."""
    message = parent = msgpack.unpackb(CODEC.encode(draw(st.sampled_from(VALID))))
    while isinstance(child := parent[at := draw(st.integers(0, len(parent) - 1))], list) and child:
        parent = child
    parent[at] = draw(st.integers(0, 2**64 - 1) | st.integers(0, 20) | values)
    return msgpack.packb(message)


@settings(max_examples=2000)
@given(st.binary() | values.map(msgpack.packb) | nearly_valid())
def test_any_bytes_decode_to_a_checked_message_or_a_protocol_error(data):
    try:
        message = CODEC.decode(data)
    except ringfeed.ProtocolError as error:
        assert len(str(error)) < 400
    else:
        assert CODEC.encode(CODEC.decode(CODEC.encode(message))) == CODEC.encode(message)


def joined(daemon, join=True):
    connection = Connection()
    connection.open(daemon.address, None)
    for message in (Hello("data", "raw"), Ask("description")):
        connection.send(message)
    connection.receive(None)
    if join:
        connection.send(JOIN)
        assert connection.receive(None) == Joined()
    return connection


def test_each_breach_ends_that_client_only(serve):
    daemon = serve("data=samples:Numbers")
    neighbour = iter(daemon.connect("data", 10, prefetch=1))
    seen = [next(neighbour)]
    breaches = {
        "Malformed": [b"\xc1"],
        "version 99": [msgpack.packb([99, "Hello", "data", "me"])],
        "over the limit": [CODEC.encode(Hello("data", "x" * protocol.MAX_MESSAGE_BYTES))],
        "one frame": [b"a", b"b"],
        "out of turn": [CODEC.encode(JOIN)],
        "not lent": [CODEC.encode(Want(0, 0, 0, released=(0,)))],
        "only 0 announced": [CODEC.encode(Want(0, 0, 5))],
        "does not describe": [CODEC.encode(SEEK._replace(later_epochs=Cuts(0, 0, 5, 3, 1)))],
        "outside": [CODEC.encode(SEEK._replace(unit=1001))],
    }
    for message, frames in breaches.items():
        connection = joined(daemon)
        connection._dealer.send_multipart(frames)
        with pytest.raises(ringfeed.ProtocolError, match=message):
            connection.receive(monotonic() + 30)
        connection.close()
        seen.append(next(neighbour))
    assert ids([*seen, *neighbour]) == list(range(1000))
    assert len(daemon.status()["trainers"]) == 1


def test_no_message_stops_the_event_loop(serve):
    daemon = serve("data=samples:Numbers")

    @settings(max_examples=300)
    @given(st.booleans(), st.lists(nearly_valid() | st.sampled_from(VALID[2:]).map(CODEC.encode), max_size=4))
    def check(join, messages):
        connection = joined(daemon, join)
        try:
            for message in (*messages, CODEC.encode(protocol.AskStatus())):
                connection._dealer.send(message, 1)
            while b"uptime" not in getattr(connection.receive(None), "data", b""):
                pass
        except ringfeed.Error:
            pass
        finally:
            connection.close()

    check()
    assert ids(daemon.connect("data", 10)) == list(range(1000))
    assert "Traceback" not in daemon.log.read_text()


def test_the_manual_describes_this_protocol():
    manual = (ROOT / "docs" / "protocol.md").read_text()
    assert re.search(r"version is (\d+)", manual)[1] == str(PROTOCOL_VERSION)
    for message in protocol.MESSAGES:
        assert f"`{message.__name__}({', '.join(message._fields)})`" in manual
