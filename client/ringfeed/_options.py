"""The options that every loader takes, checked once."""

import sys
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

import numpy as np

from ringfeed._ranks import Shard
from ringfeed_shared.arguments import flag, integer, seconds
from ringfeed_shared.plan import Tail


class CommonOptions(TypedDict, total=False):
    """For type checkers: the keywords of `Options`."""

    shuffle: bool
    drop_last: bool
    seed: int | None
    shard: Shard
    pad_ranks: bool
    prefetch: int | None
    framework: Literal["numpy", "torch", "jax"]
    device: Any
    timeout: float | None
    weights: Any
    max_tokens: int | None
    on_error: Literal["raise", "skip"]
    max_skips: int | None


@dataclass
class Options:
    batch_size: int = 1
    shuffle: bool = False
    drop_last: bool = False
    seed: int | None = None
    shard: Shard = None
    pad_ranks: bool = False
    prefetch: int | None = None
    framework: str = "numpy"
    device: Any = None
    timeout: float | None = None
    weights: Any = None
    max_tokens: int | None = None
    on_error: str = "raise"
    max_skips: int | None = None

    @classmethod
    def checked(cls, batch_size: int, keywords: CommonOptions) -> "Options":
        if unknown := keywords.keys() - CommonOptions.__annotations__.keys():
            raise TypeError(
                f"A ringfeed loader takes no {min(unknown)!r}. For the arguments of torch's loader, "
                "use ringfeed.torch.DataLoader."
            )
        return cls(batch_size, **keywords)

    def __post_init__(self) -> None:
        self.batch_size = integer("batch_size", self.batch_size, 1)
        for name, least, limit in (("seed", 0, 2**64), ("prefetch", 0, 2**40), ("max_tokens", 1, 2**40)):
            if getattr(self, name) is not None:
                setattr(self, name, integer(name, getattr(self, name), least, limit))
        for name in ("shuffle", "drop_last", "pad_ranks"):
            setattr(self, name, flag(name, getattr(self, name)))
        self.max_skips = None if self.max_skips is None else integer("max_skips", self.max_skips, 0)
        self.timeout = None if self.timeout is None else seconds("timeout", self.timeout)
        self.shard = _shard(self.shard)
        if self.weights is not None:
            self.shuffle = True  # In index order, a weighted epoch would come class by class.
        if self.on_error not in ("raise", "skip"):
            raise ValueError(f'on_error must be "raise" or "skip", not {self.on_error!r}.')
        if self.drop_last and self.pad_ranks:
            raise ValueError("drop_last and pad_ranks are two ways to end an epoch: pass one.")
        if self.max_tokens and (self.batch_size != 1 or self.pad_ranks or self.weights is not None):
            raise ValueError(
                "max_tokens decides the batches: it cannot go with batch_size, pad_ranks or weights."
            )

    @property
    def tail(self) -> Tail:
        return "drop" if self.drop_last else "pad" if self.pad_ranks else "exact"

    def choose_seed(self, *, others_must_agree: bool) -> int:
        if self.seed is not None:
            return self.seed
        if others_must_agree or self.shard not in (None, False):
            if self.shuffle:
                raise ValueError(
                    "Shuffling needs a seed here, so that all processes agree: pass seed=0, say."
                )
            return 0
        # 53 bits, so that a saved state survives JSON readers that know only doubles.
        if torch := sys.modules.get("torch"):
            return int(torch.randint(2**53, (), device="cpu"))
        return int(np.random.randint(2**53, dtype=np.int64))


def _shard(shard: Any) -> Shard:
    if shard is None or shard is False or shard == "auto":
        checked: Shard = shard
        return checked
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        raise ValueError(f'shard must be (rank, world_size), "auto", False or None, not {shard!r}.')
    world = integer("The world size in shard", shard[1], 1, 2**31)
    return integer("The rank in shard", shard[0], 0, world), world
