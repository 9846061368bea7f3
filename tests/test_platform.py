import os

import pytest

from rbln_cli import platform


@pytest.fixture
def system(tmp_path, monkeypatch):
    def lay_out(cpus, files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        monkeypatch.setattr(platform, "ROOT", tmp_path)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(cpus))

    return lay_out


V2 = {"proc/self/cgroup": "0::/pod/app", "sys/fs/cgroup/pod/app/cpu.max": "max 100000"}
V1 = {
    "proc/self/cgroup": "4:memory:/gone\n3:cpu,cpuacct:/gone",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "1000",
}
PAIRS = {
    f"sys/devices/system/cpu/cpu{i}/topology/thread_siblings_list": f"{i % 4},{i % 4 + 4}"
    for i in range(8)
}


@pytest.mark.parametrize(
    ("cpus", "files", "threads"),
    [
        (range(8), V2, 8),
        (range(8), PAIRS, 4),
        ([0, 1, 4], PAIRS, 2),
        (range(8), V2 | {"sys/fs/cgroup/pod/cpu.max": "350000 100000"}, 3),
        (range(8), V2 | {"sys/fs/cgroup/pod/app/cpu.max": "50000 100000"}, 1),
        (range(8), V1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "2000"}, 2),
        (range(8), V1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1"}, 8),
    ],
)
def test_threads_follow_cores_affinity_and_quota(cpus, files, threads, system):
    system(cpus, files)
    assert platform.default_threads() == threads


@pytest.mark.parametrize(
    "files",
    [
        V2 | {"sys/fs/cgroup/pod/memory.max": "4096"},
        V1 | {"sys/fs/cgroup/memory/memory.limit_in_bytes": "4096"},
    ],
)
def test_memory_follows_the_cgroup(files, system):
    system([0], files)
    assert platform.memory_bytes() == 4096
