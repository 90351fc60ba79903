"""Whatever is handed to ArrayDataset, as rows that forked workers can read."""

import mmap
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import msgpack
import numpy as np

from ringfeed_shared.datasets.files import SourceFile
from ringfeed_shared.datasets.stored import Part
from ringfeed_shared.errors import DatasetError
from ringfeed_shared.permutation import Indices
from ringfeed_shared.schema import is_number_list, is_text
from ringfeed_shared.tensors import Array, as_array

Reopen = Callable[[], "Opened"]
Opened = tuple[Part, Reopen | None]  # With a picklable way to open it again, where the data is in a file.


def open_array(name: str, value: Any) -> Opened:
    h5py, zarr = sys.modules.get("h5py"), sys.modules.get("zarr")
    if h5py and isinstance(value, h5py.Dataset):
        return _open_hdf5(name, value)
    if zarr and isinstance(value, zarr.Array):
        return Part(_ZarrRows(value)), None
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):  # type: ignore[no-untyped-call,unused-ignore]
        raise DatasetError(f"Field {name!r} has masked values: choose what they become, with .filled().")
    listed = isinstance(value, list | tuple)
    if listed and is_text(list(value)) and not is_number_list(list(value)):
        return Part(_PackedText(value)), None
    try:
        array = as_array(value)
    except ValueError:
        raise DatasetError(f"The rows of field {name!r} differ in shape, so they are not an array.") from None
    if array.dtype.kind == "O" and array.ndim and is_text(texts := array.tolist()):
        return Part(_PackedText(texts)), None
    if (array.dtype.hasobject and array.dtype.kind != "T") or (listed and array.dtype.kind in "SU"):
        raise DatasetError(
            f"Field {name!r} is a {type(value).__name__} that is neither all numbers nor all text."
        )
    return _open_memmap(array) or (Part(array), None)


def _mapped(
    path: str, start: int, shape: tuple[int, ...], dtype: np.dtype[Any], strides: Any = None
) -> Opened:
    file = SourceFile(path)
    try:
        array: Array = np.ndarray(shape, dtype, file.map(), start, strides)
    except (TypeError, ValueError):
        raise DatasetError(f"{path} is truncated: it is too short for {shape} of {dtype}.") from None
    return Part(array, file), partial(_mapped, path, start, shape, dtype, strides)


def _open_memmap(array: Array) -> Opened | None:
    """`array` with its file, if it is a view of a read-only np.memmap."""
    root: Any = array
    while root is not None and not isinstance(getattr(root, "base", None), mmap.mmap):
        root = getattr(root, "base", None)
    if not isinstance(root, np.memmap) or root.mode != "r":
        return None
    if not root.filename or not os.path.isfile(root.filename):
        return None
    file = SourceFile(root.filename)
    if file.size < root.offset + root.nbytes:
        raise DatasetError(f"{file.path} was truncated after it was mapped.")
    start = root.offset + array.ctypes.data - root.ctypes.data
    return Part(array, file), partial(_mapped, file.path, start, array.shape, array.dtype, array.strides)


def _open_hdf5(name: str, dataset: Any) -> Opened:
    import h5py

    if not dataset:
        raise DatasetError(f"The HDF5 file of field {name!r} is closed.")
    if dataset.file.driver == "core":
        return open_array(name, dataset[()])
    # Other drivers share a file position between forked workers, and a writer's caches would be flushed by each.
    if dataset.file.driver != "sec2" or dataset.file.mode != "r":
        raise DatasetError(
            f'Workers cannot share the HDF5 file of field {name!r}: open it as h5py.File(path, "r").'
        )
    if not dataset.shape:
        raise DatasetError(f"Field {name!r} is a single value, not an array of rows.")
    # The name that the file was opened by may be relative to an earlier working folder.
    path = os.readlink(f"/proc/self/fd/{dataset.file.id.get_vfd_handle()}")
    plain = dataset.dtype.kind in "iuf" and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype)
    if plain and dataset.id.get_storage_size() and (start := dataset.id.get_offset()) is not None:
        return _mapped(path, start, dataset.shape, dataset.dtype)
    return _reopen_hdf5(name, path, dataset.name)


def _reopen_hdf5(name: str, path: str, member: str) -> Opened:
    """Through a handle of its own, so that the user may close theirs."""
    import h5py

    file = SourceFile(path)
    dataset = h5py.File(path, "r")[member]
    if dataset.dtype.hasobject and not h5py.check_string_dtype(dataset.dtype):
        raise DatasetError(f"The rows of field {name!r} in {path} differ in shape, so they are not an array.")
    return Part(_Hdf5Rows(dataset), file), partial(_reopen_hdf5, name, path, member)


class _Hdf5Rows:
    """Reads each chunk once: h5py's own fancy indexing slows down with the square of the count."""

    def __init__(self, dataset: Any) -> None:
        self.shape = dataset.shape
        # By its name, which leaves h5py's metadata behind.
        self.dtype = np.dtype(dataset.dtype if dataset.dtype.names else dataset.dtype.str)
        self._reader = dataset.asstr() if dataset.dtype.kind == "O" else dataset
        self._chunk_rows = dataset.chunks[0] if dataset.chunks else 1

    def __getitem__(self, ascending: Indices) -> Array:
        by_chunk = np.split(ascending, np.flatnonzero(np.diff(ascending // self._chunk_rows)) + 1)
        return np.concatenate([self._reader[rows[0] : rows[-1] + 1][rows - rows[0]] for rows in by_chunk])


class _ZarrRows:
    """Zarr reads by path, and restarts its own threads in a forked child."""

    def __init__(self, array: Any) -> None:
        self.shape, self.dtype, self._array = array.shape, np.dtype(array.dtype), array

    def __getitem__(self, ascending: Indices) -> Array:
        return np.asarray(self._array.oindex[ascending])


class _PackedText:
    """Text in one buffer. Reading Python strings writes their reference counts, so each worker would copy them."""

    dtype = np.dtype(object)

    def __init__(self, values: Sequence[Any]) -> None:
        self.shape: tuple[int, ...] = (len(values),)
        packed = list(map(msgpack.Packer(unicode_errors="surrogatepass").pack, values))
        self._offsets = np.cumsum([0, *map(len, packed)])
        self._bytes = b"".join(packed)

    def __getitem__(self, indices: Indices) -> Array:
        spans = map(slice, self._offsets[indices].tolist(), self._offsets[indices + 1].tolist())
        values = (msgpack.unpackb(self._bytes[span], unicode_errors="surrogatepass") for span in spans)
        return np.fromiter(values, object, len(indices))
