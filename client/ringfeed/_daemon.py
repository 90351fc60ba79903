"""The supply of a loader from `connect`."""

from pathlib import Path
from typing import Any

from ringfeed._feed import Feed
from ringfeed._ring_feed import RingFeed, changed_data
from ringfeed._supply import Supply
from ringfeed_shared.errors import DaemonError
from ringfeed_shared.protocol import Description


class DaemonEndpoint:
    def __init__(self, folder: Path, dataset: str, connect_timeout: float) -> None:
        self._folder, self.dataset = folder, dataset
        self._connect_timeout = connect_timeout
        self.patience_s: float | None = connect_timeout

    def address(self) -> Path:
        return self._folder

    def unreachable(self, waited_s: float, *, lost: bool) -> None:
        if waited_s >= self._connect_timeout:
            what = "The daemon at {} went away and did not return" if lost else "No daemon answered at {}"
            raise DaemonError(
                f"{what.format(self._folder)} within {self._connect_timeout:g} s. Start one with "
                "`ringfeed serve`, check the address, or raise connect_timeout."
            ) from None


class DaemonSupply(Supply):
    has_neighbours = True

    def __init__(self, endpoint: DaemonEndpoint) -> None:
        super().__init__()
        self._endpoint = endpoint

    def __reduce__(self) -> tuple[Any, ...]:
        return DaemonSupply, (self._endpoint,)

    def _new_feed(self) -> Feed:
        return RingFeed(self._endpoint)

    def _note(self, description: Description) -> None:
        if self._description and description.fingerprint != self._description.fingerprint:
            raise changed_data(self._endpoint.dataset, self._description, description)
        super()._note(description)
