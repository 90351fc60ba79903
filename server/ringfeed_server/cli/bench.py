"""`ringfeed bench`: how fast a source can be delivered to a trainer that does nothing else."""

import json
import sys
import warnings
from argparse import Namespace
from contextlib import redirect_stdout
from importlib.util import find_spec
from itertools import chain, repeat
from traceback import format_exception_only
from typing import Any

from ringfeed_server.cli.rehearsal import temporary_daemon, trainer
from ringfeed_server.config.defaults import fitted_memory
from ringfeed_server.config.opening import describe_in_child, open_one
from ringfeed_server.config.options import parse_option
from ringfeed_server.settings import Settings
from ringfeed_server.terminal import format_rate, passing_note, plain, table
from ringfeed_shared.errors import DatasetError
from ringfeed_shared.limits import usable_cores
from ringfeed_shared.source import DatasetSource
from ringfeed_shared.timing import batches_per_second

_NEARLY_BEST = 0.9  # A smaller gain is not worth more cores, and may be noise.


def run(arguments: Namespace) -> None:
    memory = parse_option("memory", arguments.memory, "--memory") if arguments.memory else None
    cores = usable_cores()
    counts = arguments.workers or sorted({cores, *(2**power for power in range(cores.bit_length()))})
    with redirect_stdout(sys.stderr):  # A dataset may print.
        name, source = open_one(vars(arguments))
        describe_in_child(name, source)
        if not len(source.dataset):
            raise DatasetError(f"{arguments.source} has no samples.")
        # Only whole batches are timed, so that batches can be counted as samples.
        batch_size = min(arguments.batch_size, len(source.dataset))
        budget = fitted_memory(memory)
        ours = {n: _ringfeed_rate(source, Settings(n, budget), batch_size, arguments.seconds) for n in counts}
        theirs, torch_problem = {}, None
        try:
            # Last, since nothing should fork once torch has started its threads.
            for count in [0, *counts] if find_spec("torch") and not arguments.no_torch else []:
                theirs[count] = _torch_rate(source, count, batch_size, arguments.seconds)
        except Exception as error:
            # The last line, since a worker's traceback comes before it.
            torch_problem = format_exception_only(error)[0].strip().splitlines()[-1]
    result = {
        "batch_size": batch_size,
        "cores": cores,
        "ringfeed": ours,
        "torch": theirs,
        "torch_problem": torch_problem,
        "recommended_workers": recommend(ours),
    }
    print(json.dumps(result) if arguments.json else "\n".join(_render(result)))


def recommend(rates: dict[int, float]) -> int:
    return min(count for count, rate in rates.items() if rate >= _NEARLY_BEST * max(rates.values()))


def _ringfeed_rate(source: DatasetSource, settings: Settings, batch_size: int, seconds: float) -> float:
    with (
        passing_note(f"Measuring ringfeed, workers: {settings.workers}"),
        temporary_daemon({"bench": source}, settings) as address,
        trainer("_bench", address, batch_size, seconds) as records,
    ):
        (record,) = records
    return float(record["batches_per_second"] * batch_size)


def _torch_rate(source: DatasetSource, workers: int, batch_size: int, seconds: float) -> float:
    from torch.utils.data import DataLoader

    # torch warns of more workers than cores, and of read-only arrays.
    with passing_note(f"Measuring torch, workers: {workers}"), warnings.catch_warnings(action="ignore"):
        loader: Any = DataLoader(
            source.dataset,
            batch_size,
            shuffle=True,
            drop_last=True,
            num_workers=workers,
            collate_fn=source.collate_fn,
            persistent_workers=workers > 0,
            multiprocessing_context="fork" if workers else None,
        )
        return batches_per_second(chain.from_iterable(repeat(loader)), seconds) * batch_size


def _render(result: dict[str, Any]) -> list[str]:
    ours, theirs, chosen = result["ringfeed"], result["torch"], result["recommended_workers"]
    columns = {"RINGFEED": ours, **({"TORCH": theirs} if theirs else {})}
    rows = [
        (str(count), *(format_rate(rates[count]) if count in rates else "-" for rates in columns.values()))
        for count in sorted({*ours, *theirs})
    ]
    step_ms = 1000 * result["batch_size"] / ours[chosen]
    lines = [
        f"Samples a second, shuffled, in batches of {result['batch_size']:,}, on {result['cores']} cores:",
        "",
        *table([("WORKERS", *columns), *rows], {0, 1, 2}),
        "",
        f"Use --workers {chosen}. It keeps up with a trainer whose step takes {step_ms:.3g} ms or more.",
    ]
    if theirs:
        lines.append(
            f"That is {ours[chosen] / max(theirs.values()):.1f} times the best rate of torch's DataLoader."
        )
    if result["torch_problem"]:
        lines.append(f"torch's DataLoader failed on this source. {plain(result['torch_problem'])}")
    return lines
