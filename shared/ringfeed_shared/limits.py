"""The memory and cores that this process may really use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

PROC = Path("/proc")

_RESERVE_BYTES = 2 * 2**30


def memory_limit() -> int:
    """The lesser of physical memory and the limits of this process's cgroup and its ancestors."""
    return min([_meminfo("MemTotal"), *(limit for limit, _ in _memory_groups())])


def memory_available() -> int:
    """The bytes that can still be taken before the machine, or one of those cgroups, runs out."""
    room = _meminfo("MemAvailable")
    for limit, folder in _memory_groups():
        words = _words(folder / "memory.stat")
        stat = dict(zip(words[::2], words[1::2], strict=True))
        # Cached files are given up under pressure; these are not. Version 2's names, then version 1's.
        held = sum(int(stat.get(name, 0)) for name in ("anon", "total_rss"))
        held += int(stat.get("total_shmem", stat.get("shmem", 0)))
        room = min(room, limit - held)
    return max(room, 0)


def memory_to_spare() -> int:
    """What a dataset may still take, leaving the trainer and the workers some room to grow."""
    return memory_available() - min(memory_limit() // 4, _RESERVE_BYTES)


def usable_cores() -> int:
    """The cores that this process may run on, or its cgroup's CPU quota rounded up if that is less."""
    cores = len(os.sched_getaffinity(0))
    for folder in _cgroups("cpu"):
        quota = _words(folder / "cpu.max") or [
            *_words(folder / "cpu.cfs_quota_us"),
            *_words(folder / "cpu.cfs_period_us"),
        ]
        if quota and quota[0].isdigit():  # No quota reads "max" or "-1".
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return cores


def _meminfo(name: str) -> int:
    words = _words(PROC / "meminfo")
    return int(words[words.index(f"{name}:") + 1]) * 1024


def _memory_groups() -> Iterator[tuple[int, Path]]:
    for folder in _cgroups("memory"):
        for word in _words(folder / "memory.max") + _words(folder / "memory.limit_in_bytes"):
            if word.isdigit():
                yield int(word), folder


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of its visible ancestors, in versions 1 and 2."""
    groups = {}
    for line in _text(PROC / "self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = Path(group)
    for line in _text(PROC / "self/mountinfo").splitlines():
        fields = line.split(" ")
        root, mount, kind, options = fields[3], Path(fields[4]), fields[-3], fields[-1].split(",")
        if kind in groups and (kind == "cgroup2" or controller in options):
            # A container may see only its own group, mounted as the top of the tree.
            inside = groups[kind].relative_to(root) if groups[kind].is_relative_to(root) else Path()
            yield from (mount / folder for folder in (inside, *inside.parents))


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:  # The controller is not enabled here, or this is the other cgroup version.
        return ""
