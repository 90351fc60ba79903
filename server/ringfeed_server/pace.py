"""Answers "is this trainer waiting for data, and why?" from its last few seconds. No I/O and no clock."""

from collections import deque
from typing import NamedTuple

from ringfeed_shared.protocol import Report

WINDOW_SECONDS = 5.0
_SPACING_SECONDS = 0.25  # Closer reports are merged, so that a flood of them takes no memory.
_SILENCE_SECONDS = 3.0  # Or three of the trainer's usual intervals, if its steps are slow.
_WAITS = 0.1  # Below this share of its time, faster loading would gain a trainer little.
_SATURATED = 0.7  # Workers that never lack work still lose some time between runs.

# The most urgent first.
ADVICE = {
    "stalled": "A batch is overdue. Check the storage, or look at the worker with py-spy.",
    "budget too small": "There is no room to make batches ahead. Raise --memory.",
    "budget too small to share": "Trainers drift apart and batches are made twice. Raise --memory.",
    "workers saturated": "Raise --workers if cores are free, or make samples cheaper.",
    "delivery-bound": "Workers have time to spare. Raise prefetch or batch_size, or free a core.",
    "trainer-bound": "Batches are ready before they are needed.",
    "starting": "There is too little to go by yet.",
    "idle": "No trainer is reading.",
}


class Moment(NamedTuple):
    time: float
    report: Report
    worked_s: float  # The workers' busy time so far, divided by their number.


class Situation(NamedTuple):
    """What the scheduler knows of a trainer at this instant."""

    starved: bool  # It wants a run, and has none to read.
    cramped: bool
    crowded_out: bool  # It shares a stream, but there is no room to keep runs for whoever is behind.


class Pace(NamedTuple):
    verdict: str
    samples_per_second: float = 0.0
    wait_share: float = 0.0
    worker_load: float = 0.0


class History:
    def __init__(self) -> None:
        self._moments: deque[Moment] = deque()

    def add(self, moment: Moment) -> None:
        moments = self._moments
        if len(moments) > 2 and moments[-1].time - moments[-2].time < _SPACING_SECONDS:
            moments.pop()
        moments.append(moment)
        while len(moments) > 2 and moments[1].time < moment.time - WINDOW_SECONDS:
            moments.popleft()

    def pace(self, now: float, situation: Situation) -> Pace:
        if not self._moments:
            return Pace("idle")
        first, last = self._moments[0], self._moments[-1]
        elapsed = last.report.elapsed_s - first.report.elapsed_s
        usual_interval = elapsed / max(len(self._moments) - 1, 1)
        if now - last.time > max(_SILENCE_SECONDS, 3 * usual_interval):
            return Pace("stalled", wait_share=1.0) if situation.starved else Pace("idle")
        if not elapsed > 0:
            return Pace("starting")
        waits = _share(last.report.waited_s - first.report.waited_s, elapsed)
        load = _share(last.worked_s - first.worked_s, last.time - first.time)
        rate = (last.report.samples - first.report.samples) / elapsed
        return Pace(_verdict(waits, load, situation), rate, waits, load)


def _verdict(waits: float, load: float, situation: Situation) -> str:
    if waits < _WAITS:
        return "trainer-bound"
    if situation.crowded_out:
        return "budget too small to share"
    if load >= _SATURATED:
        return "workers saturated"
    return "budget too small" if situation.cramped else "delivery-bound"


def _share(part: float, whole: float) -> float:
    return min(part / whole, 1.0) if part > 0 and whole > 0 else 0.0
