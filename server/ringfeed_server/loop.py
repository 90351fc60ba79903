"""The event loop: turns messages and deaths into the scheduler's events, and carries out its instructions."""

import json
import logging
import resource
import socket
from collections import defaultdict
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

from ringfeed_server.catalog import Knowledge
from ringfeed_server.claims import Announce
from ringfeed_server.door import Door, Peer
from ringfeed_server.jobs import Answered, Catalog, Fill, Question, Reply, Serving
from ringfeed_server.ledger import PlannedRun
from ringfeed_server.memfds import SlotFiles, Tables
from ringfeed_server.pool import PoolContext
from ringfeed_server.reactor import Reactor
from ringfeed_server.scheduler import CloseSlot, Instruction, Scheduler, Start, Tell
from ringfeed_server.settings import Settings
from ringfeed_server.snapshot import Meter, snapshot
from ringfeed_shared.channel import Channel
from ringfeed_shared.errors import DatasetError, Error, ProtocolError, UnknownDatasetError
from ringfeed_shared.layout import NO_MARK
from ringfeed_shared.protocol import (
    MAX_NAME_CHARACTERS,
    Answer,
    Ask,
    AskStatus,
    Hello,
    Join,
    Joined,
    Ready,
    Refused,
    Seek,
    Want,
)

log = logging.getLogger("ringfeed")

ABANDONED_SECONDS = 1.0  # How long a worker may go on with a run that nobody waits for.


class EventLoop:
    def __init__(self, settings: Settings, listener: socket.socket, supervisor: Channel) -> None:
        with suppress(ValueError, OSError):  # Each slot and each trainer takes descriptors.
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        self._listener, self._supervisor = listener, supervisor
        self._is_daemon = settings.folder is not None
        self._reactor = Reactor()
        self._scheduler = Scheduler(settings.memory, settings.workers, expects_others=self._is_daemon)
        self._knowledge = Knowledge(self._scheduler.asked)
        self._slots, self._tables, self._meter = SlotFiles(), Tables(), Meter()
        self._door = Door(settings, self._reactor, self._on_message, self._on_gone)
        self._pool = settings.pool(PoolContext(self._reactor, self, supervisor))
        self._seen_by: defaultdict[int, set[bytes]] = defaultdict(set)  # Who may have each slot mapped.
        self._abandoned_since: dict[int, float] = {}
        self._serving = False
        self._reactor.watch(supervisor.fileno(), self._hear_supervisor)

    def run(self) -> None:
        with suppress(EOFError, ConnectionError):  # The supervisor is gone.
            while True:
                self._door.receive()
                trainers = len(self._scheduler.trainers)
                self._carry_out(self._scheduler.decide())
                # Sending can drop a trainer, and can swallow ZeroMQ's signal that a message has come.
                settled = len(self._scheduler.trainers) == trainers and not self._door.has_message()
                self._reactor.run_once(self._kill_abandoned() if settled else 0)

    def status(self) -> dict[str, Any]:
        return snapshot(self._scheduler, self._knowledge, self._door.peers, self._meter, self._slots)

    # Trainers.

    def _on_message(self, peer: Peer, message: Any) -> None:
        joined = peer.id in self._scheduler.trainers
        match message:
            case Want() if joined:
                if message.report:
                    peer.report = message.report
                    self._meter.note_report(peer, self._scheduler.width)
                self._scheduler.trainer_wants(peer.id, message)
            case Seek() if joined:
                self._scheduler.trainer_sought(peer.id, message)
            case Hello() if not peer.dataset:
                peer.name = message.name[:MAX_NAME_CHARACTERS]
                peer.dataset = self._knowledge.key(message.dataset)
            case Ask() if peer.dataset:
                self._knowledge.ask(Question(peer.dataset, message.topic), partial(self._pass_on, peer))
            case Join() if not joined:
                self._join(peer, message)
            case AskStatus():
                self._door.send(peer, Answer(json.dumps(self.status()).encode()))
            case _:
                raise ProtocolError(f"{type(message).__name__} came out of turn.")

    def _pass_on(self, peer: Peer, reply: Answered | Refused) -> None:
        if isinstance(reply, Refused):
            self._door.drop(peer, reply.exception())
        else:
            self._door.send(peer, Answer(reply.data))

    def _join(self, peer: Peer, join: Join) -> None:
        recipe, description = join.recipe, self._knowledge.description(peer.dataset)
        if description is None:
            raise ProtocolError("Join came before the dataset's description.")
        lane_misused = recipe.lane is not None and self._is_daemon
        if not recipe.batch_size or recipe.rank >= recipe.world or lane_misused:
            raise ProtocolError(f"{recipe!r:.300} is not a possible recipe.")
        if recipe.table:
            self._tables.add(recipe, self._door.take_fd(peer), description.length)
            peer.table = recipe.table
        self._scheduler.trainer_joined(peer.id, peer.dataset, description._replace(metadata="{}"), join)
        log.info("Trainer %r joined %r.", peer.name, self._knowledge.names[peer.dataset])
        self._door.send(peer, Joined())

    def _on_gone(self, peer: Peer) -> None:
        if peer.id in self._scheduler.trainers:
            self._scheduler.trainer_left(peer.id)
            log.info("Trainer %r left.", peer.name)
        for seers in self._seen_by.values():
            seers.discard(peer.id)
        if peer.table:
            self._tables.remove(peer.table)

    # Workers: the pool's events.

    def worker_started(self, worker: int, lane: int, label: str) -> None:
        self._meter.labels[worker] = label
        self._scheduler.worker_started(worker, lane)

    def worker_replied(self, worker: int, reply: Reply) -> None:
        self._abandoned_since.pop(worker, None)
        self._meter.count(reply)
        self._scheduler.worker_replied(worker, reply)

    def worker_retired(self, worker: int) -> None:
        self._scheduler.worker_retired(worker)

    def worker_died(self, worker: int, cause: str) -> None:
        work = self._scheduler.busy.get(worker)
        self._meter.labels.pop(worker, None)
        self._meter.worker_deaths += work is not None
        self._scheduler.worker_died(
            worker, cause, self._slots.take_mark(work.slot.id) if isinstance(work, PlannedRun) else NO_MARK
        )

    def pool_failed(self, error: Error) -> None:
        self._door.refuse_all(error)
        self._supervisor.send(Refused.because(error))

    def _kill_abandoned(self) -> float | None:
        """Returns how long until this is due again."""
        now = monotonic()
        abandoned = [worker for worker in self._scheduler.abandoned() if worker in self._scheduler.lanes]
        self._abandoned_since = {worker: self._abandoned_since.get(worker, now) for worker in abandoned}
        for worker, since in self._abandoned_since.items():
            if now - since >= ABANDONED_SECONDS:
                self._scheduler.worker_retired(worker)
                self._pool.kill(worker)
        return ABANDONED_SECONDS / 4 if abandoned else None

    # The supervisor.

    def _hear_supervisor(self) -> None:
        while (message := self._supervisor.receive()) is not None:
            if isinstance(message, Refused):
                self._door.refuse_all(message.exception())
            else:
                self._pool.supervisor_said(message)
            if isinstance(message, Catalog):
                self._adopt(message)

    def _adopt(self, catalog: Catalog) -> None:
        before = self._knowledge.names
        self._knowledge.replace(catalog)
        for peer in list(self._door.peers.values()):
            if peer.dataset and peer.dataset not in self._knowledge.names:
                reason = f"The daemon no longer serves {before[peer.dataset]!r} as it was when this trainer joined."
                self._door.drop(peer, UnknownDatasetError(reason))
        for name, key in catalog.datasets:
            self._knowledge.ask(Question(key, "description"), partial(self._check, name, key))
        self._open_if_ready()

    def _check(self, name: str, key: str, reply: Answered | Refused) -> None:
        description = self._knowledge.description(key)
        problem = reply.message if isinstance(reply, Refused) else description and description.problem
        if not problem or not self._is_daemon:
            self._open_if_ready()
        elif self._serving:
            log.error("Dataset %r cannot be read: %s", name, problem)
        else:
            self._supervisor.send(
                Refused.because(DatasetError(f"Dataset {name!r} cannot be read: {problem}"))
            )

    def _open_if_ready(self) -> None:
        descriptions = map(self._knowledge.description, self._knowledge.names)
        if not self._serving and (
            not self._is_daemon or all(each and not each.problem for each in descriptions)
        ):
            self._serving = True
            self._door.open(self._listener)
            self._supervisor.send(Serving())

    # Instructions.

    def _carry_out(self, instructions: list[Instruction]) -> None:
        # Jobs go first: workers should not wait, and a trainer dropped below takes its table with it.
        for instruction in instructions:
            if isinstance(instruction, Start):
                self._pool.start(*instruction, self._descriptors(instruction.job))
        closed = []
        for instruction in instructions:
            match instruction:
                case Announce(trainer, message) if peer := self._door.peers.get(trainer):
                    self._announce(peer, message)
                case Tell(question, reply):
                    self._knowledge.learn(question, reply)
                case CloseSlot(slot, still_seen):
                    self._slots.close(slot, still_seen=still_seen)
                    closed.append(slot)
                    for trainer in self._seen_by.pop(slot, ()):
                        self._door.peers[trainer].closed_slots.append(slot)
        if closed:
            self._pool.forget(closed)

    def _descriptors(self, job: Fill | Question) -> list[int]:
        if isinstance(job, Question):
            return []
        return [self._slots.fd(job.slot), *([self._tables.fds[job.recipe.table]] if job.recipe.table else [])]

    def _announce(self, peer: Peer, message: Any) -> None:
        if not isinstance(message, Ready):
            self._door.send(peer, message)
            return
        if peer.closed_slots:
            message, peer.closed_slots = message._replace(forget=tuple(peer.closed_slots)), []
        self._seen_by[message.slot].add(peer.id)
        self._door.send(peer, message, [self._slots.fd(message.slot)])
