"""The `ringfeed` command."""

import argparse
import importlib
import sys
from dataclasses import replace

from ringfeed_server.daemon import Daemon
from ringfeed_server.settings import Settings
from ringfeed_server.supervisor import Hooks
from ringfeed_shared.address import resolve_address
from ringfeed_shared.errors import Error
from ringfeed_shared.limits import memory_limit, parse_size, usable_cores
from ringfeed_shared.source import DatasetSource


def _open(source: str) -> DatasetSource:
    module, colon, name = source.partition(":")
    if colon:
        sys.path.insert(0, "")
        return DatasetSource(getattr(importlib.import_module(module), name)())
    from ringfeed_shared.datasets.sources import open_source

    return DatasetSource(open_source(source))


def main() -> None:
    parser = argparse.ArgumentParser("ringfeed")
    serve = parser.add_subparsers(required=True).add_parser("serve")
    serve.add_argument("sources", nargs="+")
    serve.add_argument("--address")
    serve.add_argument("--ray")
    serve.add_argument("--workers", type=int, default=usable_cores())
    serve.add_argument("--memory", type=parse_size, default=min(2**30, memory_limit() // 2))
    arguments = parser.parse_args()
    address = resolve_address(arguments.address)
    try:
        with Daemon(address) as daemon:
            sources = {name: _open(source) for name, source in (s.split("=", 1) for s in arguments.sources)}
            hooks = Hooks(on_serving=lambda: print(f"Serving at {address}", flush=True))
            settings = Settings(arguments.workers, arguments.memory)
            if arguments.ray:
                from ringfeed_server.raypool import ray_pool

                settings = replace(settings, pool=ray_pool(arguments.ray, sources, arguments.workers))
            daemon.serve(sources, settings, hooks)
    except Error as error:
        sys.exit(f"ringfeed: {error}")
