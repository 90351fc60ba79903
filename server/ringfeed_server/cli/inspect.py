"""`ringfeed inspect`"""

import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from typing import Any

from ringfeed_server.config.opening import describe_in_child, open_one
from ringfeed_server.terminal import plain, shorten, table
from ringfeed_shared.schema import Schema
from ringfeed_shared.sizes import format_size

_VALUE_CHARACTERS = 80


def run(arguments: Namespace) -> None:
    with redirect_stdout(sys.stderr):  # A dataset may print.
        name, source = open_one(vars(arguments))
        description = describe_in_child(name, source)
    fields = Schema.decode(description.schema).fields if description.schema else ()
    facts: dict[str, Any] = {
        "type": type(source.dataset).__name__,
        "samples": description.length,
        "sample_bytes": description.row_bytes,
        "fingerprint": description.fingerprint,
        "fields": [{"name": f.name, "shape": f.shape, "dtype": f.type_name} for f in fields],
        "metadata": json.loads(description.metadata),
    }
    print(json.dumps(facts) if arguments.json else "\n".join(_render(facts)))


def _render(facts: dict[str, Any]) -> list[str]:
    size = f" of {format_size(facts['sample_bytes'])}" if facts["sample_bytes"] else ""
    lines = [
        f"{plain(facts['type'])}: {facts['samples']:,} samples{size}, fingerprint {facts['fingerprint']}"
    ]
    if facts["fields"]:
        rows = [
            (field["name"] or "(sample)", str(field["shape"]), field["dtype"]) for field in facts["fields"]
        ]
        lines += ["", *table([("FIELD", "SHAPE", "DTYPE"), *rows])]
    if facts["metadata"]:
        values = [
            (key, shorten(json.dumps(value, ensure_ascii=False), _VALUE_CHARACTERS))
            for key, value in facts["metadata"].items()
        ]
        lines += ["", *table([("METADATA", "VALUE"), *values])]
    return lines
