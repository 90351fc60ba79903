"""Data derived at start-up, kept in a nameless temporary file: shared by workers, and never private memory."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import DTypeLike

from ringfeed_shared.errors import DatasetError
from ringfeed_shared.memory import Mapping
from ringfeed_shared.tensors import Array


def spill(blocks: Iterable[Array], dtype: DTypeLike) -> Array:
    """The items of `blocks`, in C order, as one flat, read-only array. `dtype` must hold them all."""
    with _writing(), tempfile.TemporaryFile(prefix="ringfeed-") as file:
        for block in blocks:
            file.write(np.ascontiguousarray(block, dtype).reshape(-1).view(np.uint8).data)
        file.flush()
        return Mapping(file.fileno(), file.tell()).bytes().view(dtype)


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
