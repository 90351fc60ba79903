"""The endpoint of a loader's private producer. This is the one client module that imports the server."""

from multiprocessing.context import BaseContext
from time import monotonic

from ringfeed import _forks
from ringfeed_server.embedded import DATASET, EmbeddedProducer, embedded_settings
from ringfeed_shared.errors import BatchTimeoutError, DaemonError
from ringfeed_shared.source import Source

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
