"""Several arrays seen as one, so that a run over any number of shards is a single gather."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ringfeed_shared.permutation import Indices
from ringfeed_shared.tensors import Array


class Joined:
    """`view` spans the memory from the lowest row of `arrays` to the highest.

    The gaps between the arrays may be unmapped, so `view` must be read only at `places`.
    """

    def __init__(self, arrays: Sequence[Array]) -> None:
        self._arrays = arrays  # `view` keeps only the lowest alive.
        filled = [array for array in arrays if len(array)]
        lowest = min(filled, key=lambda array: array.ctypes.data)
        firsts = np.array([array.ctypes.data - lowest.ctypes.data if len(array) else 0 for array in arrays])
        strides = np.array([array.strides[0] for array in arrays])
        unit = int(np.gcd.reduce([*firsts, *strides]))  # The longest step that lands on every row.
        self._firsts, self._steps = firsts // unit, strides // unit
        last = int((self._firsts + self._steps * [len(array) - 1 for array in arrays]).max())
        shape = (last + 1, *lowest.shape[1:])
        self.view: Array = as_strided(lowest, shape, (unit, *lowest.strides[1:]), writeable=False)

    def places(self, numbers: Indices, rows: Indices) -> Indices:
        """Where `view` has row `rows[n]` of array `numbers[n]`. The rows must be in range."""
        places: Indices = self._firsts[numbers] + self._steps[numbers] * rows
        return places


def join(arrays: Sequence[Array]) -> Joined | None:
    """None unless the rows of all `arrays` are contiguous numbers of one type and shape."""
    filled = [array for array in arrays if len(array)]
    if len({(array.dtype, array.shape[1:]) for array in filled}) != 1 or filled[0].dtype.kind not in "biufc":
        return None
    if not all(array.size and array.strides[0] > 0 and array[:1].flags.c_contiguous for array in filled):
        return None
    try:
        return Joined(arrays)
    except ValueError:  # They lie so far apart that the view's size would overflow.
        return None
