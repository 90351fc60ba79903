"""Named tuples to and from msgpack. Every field is checked against its annotation on the way in."""

import typing
from collections.abc import Callable, Iterable
from typing import Any

import msgpack

from ringfeed_shared.errors import ProtocolError

PROTOCOL_VERSION = 1

Check = Callable[[Any], Any]


class Codec:
    """A message is the array [version, name, *fields]. Integers are never negative."""

    def __init__(self, messages: Iterable[type]) -> None:
        self._checks = {message.__name__: _checker(message) for message in messages}

    def encode(self, message: tuple[Any, ...]) -> bytes:
        # Error text may quote a file name that is not UTF-8.
        parts = (PROTOCOL_VERSION, type(message).__name__, *message)
        encoded: bytes = msgpack.packb(parts, unicode_errors="backslashreplace")
        return encoded

    def decode(self, data: bytes) -> Any:
        try:
            version, name, *fields = msgpack.unpackb(data, use_list=False)
            if version == PROTOCOL_VERSION:
                return self._checks[name](tuple(fields))
        except Exception as error:  # msgpack does not promise which exceptions it raises.
            raise ProtocolError(f"Malformed message: {error!r:.200}") from None
        raise ProtocolError(
            f"One side speaks protocol version {version!r:.20} and the other {PROTOCOL_VERSION}. "
            "Install the same ringfeed release for the daemon and its trainers."
        )


def _checker(annotation: Any) -> Check:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is tuple:
        check_item = _checker(arguments[0])
        return lambda value: tuple(map(check_item, _exactly(tuple, value)))
    if origin is typing.Literal:
        return lambda value: arguments[arguments.index(value)]
    if type(None) in arguments:
        check_present = _checker(arguments[0])
        return lambda value: None if value is None else check_present(value)
    if hasattr(annotation, "_fields"):
        checks = [_checker(hint) for hint in typing.get_type_hints(annotation).values()]
        return lambda value: annotation._make(
            [check(item) for check, item in zip(checks, _exactly(tuple, value), strict=True)]
        )
    return _natural if annotation is int else lambda value: _exactly(annotation, value)


def _natural(value: Any) -> int:
    if type(value) is not int or value < 0:
        raise TypeError(f"expected an integer of 0 or more, got {value!r:.40}")
    return value


def _exactly(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, got {type(value).__name__}")
    return value
