"""`ringfeed status`"""

import json
import os
import shutil
import sys
import time
from argparse import Namespace
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from ringfeed_server.config.file import read_config
from ringfeed_server.terminal import bar, format_rate, plain, shorten, table
from ringfeed_shared.address import resolve_address
from ringfeed_shared.connection import fetch_status
from ringfeed_shared.errors import DaemonError
from ringfeed_shared.sizes import format_size

# The alternate screen, with no cursor and no wrapping of long lines.
_ENTER_SCREEN, _LEAVE_SCREEN = "\x1b[?1049h\x1b[?25l\x1b[?7l", "\x1b[?7h\x1b[?25h\x1b[?1049l"
_TO_TOP, _CLEAR_LINE, _CLEAR_BELOW = "\x1b[H", "\x1b[2K", "\x1b[J"
_NAME_CHARACTERS = 24


def run(arguments: Namespace) -> None:
    # The file is read only if need be: a health check should not fail because the file is being edited.
    given = arguments.address or os.environ.get("RINGFEED_ADDRESS")
    address = resolve_address(given or read_config(vars(arguments)).table.get("address"))

    def frame() -> list[str]:
        status = fetch_status(address, arguments.timeout)
        return [json.dumps(status)] if arguments.json else _render(status, address)

    if not arguments.watch:
        print(*frame(), sep="\n")
        return
    on_screen = sys.stdout.isatty() and not arguments.json
    try:
        print(_ENTER_SCREEN * on_screen, end="")
        with suppress(KeyboardInterrupt):
            while True:
                try:
                    lines = frame()
                except DaemonError as error:  # It may be restarting.
                    lines = [json.dumps({"error": str(error)}) if arguments.json else plain(str(error))]
                if on_screen:
                    _redraw(lines)
                else:
                    print(*lines, sep="\n", end="\n" if arguments.json else "\n\n")
                time.sleep(arguments.interval)
    finally:
        print(_LEAVE_SCREEN * on_screen, end="", flush=True)


def _redraw(lines: list[str]) -> None:
    shown = "".join(f"{_CLEAR_LINE}{line}\n" for line in lines[: shutil.get_terminal_size().lines - 1])
    print(f"{_TO_TOP}{shown}{_CLEAR_BELOW}", end="", flush=True)


def _render(status: dict[str, Any], address: Path) -> list[str]:
    workers, ring, trainers = status["workers"], status["ring"], status["trainers"]
    deaths = f", {workers['deaths']:,} died at work" if workers["deaths"] else ""
    memory = f"{format_size(ring['used'])} of {format_size(ring['budget'])}"
    lines = [
        f"ringfeed at {plain(str(address))}, up {timedelta(seconds=int(status['uptime_s']))}",
        f"{status['verdict'].capitalize()}: {status['advice'][0].lower()}{status['advice'][1:]}",
        "",
        f"Workers  {bar(workers['load'], 1)}  {workers['count']}, {workers['load']:.0%} busy{deaths}",
        f"Ring     {bar(ring['used'], ring['budget'])}  {memory}, {format_size(ring['kept'])} kept for sharing",
        "",
        *table(
            [("DATASET", "SAMPLES", "TRAINERS"), *(_dataset(d, trainers) for d in status["datasets"])], {1, 2}
        ),
    ]
    if trainers:
        lines += ["", *_trainer_table(trainers)]
    return lines


def _trainer_table(trainers: list[dict[str, Any]]) -> list[str]:
    """On a narrow terminal, the verdict matters more than the dataset."""
    rows = [
        ("TRAINER", "DATASET", "EPOCH", "PROGRESS", "SAMPLES/S", "WAIT", "VERDICT"),
        *map(_trainer, trainers),
    ]
    lines = table(rows, {2, 4, 5})
    if sys.stdout.isatty() and max(map(len, lines)) > shutil.get_terminal_size().columns:
        return table([(name, *rest) for name, _, *rest in rows], {1, 3, 4})
    return lines


def _dataset(dataset: dict[str, Any], trainers: list[dict[str, Any]]) -> tuple[str, ...]:
    readers = sum(trainer["dataset"] == dataset["name"] for trainer in trainers)
    return dataset["name"], "?" if dataset["samples"] is None else f"{dataset['samples']:,}", str(readers)


def _trainer(trainer: dict[str, Any]) -> tuple[str, ...]:
    rank = f" {trainer['rank']}/{trainer['world_size']}" if trainer["world_size"] > 1 else ""
    step, steps, verdict = trainer["step"], trainer["steps"], trainer["verdict"]
    return (
        shorten(plain(trainer["name"]), _NAME_CHARACTERS) + rank,
        shorten(trainer["dataset"], _NAME_CHARACTERS),
        str(trainer["epoch"]),
        f"{bar(step, steps)} {step / max(steps, 1):4.0%}",
        format_rate(trainer["samples_per_second"]),
        f"{trainer['wait_share']:.0%}",
        f"{verdict} on {trainer['waits_for']}" if verdict == "stalled" and trainer["waits_for"] else verdict,
    )
