"""The two ways to get a loader."""

from typing import Any, Unpack

from ringfeed import _ranks
from ringfeed._daemon import DaemonEndpoint, DaemonSupply
from ringfeed._embedded import EmbeddedSupply
from ringfeed._loader import Loader
from ringfeed._local import LocalSupply
from ringfeed._options import CommonOptions, Options
from ringfeed._supply import Supply
from ringfeed_shared.address import Address, resolve_address
from ringfeed_shared.arguments import flag, integer, seconds
from ringfeed_shared.limits import usable_cores
from ringfeed_shared.maker import Collate
from ringfeed_shared.padding import Pad
from ringfeed_shared.protocol import MAX_WORKERS
from ringfeed_shared.source import DatasetSource

_MOST_DEFAULT_WORKERS = 16  # Each may come to hold a copy of a dataset's Python objects.


class DataLoader(Loader):
    """A loader with a private producer, which starts and stops with it. docs/api.md lists the options."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        *,
        num_workers: int | None = None,
        collate_fn: Collate | None = None,
        persistent_workers: bool = False,
        **options: Unpack[CommonOptions],
    ) -> None:
        checked = Options.checked(batch_size, options)
        if collate_fn is not None and not callable(collate_fn):
            raise TypeError(f"collate_fn must be callable, not {collate_fn!r}.")
        if num_workers is None:
            num_workers = min(max(usable_cores() // _ranks.ranks_on_this_node(), 1), _MOST_DEFAULT_WORKERS)
        self.dataset, self.num_workers = dataset, integer("num_workers", num_workers, 0, MAX_WORKERS + 1)
        source = DatasetSource(dataset, collate_fn)
        persistent = flag("persistent_workers", persistent_workers) or source.frozen
        supply: Supply
        if self.num_workers:
            supply = EmbeddedSupply(source, self.num_workers, checked.timeout, persistent=persistent)
        else:
            supply = LocalSupply(source)
        super().__init__(supply, checked)


def connect(
    dataset: str,
    batch_size: int = 1,
    *,
    address: Address | None = None,
    connect_timeout: float = 30.0,
    readonly: bool = False,
    collate_fn: Pad | None = None,
    **options: Unpack[CommonOptions],
) -> Loader:
    """A loader for a dataset that a daemon serves. docs/api.md lists the options."""
    if "num_workers" in options:
        raise TypeError("connect takes no num_workers: the daemon has the workers. See `serve --workers`.")
    checked = Options.checked(batch_size, options)
    if not isinstance(dataset, str):
        raise TypeError(
            f"connect takes a served dataset's name, not a {type(dataset).__name__}: see DataLoader."
        )
    if collate_fn is not None and type(collate_fn) is not Pad:
        raise TypeError(
            "A daemon runs no code from trainers: pass a Pad, or give the served dataset a collate_fn."
        )
    if flag("readonly", readonly) and checked.framework == "torch" and str(checked.device or "cpu") == "cpu":
        raise ValueError(
            'torch has no read-only tensors: readonly=True with framework="torch" needs a GPU device.'
        )
    patience = seconds("connect_timeout", connect_timeout, may_be_zero=True)
    supply = DaemonSupply(DaemonEndpoint(resolve_address(address), dataset, patience))
    loader = Loader(supply, checked, pad=collate_fn, readonly=bool(readonly))
    try:
        loader._take_seat()
    except BaseException:
        loader.close()
        raise
    return loader
