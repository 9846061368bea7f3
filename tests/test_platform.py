import ast
import os
from pathlib import Path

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


def two_sockets(nodes, here, cores_each=8):
    """Cores 0 to 7 and 8 to 15, whose second threads are 16 higher."""
    files = {f"sys/devices/system/node/node{node}/cpulist": "" for node in range(nodes)}
    files["proc/thread-self/stat"] = f"7 (a) b) {'0 ' * 36}{here} 0"
    for cpu in range(32):
        folder, core = f"sys/devices/system/cpu/cpu{cpu}/topology", cpu % 16
        files[f"{folder}/physical_package_id"] = str(core // cores_each)
        files[f"{folder}/thread_siblings_list"] = f"{core},{core + 16}"
    return files


QUOTA = V2 | {"sys/fs/cgroup/pod/cpu.max": "1200000 100000"}


@pytest.mark.parametrize(
    ("cpus", "files", "threads", "cores", "pinned"),
    [
        (range(32), two_sockets(2, 3), 8, 16, range(8)),
        (range(32), two_sockets(2, 27), 8, 16, range(8, 16)),
        (range(4, 16), two_sockets(2, 5), 8, 12, range(8, 16)),
        (range(32), two_sockets(1, 3), 16, 16, range(16)),  # as a virtual machine may claim
        (range(32), two_sockets(2, 3, cores_each=1), 16, 16, range(16)),
        (range(32), two_sockets(1, 3) | QUOTA, 12, 12, ()),
        (range(4), two_sockets(2, 3), 4, 4, ()),
    ],
)
def test_default_threads_take_one_socket_and_are_pinned_if_they_fill_it(
    cpus, files, threads, cores, pinned, system
):
    system(cpus, files)
    assert (platform.default_threads(), platform.physical_cores()) == (threads, cores)
    assert platform.cpus_to_pin() == list(pinned)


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


def test_a_lock_is_held_until_its_file_is_closed(tmp_path):
    with (tmp_path / "lock").open("a") as waiter:
        with (tmp_path / "lock").open("a") as holder:
            assert platform.lock_file(holder, wait=True)
            assert not platform.lock_file(waiter, wait=False)
        assert platform.lock_file(waiter, wait=False)


def test_unread_bytes_are_seen_and_left_in_the_pipe():
    source, sink = os.pipe()
    with os.fdopen(source, "rb", 0) as reader, os.fdopen(sink, "wb", 0) as writer:
        assert not platform.has_unread_bytes(reader)
        writer.write(b"x")
        assert platform.has_unread_bytes(reader)
        assert reader.read(1) == b"x"
    assert not platform.has_unread_bytes(reader)


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module.partition(".")[0]


def test_no_other_module_imports_what_is_particular_to_a_system():
    system_modules = {"fcntl", "termios", "resource", "ctypes", "mmap"}
    package = Path(platform.__file__).parent
    importers = [
        path.relative_to(package).as_posix()
        for path in package.rglob("*.py")
        if not system_modules.isdisjoint(imported_modules(path))
    ]
    # The second only hands buffers to PDFium, which is the same on every system.
    assert sorted(importers) == ["platform.py", "prompt/pdf_fields.py"]
