"""Data derived at start-up, kept in a nameless file: shared by workers, and never private memory."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
from numpy.typing import DTypeLike

from ringfeed_shared.errors import DatasetError
from ringfeed_shared.memory import Mapping
from ringfeed_shared.tensors import Array


class Spool:
    """A flat array that grows in the empty `file`. `dtype` must hold all that is appended."""

    def __init__(self, file: IO[bytes], dtype: DTypeLike) -> None:
        self._file, self._dtype = file, np.dtype(dtype)

    def append(self, values: Array) -> None:
        self._file.write(np.ascontiguousarray(values, self._dtype).reshape(-1).view(np.uint8).data)

    def finish(self) -> Array:
        """The array, which is read-only and outlives the file."""
        self._file.flush()
        return Mapping(self._file.fileno(), self._file.tell()).bytes().view(self._dtype)


def spill(blocks: Iterable[Array], dtype: DTypeLike) -> Array:
    """The items of `blocks`, in C order, as one flat array in a temporary file."""
    with _writing(), tempfile.TemporaryFile(prefix="ringfeed-") as file:
        spool = Spool(file, dtype)
        for block in blocks:
            spool.append(block)
        return spool.finish()


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except DatasetError:
        raise
    except OSError as error:
        raise DatasetError(
            f"Cannot write a temporary file: {error.strerror or error}. Set TMPDIR to a folder with room."
        ) from None
