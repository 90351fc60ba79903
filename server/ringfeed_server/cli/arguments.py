"""The command line's grammar."""

import argparse
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from ringfeed_server.config.options import OPTIONS, flag_of, integer_from, parse_seconds
from ringfeed_server.terminal import plain

_SOURCE = "a file, a folder or a glob of data, or module:callable"
_positive = integer_from(1, 2**31)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"ringfeed: {plain(message).rstrip('.')}. See `{self.prog} --help`.\n")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any) -> None:
        from importlib.metadata import version  # It takes longer than the rest of the parser.

        print(f"ringfeed {version('ringfeed')}")
        parser.exit()


def _explained(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """argparse hides the message of a plain ValueError."""

    def parse_argument(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(error) from None

    return parse_argument


def _image_size(text: str) -> int | list[int]:
    return [_positive(side) for side in text.split("x")] if "x" in text else _positive(text)


def _worker_counts(text: str) -> list[int]:
    return sorted({OPTIONS["workers"].parse(count) for count in text.split(",")})


def _add_source_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config", metavar="FILE", help="a TOML file of datasets and options")
    add("--seq-len", type=_explained(_positive), metavar="N", help="tokens in a sample of text or tokens")
    add("--dtype", metavar="T", help="the type to deliver; for token files with no header, the stored type")
    add("--vocab", metavar="V", help="for text: words (default), characters, or a saved vocabulary's path")
    add("--encoding", metavar="E", help="for text (default: UTF-8)")
    add("--size", type=_explained(_image_size), metavar="N|HxW", help="the size to deliver images in")


def _add_seconds(parser: argparse.ArgumentParser, flag: str, default: float, meaning: str) -> None:
    parser.add_argument(
        flag,
        type=_explained(parse_seconds),
        default=default,
        metavar="S",
        help=f"{meaning} (default: {default:g})",
    )


def parse_arguments() -> argparse.Namespace:
    parser = _Parser("ringfeed", description="Batches from shared memory, for one trainer or many.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")

    serve = command("serve", "serve datasets to trainers until stopped")
    serve.add_argument("sources", nargs="*", metavar="[NAME=]SOURCE", help=_SOURCE)
    _add_source_options(serve)
    for key, option in OPTIONS.items():
        serve.add_argument(flag_of(key), metavar=option.metavar, help=option.help)

    status = command("status", "show what a daemon is doing; exits with 1 if none answers")
    status.add_argument("--address", metavar="DIR", help=OPTIONS["address"].help)
    status.add_argument("--config", metavar="FILE", help="take the address from this file")
    status.add_argument("--json", action="store_true", help="print one line of JSON")
    status.add_argument("--watch", action="store_true", help="show it live, until Ctrl-C")
    _add_seconds(status, "--interval", 1, "seconds between updates")
    _add_seconds(status, "--timeout", 5, "seconds to wait for the daemon")

    inspect = command("inspect", "show a source's fields, shapes, dtypes and counts")
    bench = command("bench", "measure a source by worker count, beside torch if it is installed")
    for each in (inspect, bench):
        each.add_argument("source", metavar="SOURCE", help=f"{_SOURCE}; with --config, a dataset's name")
        _add_source_options(each)
        each.add_argument("--json", action="store_true", help="print one line of JSON")
    bench.add_argument(
        "--batch-size", type=_explained(_positive), default=64, metavar="N", help="default: 64"
    )
    bench.add_argument(
        "--workers",
        type=_explained(_worker_counts),
        metavar="N,N",
        help="default: 1, 2, 4... up to the cores",
    )
    bench.add_argument("--memory", metavar="SIZE", help=OPTIONS["memory"].help)
    bench.add_argument("--no-torch", action="store_true", help="measure ringfeed alone")
    _add_seconds(bench, "--seconds", 2, "the length of each measurement")

    command("demo", "train two small models from one daemon; needs no files")

    if sys.argv[1:2] == ["serve"]:  # Only so may sources come both before and after a flag.
        return serve.parse_intermixed_args(sys.argv[2:], argparse.Namespace(command="serve"))
    return parser.parse_args(sys.argv[1:] or ["--help"])
