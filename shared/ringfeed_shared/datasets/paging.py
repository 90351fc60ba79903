"""Reading scattered rows of mapped files that do not fit in memory.

A page fault reads a wide window around its page, one fault at a time, and such windows evict each other before
they are used. Asking for exactly the rows first reads only those, and all at once.
"""

import mmap
import resource

from ringfeed_shared.limits import memory_limit
from ringfeed_shared.memory import libc
from ringfeed_shared.permutation import Indices
from ringfeed_shared.tensors import Array

_ALWAYS_FITS = 2**26  # Bytes. It spares small datasets the look at the cgroup files.


class Pager:
    def __init__(self, file_bytes: int) -> None:
        self._may_not_fit = file_bytes > _ALWAYS_FITS and file_bytes > memory_limit() // 2
        self._blocks_read = 0

    def request(self, source: Array, rows: Indices) -> None:
        """It costs a system call for each row, so it is done only while this process reads from disk."""
        if not self._may_not_fit or not source[:1].flags.c_contiguous:
            return
        before, self._blocks_read = self._blocks_read, resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        if before == self._blocks_read:
            return
        width = source[:1].nbytes
        for address in (source.ctypes.data + rows * source.strides[0]).tolist():
            within_page = address % mmap.PAGESIZE
            libc.madvise(address - within_page, within_page + width, mmap.MADV_WILLNEED)
