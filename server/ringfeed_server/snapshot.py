"""The producer's state as plain data, for `ringfeed status`, metrics and error messages."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from ringfeed_server.catalog import Knowledge
from ringfeed_server.door import Peer
from ringfeed_server.jobs import Filled, Reply
from ringfeed_server.ledger import Trainer
from ringfeed_server.scheduler import Scheduler


@dataclass
class Meter:
    """Totals since the event loop started."""

    started: float = field(default_factory=monotonic)
    labels: dict[int, str] = field(default_factory=dict)  # Of the live workers.
    runs: int = 0
    bytes: int = 0
    busy_seconds: float = 0.0
    worker_deaths: int = 0

    def count(self, reply: Reply) -> None:
        if isinstance(reply, Filled):
            self.runs += 1
            self.bytes += reply.used
            self.busy_seconds += reply.seconds


def snapshot(
    scheduler: Scheduler, knowledge: Knowledge, peers: Mapping[bytes, Peer], meter: Meter
) -> dict[str, Any]:
    datasets = [(name, knowledge.description(key)) for key, name in knowledge.names.items()]
    return {
        "uptime_s": monotonic() - meter.started,
        "datasets": [
            {"name": name, "samples": known and known.length, "fingerprint": known and known.fingerprint}
            for name, known in datasets
        ],
        "workers": {
            "count": scheduler.width,
            "processes": list(meter.labels.values()),
            "busy": len(scheduler.busy),
            "busy_s": meter.busy_seconds,
            "deaths": meter.worker_deaths,
            "runs": meter.runs,
            "bytes": meter.bytes,
        },
        "ring": {
            "budget": scheduler.budget.total,
            "used": scheduler.ring.bytes,
            "reserved": scheduler.budget.reserved,
            "kept": scheduler.cache.kept_bytes,
        },
        "trainers": [
            _trainer(t, peers[t.id], scheduler, knowledge, meter) for t in scheduler.trainers.values()
        ],
    }


def _trainer(trainer: Trainer, peer: Peer, scheduler: Scheduler, knowledge: Knowledge, meter: Meter) -> Any:
    recipe, awaited = trainer.join.recipe, trainer.waiting[0].run if trainer.waiting else None
    return {
        "name": peer.name,
        "dataset": knowledge.names[peer.dataset],
        "batch_size": recipe.batch_size,
        "rank": recipe.rank,
        "world_size": recipe.world,
        **peer.report._asdict(),
        "runs_ahead": trainer.ahead,
        "held": trainer.account.busy + trainer.account.lent,
        "shares_stream_with": len(trainer.family.trainers) - 1,
        "cramped": trainer.cramped,
        "waits_for": next((meter.labels[w] for w, work in scheduler.busy.items() if work is awaited), None),
    }
