"""Runs examples/ddp.py, notes what each rank trains on in $TRACE, and freezes after step $FREEZE_AT."""

import json
import os
import signal
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
import ddp

points = ddp.points


def other_points():
    return ddp.points(seed=1)


def note(epoch, step, batch):
    path = Path(os.environ["TRACE"], f"{step}-{os.environ['RANK']}")
    path.write_text(json.dumps([epoch, step, batch["id"].tolist()]))
    path.rename(path.with_suffix(".json"))
    while str(step) == os.environ.get("FREEZE_AT"):
        signal.pause()


if __name__ == "__main__":
    ddp.main(note)
