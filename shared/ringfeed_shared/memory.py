"""Shared memory and mappings. Unlike Python's `mmap`, these hold no descriptor and can be remapped."""

import ctypes
import fcntl
import mmap
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

HUGE_PAGE = 2 * 2**20

_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25
_MAP_FAILED = ctypes.c_void_p(-1).value
_PUNCH_HOLE = 0x03  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]


def create_memfd(name: str) -> int:
    """An empty in-memory file with no path. It cannot shrink, so no reader of it gets a SIGBUS."""
    fd = os.memfd_create(f"ringfeed-{name}", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
    return fd


def free_pages(fd: int) -> None:
    """Give a memfd's memory back now, even if an idle process still maps it."""
    libc.fallocate(fd, _PUNCH_HOLE, 0, os.fstat(fd).st_size)


def reserve(fd: int, size: int) -> None:
    """Give a memfd its pages now, so that a lack of memory is an OSError here and not a SIGBUS later.

    Huge pages are ten times as quick to make, map and free. Linux 6.1 and later make them on request, from any
    range that has one small page; elsewhere the request fails, and small pages do.
    """
    new_ranges = range(-(-os.fstat(fd).st_size // HUGE_PAGE) * HUGE_PAGE, size - HUGE_PAGE + 1, HUGE_PAGE)
    if new_ranges:
        os.ftruncate(fd, size)
        for offset in new_ranges:
            os.pwrite(fd, b"\0", offset)
        Mapping(fd, size, writable=True).advise(_MADV_COLLAPSE)
    os.posix_fallocate(fd, 0, size)


def warm_up_heap() -> None:
    """Have glibc keep freed samples and batches for reuse, rather than fault in fresh pages for each.

    It does so for blocks up to the size of the largest that has been freed. This one is never touched.
    """
    np.empty(31 * 2**20, np.uint8)


def _mmap(address: int, size: int, protection: int, flags: int, fd: int) -> int:
    mapped: int = libc.mmap(address, size, protection, flags, fd, 0)
    if mapped == _MAP_FAILED:
        code = ctypes.get_errno()
        raise OSError(code, f"Cannot map {size:,} bytes: {os.strerror(code)}")
    return mapped


def _aligned_range(size: int) -> int:
    """Claim `size` bytes of addresses that start on a huge page, as a mapping must for it to get any."""
    size += -size % mmap.PAGESIZE
    start = _mmap(0, size + HUGE_PAGE, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
    skipped = -start % HUGE_PAGE
    libc.munmap(start, skipped)
    libc.munmap(start + skipped + size, HUGE_PAGE - skipped)
    return start + skipped


class Mapping:
    """A shared mapping of the first `size` bytes of a file, unmapped when no array uses it any more."""

    _address = 0
    _munmap = libc.munmap  # Module globals may be gone when the last mapping is dropped at exit.
    _getpid = staticmethod(os.getpid)

    def __init__(self, fd: int, size: int, *, writable: bool = False, populate: bool = False) -> None:
        self.size = size
        self.writable = writable
        self._only_in: int | None = None
        flags = mmap.MAP_SHARED | (mmap.MAP_POPULATE if populate else 0)
        if size >= HUGE_PAGE:
            self._address, flags = _aligned_range(size), flags | _MAP_FIXED
        self._address = self._map(fd, flags)

    def _map(self, fd: int, flags: int) -> int:
        protection = mmap.PROT_READ | (mmap.PROT_WRITE if self.writable else 0)
        return _mmap(self._address, max(self.size, 1), protection, flags, fd)

    def advise(self, advice: int) -> None:
        libc.madvise(self._address, self.size, advice)

    def hide_from_children(self) -> None:
        """Keep a forked child from holding this memory alive."""
        self.advise(mmap.MADV_DONTFORK)
        self._only_in = os.getpid()

    def make_private(self, fd: int) -> None:
        """Remap in place as copy-on-write. The file must never be written again."""
        self._map(fd, mmap.MAP_PRIVATE | _MAP_FIXED)
        self._only_in = None

    def bytes(self) -> Bytes:
        """A new root array. Every view of it keeps the root alive, and the root keeps the mapping."""
        return np.asarray(self)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "shape": (self.size,),
            "typestr": "|u1",
            "data": (self._address, not self.writable),
        }

    def __del__(self) -> None:
        if self._address and self._only_in in (None, self._getpid()):
            self._munmap(self._address, max(self.size, 1))
