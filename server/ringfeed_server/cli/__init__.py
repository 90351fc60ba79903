"""The `ringfeed` command. Each subcommand is a module with `run(arguments)`, imported only when it is used."""

import logging
import os
import signal
import sys
from importlib import import_module

from ringfeed_server.cli.arguments import parse_arguments
from ringfeed_server.logs import configure_logging
from ringfeed_server.terminal import show_progress
from ringfeed_shared.errors import Error
from ringfeed_shared.progress import set_reporter

log = logging.getLogger("ringfeed")


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="replace", line_buffering=True)  # type: ignore[union-attr]
    configure_logging()
    arguments = parse_arguments()
    set_reporter(show_progress)
    # An exception, so that temporary files and child processes are cleaned up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        import_module(f"ringfeed_server.cli.{arguments.command}").run(arguments)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or the flush at exit fails again.
        sys.exit(128 + signal.SIGPIPE)
    except (Error, ImportError, OSError) as error:
        log.critical("%s", error, exc_info=log.isEnabledFor(logging.DEBUG))
        sys.exit(1)
