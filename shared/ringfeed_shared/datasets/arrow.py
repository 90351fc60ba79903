"""Turns a stream of Arrow arrays into a column in memory that forked workers share."""

import os
import tempfile
from contextlib import ExitStack
from typing import Any

import numpy as np

from ringfeed_shared.datasets.columns import Lists, Numbers, TableColumn, Texts
from ringfeed_shared.datasets.spill import Spool
from ringfeed_shared.extras import require
from ringfeed_shared.memory import create_memfd
from ringfeed_shared.tensors import Array


class NullFound(Exception):
    """The item at `position` of an array is, or holds, a null where a number should be."""

    def __init__(self, position: int) -> None:
        self.position = position


def _spool(dtype: Any, scratch: str | None, files: ExitStack) -> Spool:
    """In memory, or in the folder `scratch`."""
    if scratch:
        return Spool(files.enter_context(tempfile.TemporaryFile(dir=scratch)), dtype)
    return Spool(files.enter_context(os.fdopen(create_memfd("table"), "r+b")), dtype)


def plain_type(kind: Any) -> Any:
    """The type of the same values, however the writer encoded them. TypeError if it is not supported."""
    arrow = require("pyarrow", "parquet")
    types = arrow.types
    if isinstance(kind, arrow.BaseExtensionType):
        return plain_type(kind.storage_type)
    if types.is_dictionary(kind):
        return plain_type(kind.value_type)
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return arrow.large_list(plain_type(kind.value_type))
    if kind in (arrow.string(), arrow.large_string(), arrow.string_view(), arrow.null()):
        return arrow.large_string()
    binaries = arrow.binary(), arrow.large_binary(), arrow.binary_view()
    if kind in binaries or types.is_fixed_size_binary(kind):
        return arrow.large_binary()
    tests = ("integer", "floating", "boolean", "timestamp", "date", "duration")
    if any(getattr(types, f"is_{test}")(kind) for test in tests):
        return kind
    raise TypeError(kind)


class ColumnBuilder:
    """Builds one column from arrays of a `plain_type`. `fill`, unless None, stands in for null numbers."""

    def __init__(self, kind: Any, fill: Any, scratch: str | None, files: ExitStack) -> None:
        self._arrow = arrow = require("pyarrow", "parquet")
        self._kind, self._fill = kind, fill
        self._items: ColumnBuilder | None = None
        self.is_text = kind in (arrow.large_string(), arrow.large_binary())
        self._is_ragged = self.is_text or arrow.types.is_large_list(kind)
        if arrow.types.is_large_list(kind):
            self._items = ColumnBuilder(kind.value_type, fill, scratch, files)
            self.is_text = self._items.is_text
        else:
            dtype = np.uint8 if self.is_text else arrow.nulls(0, kind).to_numpy(zero_copy_only=False).dtype
            self._values = _spool(dtype, scratch, files)
        if self._is_ragged:
            self._offsets, self._nulls = _spool(np.int64, scratch, files), _spool(np.bool_, scratch, files)
            self._offsets.append(np.zeros(1))
            self._end = 0

    def append(self, array: Any) -> None:
        if not len(array):
            return
        if array.null_count and not self.is_text and self._fill is None:
            raise NullFound(int(_nulls(array).argmax()))
        if not self._is_ragged:
            array = array.fill_null(self._filler()) if array.null_count else array
            self._values.append(array.to_numpy(zero_copy_only=False))
            return
        offsets = np.frombuffer(array.buffers()[1], np.int64)[array.offset : array.offset + len(array) + 1]
        if self._items is None:
            self._values.append(np.frombuffer(array.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]])
            sizes = np.diff(offsets)
        else:
            # `flatten` leaves out what lies under a null.
            sizes = np.where(_nulls(array), 0, np.diff(offsets))
            try:
                self._items.append(array.flatten())
            except NullFound as null:
                raise NullFound(int(np.searchsorted(sizes.cumsum(), null.position, side="right"))) from None
        self._offsets.append(self._end + sizes.cumsum())
        self._end += int(sizes.sum())
        self._nulls.append(_nulls(array))

    def _filler(self) -> Any:
        """`fill` in the column's type. Arrow refuses a number out of range, or a fraction for an integer."""
        scalar = self._arrow.array([self._fill]).cast(self._kind)[0]
        if self._arrow.types.is_boolean(self._kind) and self._fill not in (0, 1):
            raise ValueError(f"{self._fill} is neither true nor false")
        return scalar

    def finish(self) -> TableColumn:
        if not self._is_ragged:
            return Numbers(self._values.finish())
        offsets, flags = self._offsets.finish(), self._nulls.finish()
        nulls = flags if self.is_text and flags.any() else None  # A null list of numbers is an empty one.
        if self._items is None:
            return Texts(offsets, nulls, self._values.finish(), self._kind == self._arrow.large_binary())
        items = self._items.finish()
        if isinstance(items, Numbers) and len(flags) and (np.diff(offsets) == offsets[1]).all():
            return Numbers(items.values.reshape(len(flags), offsets[1], *items.values.shape[1:]))
        return Lists(offsets, nulls, items)


def _nulls(array: Any) -> Array:
    flags: Array = array.is_null().to_numpy(zero_copy_only=False)
    return flags
