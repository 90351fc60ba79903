"""The feed that reads a producer's ring. It keeps its place, so that it outlives a connection."""

import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Protocol, TypeVar

from ringfeed._feed import Credit, Loan, schema_for
from ringfeed._session import Session
from ringfeed_shared.connection import Overdue, Unreachable, fetch_status
from ringfeed_shared.errors import ClosedError, DatasetChangedError, Error
from ringfeed_shared.plan import Cuts, Plan
from ringfeed_shared.protocol import CODEC, Description, Join, Report, Topic
from ringfeed_shared.schema import Schema
from ringfeed_shared.tensors import Array

T = TypeVar("T")

_RETRY_SECONDS = 0.05
_DIAGNOSIS_SECONDS = 0.5


class Endpoint(Protocol):
    dataset: str
    patience_s: float | None  # For the producer to answer, at first and after it was lost.

    def address(self) -> Path | str: ...

    def unreachable(self, waited_s: float, *, lost: bool) -> None:
        """Raise, unless another try may succeed."""


class RingFeed:
    works_apart = True

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.joined: Join | None = None
        self.schema: Schema | None = None
        self._table: Array | None = None
        self._session: Session | None = None
        self._described: Description | None = None
        self._plan: Plan | None = None
        self._later_epochs = Cuts.each(0)
        self._unit = 0  # The first one that has not been taken.
        self._credit = Credit()
        self._lock = threading.RLock()
        self._in_use = False
        self._closed = threading.Event()

    @property
    def description(self) -> Description:
        if self._described is None:
            self._connected(lambda _: None)
        assert self._described is not None
        return self._described

    def ask(self, topic: Topic) -> bytes:
        return self._connected(lambda session: session.ask(topic, None))

    def join(self, join: Join, table: Array | None) -> None:
        self._connected(lambda session: session.join(join, table, None))
        self.joined, self._table, self.schema = join, table, schema_for(self.description, join)

    def seek(self, plan: Plan, unit: int, later_epochs: Cuts) -> None:
        with self._lock:
            old = self._plan
            follows = (
                old and self._unit >= old.cuts.end and plan == Plan(old.epoch + 1, 0, self._later_epochs)
            )
            self._plan, self._unit, self._later_epochs = plan, unit, later_epochs
            if not follows or unit != plan.cuts.first:  # Else the producer is there already, and prefetching.
                self._credit = Credit()
                if self._session:
                    self._session.seek(plan, unit, later_epochs)

    def grant(self, credit: Credit, report: Report | None) -> None:
        with self._lock:
            self._credit = credit
            if self._session:
                self._session.grant(credit, report)

    def take(self, credit: Credit, report: Report | None, deadline: float | None) -> Loan:
        def take(session: Session) -> Loan:
            self._credit = credit
            session.finish()
            session.grant(credit, report)
            return session.take(self.schema, deadline)

        loan = self._connected(take, deadline)
        self._unit = loan.run.end
        return loan

    def rest(self, report: Report | None, *, finished: bool) -> None:
        with self._lock:
            if self._plan and not finished:
                later = self._later_epochs
                next_epoch, self._plan = self._plan.epoch + 1, None
                # Neighbours keep runs for it there.
                self.seek(Plan(next_epoch, 0, later), later.first, later)
            if self._session:
                self._session.finish()
            self.grant(self._credit, report)

    def units_ready(self) -> int:
        if not self._lock.acquire(blocking=False):
            return 0  # Another thread is waiting for a run.
        try:
            with suppress(Unreachable, Error):  # The next `take` meets it again.
                if self._session and not self._in_use:  # A signal handler gets past the lock.
                    return self._session.units_announced()
            return 0
        finally:
            self._lock.release()

    def diagnose(self) -> str:
        try:
            status = fetch_status(self.endpoint.address(), _DIAGNOSIS_SECONDS)
        except Error:
            return "The producer does not answer."
        mine = [each for each in status["trainers"] if self._session and each["name"] == self._session.name]
        if worker := next((each["waits_for"] for each in mine if each["waits_for"]), None):
            return f"It waits for a worker: {worker}."
        return f"{status['workers']['busy']} workers are busy with other batches."

    def close(self) -> None:
        self._closed.set()
        if session := self._session:
            session.connection.interrupt()
        with self._lock:
            self._hang_up()

    def _connected(self, action: Callable[[Session], T], deadline: float | None = None) -> T:
        """Do `action`, as often as the producer is lost and found again."""
        with self._lock:
            waiting_since = None
            while not self._closed.is_set():
                self._in_use = True
                try:
                    if self._session is None:
                        waiting_since = waiting_since or monotonic()
                        self._connect(waiting_since)
                        waiting_since = None
                    assert self._session is not None
                    return action(self._session)
                except Unreachable:
                    self._hang_up()
                    if waiting_since and not self._closed.is_set():
                        self.endpoint.unreachable(monotonic() - waiting_since, lost=bool(self._described))
                        if deadline is not None and monotonic() > deadline:
                            raise Overdue from None
                        self._closed.wait(_RETRY_SECONDS)
                except Overdue:
                    raise
                except BaseException:
                    self._hang_up()  # It may have been cut short anywhere.
                    raise
                finally:
                    self._in_use = False
            raise ClosedError("The loader was closed.")

    def _connect(self, waiting_since: float) -> None:
        patience = self.endpoint.patience_s
        deadline = (
            None if patience is None else max(waiting_since + patience, monotonic() + _DIAGNOSIS_SECONDS)
        )
        address = self.endpoint.address()
        session = self._session = Session()
        if self._closed.is_set():
            raise Unreachable
        session.open(address, self.endpoint.dataset, deadline)
        try:
            described: Description = CODEC.decode(session.ask("description", deadline))
        except Overdue:
            raise Unreachable from None
        if self._described and described.fingerprint != self._described.fingerprint:
            raise changed_data(self.endpoint.dataset, self._described, described)
        self._described = described
        if self.joined:
            self.schema = schema_for(described, self.joined)
            session.join(self.joined, self._table, None)
        if self._plan:
            session.seek(self._plan, min(self._unit, self._plan.cuts.end), self._later_epochs)

    def _hang_up(self) -> None:
        session, self._session = self._session, None
        if session:
            session.close()


def changed_data(name: str, before: Description, now: Description) -> DatasetChangedError:
    return DatasetChangedError(
        f"The dataset {name!r} is not the one that this loader started on: it had {before.length:,} samples and "
        f"the fingerprint {before.fingerprint}, and has {now.length:,} and {now.fingerprint}. "
        "Serve the original data again, or make a new loader."
    )
