import os

import pytest

from ringfeed_shared import limits
from ringfeed_shared.sizes import format_size, parse_size

GIB = 2**30


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Describes a machine with 64 GiB and 8 cores, given a process's cgroups and their files."""

    def describe(cgroup, mounts, files):
        lines = [f"1 0 0:1 {root} {tmp_path}/{at} rw shared:1 - {kind}" for root, at, kind in mounts]
        files = {
            "proc/meminfo": f"MemTotal: {64 * 2**20} kB\nMemAvailable: {60 * 2**20} kB",
            "proc/self/cgroup": cgroup,
            "proc/self/mountinfo": "\n".join(lines),
            **files,
        }
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(limits, "PROC", tmp_path / "proc")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    return describe


@pytest.mark.parametrize(
    ("text", "size"),
    [("1GiB", GIB), ("1.5 gib", GIB * 3 // 2), ("2G", 2 * GIB), ("1GB", 10**9), ("12B", 12), (4096, 4096)],
)
def test_sizes_are_parsed(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "GiB", "-1", -1, "1 parsec", "1iB"])
def test_other_text_is_not_a_size(text):
    with pytest.raises(ValueError, match="not a size"):
        parse_size(text)


def test_sizes_are_formatted():
    assert [format_size(n) for n in (0, 1023, 1536, 4 * GIB)] == ["0 B", "1023 B", "1.5 KiB", "4 GiB"]


def test_an_ancestor_limits_a_version_2_cgroup(machine):
    files = {
        "cg/pod/memory.max": 4 * GIB,
        "cg/pod/memory.stat": f"anon {GIB}\nfile {2 * GIB}\nshmem {GIB // 2}",
        "cg/pod/cpu.max": "250000 100000",
        "cg/pod/job/memory.max": "max",
        "cg/pod/job/cpu.max": "max 100000",
    }
    machine("0::/pod/job", [("/", "cg", "cgroup2 cgroup2 rw")], files)
    assert (limits.memory_limit(), limits.usable_cores()) == (4 * GIB, 3)
    assert limits.memory_available() == 5 * GIB // 2
    assert limits.memory_to_spare() == 3 * GIB // 2


def test_a_container_sees_its_version_1_cgroup_as_the_top(machine):
    mounts = [
        ("/docker/a", "mem", "cgroup cgroup rw,memory"),
        ("/docker/a", "cpu", "cgroup x rw,cpu,cpuacct"),
    ]
    files = {"mem/memory.limit_in_bytes": GIB, "cpu/cpu.cfs_quota_us": 5000, "cpu/cpu.cfs_period_us": 10000}
    machine("4:memory:/docker/a\n2:cpu,cpuacct:/docker/a", mounts, files)
    assert (limits.memory_limit(), limits.usable_cores()) == (GIB, 1)


def test_without_limits_the_machine_counts(machine):
    machine("1:cpu:/", [("/", "cpu", "cgroup cgroup rw,cpu")], {"cpu/cpu.cfs_quota_us": -1})
    assert (limits.memory_limit(), limits.memory_available(), limits.usable_cores()) == (
        64 * GIB,
        60 * GIB,
        8,
    )
