"""The trainer's side of the drop-in's workers: one lane to each, which answers requests strictly in order.

A worker has state, such as its generators, so nothing here reconnects or retries: any loss is an error.
"""

import os
import select
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.context import BaseContext
from time import monotonic
from typing import Any

from ringfeed._embedded import EmbeddedEndpoint
from ringfeed._feed import Credit, Loan
from ringfeed._session import Session
from ringfeed_shared.connection import Overdue, Unreachable
from ringfeed_shared.errors import Error
from ringfeed_shared.layout import Parcel
from ringfeed_shared.parcel import pack
from ringfeed_shared.plan import Cuts, Plan, Recipe
from ringfeed_shared.protocol import NO_LIMIT, Join
from ringfeed_shared.source import Source

_ENDLESS = Plan(0, 0, Cuts.each(NO_LIMIT))  # Units count requests, across all passes.


class Lane:
    """Its waits raise Overdue at a deadline, and Unreachable when the producer is gone."""

    def __init__(self) -> None:
        self.session = Session()
        self.owed = 0  # Requests whose answers have not been taken.
        self._unsent: list[bytes] = []
        self._sent = 0
        self._loan: Loan | None = None
        self._parcels: deque[Parcel] = deque()
        self._has_news = False  # A run has been read, and the producer does not know.

    def request(self, what: Any) -> None:
        """It goes out at the next `flush`."""
        self._unsent.append(pack(what, None))  # Plain pickle would send all the storage of a tensor's slice.
        self.owed += 1

    def flush(self, *, only_requests: bool = False) -> None:
        if self._unsent or (self._has_news and not only_requests):
            inputs, self._unsent, self._has_news = tuple(self._unsent), [], False
            self._sent += len(inputs)
            self.session.grant(Credit(0, self._sent), None, inputs)

    def is_ready(self) -> bool:
        if self._parcels:
            return True
        self.flush()
        return self.session.units_announced() > 0

    def wait(self, deadline: float | None) -> None:
        """Until an answer is in hand."""
        if not self._parcels:
            self.flush()
            self._loan = self._loan or self.session.take(None, deadline)
            if failure := self._loan.run.failure:
                raise failure
            self._parcels.extend(self._loan.run.batches)

    def poll(self) -> bool:
        """Whether an answer is in hand, with no wait. A failure is left for `wait` to raise."""
        with suppress(Overdue, Unreachable, Error):
            self.wait(0.0)
        return bool(self._parcels)

    def take(self, *, unread: bool = False) -> Any:
        """The answer in hand. It counts as taken even if it cannot be unpickled."""
        loan, parcel = self._loan, self._parcels.popleft()
        assert loan is not None and loan.slot is not None
        self.owed -= 1
        if not self._parcels:
            self.session.finish()  # The slot goes back only at the next flush.
            self._loan, self._has_news = None, True
        return None if unread else parcel.open(loan.slot, copy=loan.copy)

    def close(self) -> None:
        self._loan = None
        self._parcels.clear()
        self.session.close()


class Crew:
    """A private producer, and the lanes to its workers."""

    def __init__(self, source: Source, workers: int, context: BaseContext | None) -> None:
        self.lanes: list[Lane] = []
        self._workers, self._owner = workers, os.getpid()
        self._endpoint = EmbeddedEndpoint(source, workers, context=context, replaces_workers=False)

    @property
    def is_running(self) -> bool:
        return bool(self.lanes) and self._owner == os.getpid()

    def start(self, prefetch: int) -> None:
        """`prefetch` is how many batches a lane must have room for, however large they are."""
        address = self._endpoint.address()
        for _ in range(self._workers):
            self.lanes.append(Lane())
            self.lanes[-1].session.open(address, self._endpoint.dataset, None)
        self.lanes[0].session.ask("description", None)
        for number, lane in enumerate(self.lanes):
            lane.session.join(Join(Recipe(lane=number), prefetch, readonly=False), None, None)
            lane.session.seek(_ENDLESS, 0, Cuts.each(0))

    def stop(self) -> None:
        """End the workers, and do not wait for them."""
        lanes, self.lanes = self.lanes, []
        if self._owner == os.getpid():
            self._endpoint.stop()
            for lane in lanes:
                lane.close()

    def close(self) -> None:
        self.stop()
        self._endpoint.close()


def first_ready(lanes: Sequence[Lane], deadline: float | None) -> Lane:
    while True:
        poller = select.poll()
        for lane in lanes:
            if lane.is_ready():
                return lane
            lane.session.connection.wake(poller)
        if not poller.poll(None if deadline is None else max(deadline - monotonic(), 0) * 1000):
            raise Overdue
