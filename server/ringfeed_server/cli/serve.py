"""`ringfeed serve`"""

import logging
import signal
from argparse import Namespace
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path

from ringfeed_server.config.defaults import default_workers, fitted_memory
from ringfeed_server.config.file import Flags, read_config
from ringfeed_server.config.listing import list_datasets
from ringfeed_server.config.opening import Shelf
from ringfeed_server.config.options import Options, merge_options
from ringfeed_server.daemon import Daemon
from ringfeed_server.logs import configure_logging
from ringfeed_server.settings import Settings
from ringfeed_server.stopping import STOP_SIGNALS, exit_at_once, stoppable
from ringfeed_server.supervisor import Hooks, Sources
from ringfeed_shared.address import resolve_address
from ringfeed_shared.errors import Error
from ringfeed_shared.sizes import format_size

log = logging.getLogger("ringfeed")


def run(arguments: Namespace) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, exit_at_once)
    # The file may have changed since it was read, so these are answered once serving.
    hangups: list[int] = []
    signal.signal(signal.SIGHUP, lambda number, _: hangups.append(number))

    flags = vars(arguments)
    file = read_config(flags)
    options = merge_options(flags, file.table, file.path)
    address = resolve_address(options.address)
    configure_logging(options.log_format, options.log_level)
    specs = list_datasets(flags, file)

    with ExitStack() as stack:
        daemon = stack.enter_context(Daemon(address, options.group))
        shelf = Shelf()
        hooks = Hooks(reload=lambda: _reload(flags, options, shelf))
        if options.metrics_port is not None:
            from ringfeed_server.metrics import MetricsServer

            metrics = stack.enter_context(MetricsServer(options.metrics_host, options.metrics_port, address))
            hooks.in_loop = metrics.start
        with stoppable():
            sources = shelf.open(specs)
            settings = _settings(options, sources)

        def on_serving() -> None:
            _announce(address, settings, sources)
            if options.metrics_port is not None:
                log.info("Metrics are on %s port %d.", *metrics.server_address[:2])
            if hangups:
                signal.raise_signal(signal.SIGHUP)

        daemon.serve(sources, settings, replace(hooks, on_serving=on_serving))
    log.info("Stopped.")


def _settings(options: Options, sources: Sources) -> Settings:
    settings = Settings(options.workers or default_workers(), fitted_memory(options.memory))
    if not options.ray:
        return settings
    from ringfeed_server.raypool import ray_pool

    return replace(settings, pool=ray_pool(options.ray, sources, settings.workers))


def _announce(address: Path, settings: Settings, sources: Sources) -> None:
    workers = f"{settings.workers} worker{'s' * (settings.workers != 1)}"
    log.info(
        "Serving %s at %s, with %s and %s.", _names(sources), address, workers, format_size(settings.memory)
    )


def _reload(flags: Flags, running: Options, shelf: Shelf) -> Sources | None:
    before = shelf.sources
    try:
        file = read_config(flags)
        options = merge_options(flags, file.table, file.path)
        sources = shelf.open(list_datasets(flags, file), try_first=True)
    except (Error, OSError) as error:
        log.error("The reload changed nothing. %s", error)
        return None
    if fixed := [key for key, value in asdict(options).items() if value != getattr(running, key)]:
        log.warning("A change of %s needs a restart.", ", ".join(fixed))
    log.info("Reloaded. Serving %s.", _names(sources))
    return None if sources == before else sources


def _names(sources: Sources) -> str:
    return ", ".join(map(repr, sources))
