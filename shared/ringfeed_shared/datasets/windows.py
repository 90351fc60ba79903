"""Next-token samples: windows over flat arrays of tokens."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import DTypeLike

from ringfeed_shared.arguments import integer
from ringfeed_shared.datasets.base import Dataset
from ringfeed_shared.datasets.casting import number_type
from ringfeed_shared.datasets.files import SourceFile, sampled_digest
from ringfeed_shared.datasets.intervals import interval_of
from ringfeed_shared.datasets.stored import Part, StoredField, check_range
from ringfeed_shared.hashing import uniform
from ringfeed_shared.permutation import Indices
from ringfeed_shared.schema import Column, Field, Schema
from ringfeed_shared.seeding import epoch_key
from ringfeed_shared.tensors import Array


class WindowDataset(Dataset):
    """A sample is a dict of `inputs`, a window of tokens, and `targets`, the same window one token on."""

    def _configure(self, seq_len: int, stride: int | None, random_offset: bool, out_dtype: DTypeLike) -> None:
        self.seq_len = integer("seq_len", seq_len, 1)
        self.stride = self.seq_len if stride is None else integer("stride", stride, 1, 2**63)
        self.varies_by_epoch = bool(random_offset)
        dtype = number_type(out_dtype).newbyteorder("=")
        self.schema = Schema.of_fields(Field(name, (self.seq_len,), dtype) for name in ("inputs", "targets"))

    def _use(self, shards: Sequence[tuple[Array, SourceFile | None]]) -> None:
        """No window spans two of `shards`."""
        self._files = [file for _, file in shards]
        # The field has a row for every token that a window can start at.
        self._windows = StoredField(
            "tokens", [Part(self._all_windows(tokens), file) for tokens, file in shards]
        )
        starts = np.array([max(len(tokens) - self.seq_len, 0) for tokens, _ in shards], np.int64)
        counts = -(-starts // self.stride)
        if self.varies_by_epoch:  # Only the windows that fit at every offset, so that the length is constant.
            counts = np.maximum(starts // self.stride, np.minimum(starts, 1))
        self._offsets = starts - (counts - 1) * self.stride  # How many offsets each shard has room for.
        self._first_sample = np.cumsum([0, *counts])
        self._first_window = np.cumsum([0, *starts])
        self.metadata = {"seq_len": self.seq_len, "num_tokens": sum(len(tokens) for tokens, _ in shards)}

    def _all_windows(self, tokens: Array) -> Array:
        if len(tokens) <= self.seq_len:
            return np.empty((0, self.seq_len + 1), tokens.dtype)
        return sliding_window_view(tokens, self.seq_len + 1)

    def __len__(self) -> int:
        return int(self._first_sample[-1])

    def _place(self, indices: Indices, *, offset: bool = True) -> tuple[Indices, Indices]:
        """The shard of each sample, and the token of that shard at which it starts."""
        check_range(indices, len(self))
        shard = interval_of(self._first_sample, indices)
        token = (indices - self._first_sample[shard]) * self.stride
        if offset and self.varies_by_epoch:
            token += (uniform(epoch_key("token offset"), shard) * self._offsets[shard]).astype(np.int64)
        return shard, token

    def _rows(self, indices: Indices, *, offset: bool = True) -> Indices:
        shard, token = self._place(indices, offset=offset)
        rows: Indices = self._first_window[shard] + token
        return rows

    def gather(self, indices: Indices, out: Sequence[Column]) -> None:
        self._windows.gather(self._rows(indices), out[0], np.asarray(out[1]))

    def locate(self, index: int) -> str | None:
        (shard,), (token,) = self._place(np.array([index]))
        file = self._files[shard]
        return f"{file.path}, token {token}" if file else None

    @property
    def fingerprint(self) -> str:
        def read(indices: Indices) -> list[Column]:
            return [np.asarray(self._windows.read(self._rows(indices, offset=False)), np.int64)]

        options = self.seq_len, self.stride, self.varies_by_epoch, self._first_window.tolist()
        return sampled_digest(len(self), 8 * self.seq_len, read, *options)
