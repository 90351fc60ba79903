"""The connection to a Ray cluster. Every call here may block, so none is made on the event loop's thread."""

import logging
import os
import socket
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from ringfeed_server.isolation import Crash, isolated
from ringfeed_server.raypool.actor import Actor
from ringfeed_server.raypool.cargo import Evidence, pack
from ringfeed_shared.errors import DaemonError
from ringfeed_shared.extras import require
from ringfeed_shared.source import Source

_KNOCK_SECONDS = 10.0

JOIN_ADVICE = "Check --ray, and that this machine has joined: `ray start --address=HOST:PORT --num-cpus=0`."


def knock(address: str) -> None:
    """Raise if nothing listens at `address`, which Ray would try for minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if "://" in address or not host or not port.isdecimal() or int(port) > 65535:
        raise DaemonError(f"--ray takes the HOST:PORT of a cluster's head, or auto, not {address!r}.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _KNOCK_SECONDS).close()
    except OSError as error:
        raise _unreachable(address, error.strerror or error) from None


class Cluster:
    """Its actors belong to this process, so Ray ends them when the process dies, in whatever way."""

    def __init__(
        self,
        address: str,
        names: Mapping[str, str],
        sources: Mapping[str, Source],
        evidence: Mapping[str, Evidence],
    ) -> None:
        try:
            self._ray = ray = require("ray", "ray")
        except ImportError as error:
            raise DaemonError(str(error)) from None
        cargo = pack(names, sources, evidence, ray.cloudpickle.dumps)
        # On a machine that is no node of the cluster, Ray ends the process. So a child tries first.
        if isinstance(isolated(partial(_join_silently, ray, address)), Crash):
            raise _unreachable(address, "no Ray node answers on this machine")
        _join(ray, address)
        self.Failure: type[Exception] = ray.exceptions.RayError
        self.get = ray.get
        self.cpus = int(ray.cluster_resources().get("CPU", 0))
        self.cargo = ray.put(cargo)
        self._actors = ray.remote(num_cpus=1)(Actor)

    def new_actor(self) -> Any:
        return self._actors.remote()

    def kill(self, actor: Any) -> None:
        with suppress(self.Failure):
            self._ray.kill(actor)


def _join(ray: Any, address: str) -> None:
    try:
        ray.init(address, logging_level=logging.ERROR)
    except Exception as error:
        raise _unreachable(address, error) from None


def _join_silently(ray: Any, address: str) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    _join(ray, address)


def _unreachable(address: str, reason: object) -> DaemonError:
    return DaemonError(f"Cannot reach the Ray cluster at {address}: {str(reason).rstrip('.')}. {JOIN_ADVICE}")
