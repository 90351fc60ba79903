"""The one gather: rows of an array, in any layout, into a slot, cast on the way.

`take` copies its whole source unless that is C-contiguous and aligned, so it is given bytes, which are always
aligned, and every other layout goes through fancy indexing, a block at a time.
"""

from collections.abc import Iterator
from math import prod

import numpy as np

from ringfeed_shared.datasets.casting import LossyCastError, caster
from ringfeed_shared.permutation import Indices
from ringfeed_shared.tensors import Array

_BLOCK_BYTES = 320 * 1024  # A block stays in the L2 cache between its gather, its check and its cast.
_PREFETCHED_ROW_BYTES = 256
_WIDE_ROW_BYTES = 32 * 1024  # From here on, a call for each row costs less than a second copy.


def gather(source: Array, indices: Indices, out: Array, shifted: Array | None = None) -> None:
    """Write `source[indices]` into the C-contiguous `out`. Indices must be in range: `take` clips them.

    With `shifted`, a row of `source` is one item longer than a row of `out`: `out` gets all but its last
    item, and `shifted` all but its first.
    """
    if not out.size:
        return
    if shifted is None and source.dtype == out.dtype and source.flags.c_contiguous:
        _take(source, indices, out)
        return
    cast = caster(source.dtype, out.dtype)
    for start, block in _blocks(source, indices):
        rows = slice(start, start + len(block))
        try:
            if shifted is None:
                cast(out[rows], block)
            else:
                cast(out[rows], block[:, :-1])
                cast(shifted[rows], block[:, 1:])
        except LossyCastError as error:
            raise LossyCastError(start + error.row, error.value) from None


def _take(source: Array, indices: Indices, out: Array) -> None:
    _row_bytes(source).take(indices, axis=0, out=_row_bytes(out), mode="clip")


def _row_bytes(array: Array) -> Array:
    """A view with one line of bytes for each row. The rows themselves must be contiguous."""
    return array.reshape(len(array), -1).view(np.uint8)


def _blocks(source: Array, indices: Indices) -> Iterator[tuple[int, Array]]:
    """`source[indices]` in blocks, each with the number of its first row, and valid until the next."""
    shape = source.shape[1:]
    width = prod(shape) * source.itemsize
    step = _BLOCK_BYTES // width
    if width >= _WIDE_ROW_BYTES:
        yield from enumerate(source[index : index + 1] for index in indices.tolist())
        return
    rows = _row_bytes(source) if shape and source[:1].flags.c_contiguous else None
    scratch = np.empty((min(step, len(indices)), *shape), source.dtype) if source.flags.c_contiguous else None
    for start in range(0, len(indices), step):
        wanted = indices[start : start + step]
        if rows is not None and width >= _PREFETCHED_ROW_BYTES:
            rows[:, 0][wanted]  # A prefetch: in this tight loop, the rows' TLB misses overlap.
        if scratch is not None:
            block = scratch[: len(wanted)]
            _take(source, wanted, block)
        elif rows is not None:
            # Fancy indexing is fastest in one dimension, so a contiguous row is moved as one opaque item.
            block = rows.view(f"V{width}")[:, 0][wanted].view(source.dtype).reshape(-1, *shape)
        else:
            block = source[wanted]
        yield start, block
