"""The producer's state as plain data, for `ringfeed status`, metrics and error messages."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

from ringfeed_server.catalog import Knowledge
from ringfeed_server.door import Peer
from ringfeed_server.jobs import Filled, Reply
from ringfeed_server.ledger import Trainer
from ringfeed_server.memfds import SlotFiles
from ringfeed_server.pace import ADVICE, History, Moment, Situation
from ringfeed_server.scheduler import Scheduler
from ringfeed_shared.hashing import digest
from ringfeed_shared.layout import name_mark


@dataclass
class Meter:
    """Totals since the event loop started, and what each trainer has reported of late."""

    started: float = field(default_factory=monotonic)
    labels: dict[int, str] = field(default_factory=dict)  # Of the live workers.
    runs: int = 0
    bytes: int = 0
    busy_seconds: float = 0.0
    worker_deaths: int = 0
    histories: WeakKeyDictionary[Peer, History] = field(default_factory=WeakKeyDictionary)

    def count(self, reply: Reply) -> None:
        if isinstance(reply, Filled):
            self.runs += 1
            self.bytes += reply.used
            self.busy_seconds += reply.seconds

    def note_report(self, peer: Peer, workers: int) -> None:
        moment = Moment(monotonic(), peer.report, self.busy_seconds / workers)
        self.histories.setdefault(peer, History()).add(moment)


def snapshot(
    scheduler: Scheduler, knowledge: Knowledge, peers: Mapping[bytes, Peer], meter: Meter, slots: SlotFiles
) -> dict[str, Any]:
    datasets = [(name, knowledge.description(key)) for key, name in knowledge.names.items()]
    trainers = [
        {
            **_trainer(t, peers[t.id], scheduler, knowledge, meter),
            "waits_for": _awaited(t, scheduler, meter, slots),
        }
        for t in scheduler.trainers.values()
    ]
    verdict = min((each["verdict"] for each in trainers), key=list(ADVICE).index, default="idle")
    load = max((each["worker_load"] for each in trainers), default=0.0)
    return {
        "uptime_s": monotonic() - meter.started,
        "verdict": verdict,
        "advice": ADVICE[verdict],
        "datasets": [
            {"name": name, "samples": known and known.length, "fingerprint": known and known.fingerprint}
            for name, known in datasets
        ],
        "workers": {
            "count": scheduler.width,
            "processes": list(meter.labels.values()),
            "busy": len(scheduler.busy),
            "load": load or min(len(scheduler.busy) / scheduler.width, 1.0),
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
        "trainers": trainers,
    }


def _trainer(trainer: Trainer, peer: Peer, scheduler: Scheduler, knowledge: Knowledge, meter: Meter) -> Any:
    recipe = trainer.join.recipe
    pace = meter.histories.get(peer, History()).pace(monotonic(), _situation(trainer, scheduler))
    return {
        "id": digest(peer.id)[:8],  # Names may repeat, and the routing id is the connection's secret.
        "name": peer.name,
        "dataset": knowledge.names[peer.dataset],
        "batch_size": recipe.batch_size,
        "rank": recipe.rank,
        "world_size": recipe.world,
        **peer.report._asdict(),
        **pace._asdict(),
        "runs_ahead": trainer.ahead,
        "held": trainer.account.busy + trainer.account.lent,
        "shares_stream_with": len(trainer.family.trainers) - 1,
        "cramped": trainer.cramped,
    }


def _awaited(trainer: Trainer, scheduler: Scheduler, meter: Meter, slots: SlotFiles) -> str | None:
    """The worker that is making the trainer's next run, and where it is in that."""
    for worker, work in scheduler.busy.items():
        if trainer.waiting and work is (run := trainer.waiting[0].run):
            return f"{meter.labels[worker]}, at {name_mark(slots.mark(run.slot.id))}"
    return None


def _situation(trainer: Trainer, scheduler: Scheduler) -> Situation:
    wants_more = trainer.cursor < trainer.until and trainer.unit < trainer.plan.cuts.end
    starved = trainer.announced == trainer.finished and (wants_more or bool(trainer.waiting))
    # A few kept runs come and go at any moment, so nearly full counts as full.
    margin = max(trainer.account.slot, scheduler.budget.total // 8)
    full = scheduler.cache.kept_bytes + margin > scheduler.cache.most_kept_bytes
    in_step = any(len(claim.run.claims) > 1 for claim in (*trainer.waiting, *trainer.held.values()))
    return Situation(starved, trainer.cramped, full and len(trainer.family.trainers) > 1 and not in_step)
