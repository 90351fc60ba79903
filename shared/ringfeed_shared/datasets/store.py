"""Records by index, in memory that forked processes share. A record is written once and never moves.

One memfd, whose pages exist only once they are written:

    header    the end of the last record, and whether memory ran short    2 x int64
    entries   for each index, the offset of its record (0: none) and its size    2 x int64 each
    records

A writer holds a POSIX lock, which the kernel drops if it dies. It writes the record, then moves the end,
then sets the size, and last the offset, in one aligned store. So wherever it is killed, a reader, which
takes no lock, finds a whole record or none. Records are only ever copied out, never mapped.
"""

import fcntl
import logging
import os
import threading
import weakref
from collections.abc import Sequence

import numpy as np

from ringfeed_shared.limits import memory_limit, memory_to_spare
from ringfeed_shared.memory import Bytes, Mapping, create_memfd
from ringfeed_shared.sizes import format_size

MAX_BUFFERS = os.sysconf("SC_IOV_MAX")  # For one read.
_ENTRY_BYTES = 16
_CHECK_BYTES = 16 * 2**20  # Growth between looks at the free memory, which take about a millisecond.
_MAX_RECORD_BYTES = 2**31 - 4096  # Linux moves no more in one call.

_log = logging.getLogger("ringfeed")
_writing = threading.Lock()  # A POSIX lock belongs to the process, so it does not keep threads apart.
os.register_at_fork(
    before=_writing.acquire, after_in_parent=_writing.release, after_in_child=_writing.release
)


class RecordStore:
    def __init__(self, length: int, capacity: int) -> None:
        self._capacity = capacity
        self._first = _ENTRY_BYTES * (1 + length)
        if self._first >= min(capacity, memory_limit()):
            raise ValueError(
                f"A cache of {length:,} samples needs {format_size(self._first)} for its index alone, but "
                f"has {format_size(min(capacity, memory_limit()))}. Raise memory=, or cache a Subset."
            )
        self._fd = create_memfd("cache")
        weakref.finalize(self, os.close, self._fd).atexit = False
        os.ftruncate(self._fd, self._first)
        table = Mapping(self._fd, self._first, writable=True).bytes().view(np.int64)
        self._header, self._offsets, self._sizes = table[:2].data, table[2::2].data, table[3::2].data
        self._header[0] = self._first

    def __len__(self) -> int:
        return int(np.count_nonzero(self._offsets))

    @property
    def used_bytes(self) -> int:
        return self._header[0]

    def size(self, index: int) -> int | None:
        """The size of the record at `index`, if there is one."""
        return self._sizes[index] if self._offsets[index] else None

    def read(self, index: int, out: Sequence[Bytes]) -> bool:
        """Copy a record into buffers that have its size in all. False if there is none."""
        offset = self._offsets[index]
        if offset and os.preadv(self._fd, out, offset) != self._sizes[index]:  # type: ignore[arg-type]
            raise ValueError(f"The buffers do not fit the cached record {index}.")
        return bool(offset)

    def write(self, index: int, pieces: Sequence[bytes | memoryview]) -> None:
        """Keep `pieces` as one record, unless there is one already, or no room."""
        size = sum(memoryview(piece).nbytes for piece in pieces)
        if self._header[1] or self._header[0] + size > self._capacity or size > _MAX_RECORD_BYTES:
            return
        with _writing:
            fcntl.lockf(self._fd, fcntl.LOCK_EX)
            try:
                if not self._offsets[index]:
                    self._append(index, pieces, size)
            finally:
                fcntl.lockf(self._fd, fcntl.LOCK_UN)

    def _append(self, index: int, pieces: Sequence[bytes | memoryview], size: int) -> None:
        start = end = self._header[0]
        if self._header[1] or start + size > self._capacity:
            return
        is_due = start == self._first or start // _CHECK_BYTES != (start + size) // _CHECK_BYTES
        if not is_due or memory_to_spare() >= size + _CHECK_BYTES:
            for piece in pieces:
                end += os.pwrite(self._fd, piece, end)
        if end != start + size:
            self._header[1] = 1
            _log.warning("Memory is short, so a Cache stops growing at %s.", format_size(start))
            return
        self._header[0] = end
        self._sizes[index] = size
        self._offsets[index] = start
