"""The supply of a loader with a private producer. This is the one client module that imports the server."""

from functools import partial
from multiprocessing.context import BaseContext
from time import monotonic
from typing import Any

from ringfeed import _forks
from ringfeed._feed import Feed
from ringfeed._ring_feed import RingFeed
from ringfeed._supply import Supply
from ringfeed_server.embedded import DATASET, EmbeddedProducer, embedded_settings
from ringfeed_shared.datasets.adapt import gathers
from ringfeed_shared.errors import BatchTimeoutError, DaemonError
from ringfeed_shared.protocol import Description, Topic
from ringfeed_shared.source import DatasetSource, Source

_MAX_STARTS = 4  # Within _STARTS_SECONDS. A producer that keeps dying is not going to recover.
_STARTS_SECONDS = 10.0


class EmbeddedEndpoint(_forks.ForkAware):
    """Starts the producer when it is first dialled, and again if it has died."""

    dataset = DATASET

    def __init__(
        self,
        source: Source,
        workers: int,
        timeout: float | None = None,
        context: BaseContext | None = None,
        *,
        replaces_workers: bool = True,
    ) -> None:
        settings = embedded_settings(workers, replaces_workers=replaces_workers)
        self._start_arguments = source, settings, context
        self.patience_s = timeout
        self._producer: EmbeddedProducer | None = None
        self._starts: list[float] = []
        super().__init__()

    def address(self) -> str:
        with _forks.lock():
            if self._producer and self._producer.has_died():
                self.close()
            if self._producer is None:
                now = monotonic()
                self._starts = [*(at for at in self._starts if now - at < _STARTS_SECONDS), now]
                if len(self._starts) > _MAX_STARTS:
                    raise DaemonError("The loader's producer keeps dying. Is the machine out of memory?")
                producer = self._producer = EmbeddedProducer()
                producer.start(*self._start_arguments)
            return self._producer.address

    def unreachable(self, waited_s: float, *, lost: bool) -> None:
        if self.patience_s is not None and waited_s >= self.patience_s:
            raise BatchTimeoutError(
                f"No worker had read sample 0 after {self.patience_s:g} s. Raise timeout, or check the dataset."
            )

    def stop(self) -> None:
        """Tell the producer to stop, and do not wait for it."""
        if self._producer:
            self._producer.stop()

    def close(self) -> None:
        producer, self._producer = self._producer, None
        if producer:
            producer.stop()
            producer.join()

    def disown(self) -> None:
        producer, self._producer = self._producer, None
        if producer:
            producer.lifeline.close()


class EmbeddedSupply(Supply):
    """Without `persistent`, each pass forks a producer of its own, which sees the dataset as it is by then."""

    def __init__(
        self, source: DatasetSource, workers: int, timeout: float | None, *, persistent: bool
    ) -> None:
        super().__init__()
        self._source, self._workers, self._timeout = source, workers, timeout
        self.keeps_feeds = persistent
        self._endpoints: dict[Feed | None, EmbeddedEndpoint] = {}  # None's is shared by all feeds.
        self._stopping: list[EmbeddedEndpoint] = []

    def __reduce__(self) -> tuple[Any, ...]:
        fresh = partial(EmbeddedSupply, persistent=self.keeps_feeds)
        return fresh, (self._source, self._workers, self._timeout)

    def _new_feed(self) -> Feed:
        while len(self._stopping) > 1:  # The latest may still be exiting, and need not be waited for.
            self._stopping.pop(0).close()
        endpoint = self._endpoints.get(None) or EmbeddedEndpoint(self._source, self._workers, self._timeout)
        feed = RingFeed(endpoint)
        self._endpoints[None if self.keeps_feeds else feed] = endpoint
        return feed

    def length(self) -> int:
        if self.keeps_feeds and self._description:
            return self._description.length
        return len(self._source.dataset)

    def describe(self) -> Description:
        if self._description or not gathers(self._source.dataset):
            return super().describe()
        description = self._source.describe()  # It reads no sample, so it needs no worker.
        if self._source.frozen:
            self._note(description)
        return description

    def ask(self, topic: Topic) -> bytes:
        known = topic != "lengths" or getattr(self._source.dataset, "lengths", None) is not None
        return self._source.answer(topic) if known else super().ask(topic)

    def discard(self, feed: Feed) -> None:
        if endpoint := self._endpoints.pop(feed, None):
            self._stopping.append(endpoint)
        super().discard(feed)
        if endpoint:
            endpoint.stop()

    def close(self) -> None:
        super().close()
        for endpoint in (*self._stopping, *self._endpoints.values()):
            endpoint.close()
