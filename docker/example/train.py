"""Fits the slope of a line to batches from the sidecar. Its argument is the batch size."""

import sys

import ringfeed

slope = 0.0
with ringfeed.connect("line", int(sys.argv[1]), shuffle=True, seed=0) as loader:
    for epoch in range(3):
        samples = 0
        for batch in loader:
            x, y = batch["x"], batch["y"]
            slope -= 0.05 * ((slope * x - y) * x).mean()
            samples += len(x)
        print(f"epoch {epoch}: {samples:,} samples, slope {slope:.1f}", flush=True)
