"""All that is particular to an operating system: cores, memory, files, processes and limits.

No other module imports fcntl, termios, resource, ctypes or mmap, so a port starts here. The one
exception, `prompt/pdf_fields.py`, only hands buffers to PDFium.
"""

import errno
import fcntl
import mmap
import os
import resource
import signal
import stat
import termios
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PosixPath, PurePosixPath
from typing import IO, TYPE_CHECKING, Any

from rbln_cli.units import round_up

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Buffer = bytes | mmap.mmap
NativePath = PosixPath  # to inherit from, which `Path` allows only from Python 3.12

ROOT = Path("/")
STDIN = Path("/dev/stdin")
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)
_HUGE_PAGE_BYTES = 2 << 20
# With fewer threads, pinning gains little, and costs much when another program takes one core.
_MIN_PINNED_THREADS = 8


def default_threads() -> int:
    """The physical cores of one socket, within the affinity mask and the CPU quota.

    A second thread on a core adds no bandwidth, a second socket reads the weights over a slow link,
    and threads beyond a quota get all of them paused.
    """
    return max(1, min([max(map(len, _sockets())), *_cpu_quotas()]))


def physical_cores() -> int:
    """Of every socket, within the affinity mask and the CPU quota."""
    return max(1, min([sum(map(len, _sockets())), *_cpu_quotas()]))


def cpus_to_pin() -> list[int]:
    """A CPU for each of the default threads, or none if they should be left to move. The socket is
    the one that this thread is on, so that several processes tend to take different ones."""
    threads, sockets = default_threads(), _sockets()
    if threads < _MIN_PINNED_THREADS or threads < max(map(len, sockets)):
        return []
    fields = _read(ROOT / "proc/thread-self/stat").rpartition(")")[2].split()
    here = _topology(int(fields[36]) if fields else 0, "physical_package_id")
    return max(sockets, key=lambda s: (len(s), _topology(s[0], "physical_package_id") == here))


def _sockets() -> list[list[int]]:
    """For each socket, one CPU of each of its cores. A virtual machine may call every CPU a socket,
    so sockets are told apart only if there are as many nodes of memory."""
    if not hasattr(os, "sched_getaffinity"):
        return [list(range(os.cpu_count() or 1))]
    sockets: dict[str, dict[str, int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        cores = sockets.setdefault(_topology(cpu, "physical_package_id"), {})
        cores.setdefault(_topology(cpu, "thread_siblings_list") or str(cpu), cpu)
    found = [list(cores.values()) for cores in sockets.values()]
    nodes = [*ROOT.glob("sys/devices/system/node/node[0-9]*")]
    return found if len(found) <= len(nodes) else [sorted(cpu for own in found for cpu in own)]


def _topology(cpu: int, name: str) -> str:
    return _read(ROOT / f"sys/devices/system/cpu/cpu{cpu}/topology/{name}")


def processor_name() -> str:
    for line in _read(ROOT / "proc/cpuinfo").splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return os.uname().machine


def host_name() -> str:
    return os.uname().nodename


def memory_bytes() -> int:
    """The machine's memory, or the limit of the cgroup or of `ulimit` where that is lower."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA):
        if (ulimit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            limits.append(ulimit)
    for group in _cgroups("memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdigit():
            limits.append(int(limit))
    return min(limits)


def peak_memory_bytes() -> int:
    """This process's highest resident size, mapped files included."""
    for line in _read(Path("/proc/self/status")).splitlines():
        if line.startswith("VmHWM:"):
            return 1024 * int(line.split()[1])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS, which counts in bytes


def release_freed_memory() -> None:
    """glibc keeps what was freed for later, and parsing a tokenizer frees a great deal."""
    import ctypes

    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def reset_peak_memory() -> None:
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def reserve(size_bytes: int, huge: bool = False) -> "NDArray[np.uint8]":
    """Zeros that take no memory until they are touched: 2 MB at a time, if `huge`."""
    import numpy as np

    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    pages = mmap.mmap(-1, round_up(max(size_bytes, 1), _HUGE_PAGE_BYTES), flags)
    with suppress(AttributeError, OSError):  # not every system has huge pages
        pages.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(pages, np.uint8)[:size_bytes]


def map_file(descriptor: int) -> Buffer:
    """A read-only mapping, which outlives the descriptor. An empty file cannot be mapped."""
    return mmap.mmap(descriptor, 0, prot=mmap.PROT_READ) if os.fstat(descriptor).st_size else b""


def open_folder(path: Path) -> int:
    """A descriptor, which still names this folder after another has been swapped in for it."""
    return os.open(path, os.O_RDONLY | os.O_DIRECTORY)


def map_inside(folder: int, name: str, follow_links: bool) -> Buffer | None:
    """Maps a file under an open folder. None if it is not a plain file; a link fails with ELOOP."""
    flags = os.O_RDONLY | os.O_NONBLOCK | (0 if follow_links else os.O_NOFOLLOW)
    opened = [folder]  # a descriptor for each level, so that no level can be a link
    try:
        for part in PurePosixPath(name).parts:
            opened.append(os.open(part, flags, dir_fd=opened[-1]))
        return map_file(opened[-1]) if stat.S_ISREG(os.fstat(opened[-1]).st_mode) else None
    finally:
        for descriptor in opened[1:]:
            os.close(descriptor)


def drop_pages(buffer: Buffer) -> None:
    """Takes a mapped file out of this process's resident memory. It can still be read."""
    if isinstance(buffer, mmap.mmap):
        buffer.madvise(mmap.MADV_DONTNEED)


def expect_random_reads(buffer: Buffer, part: "NDArray[Any]") -> None:
    """Stops the system from reading ahead in one part of a mapped file."""
    import numpy as np

    offset = part.ctypes.data - np.frombuffer(buffer, np.uint8).ctypes.data
    if isinstance(buffer, mmap.mmap) and 0 <= offset < len(buffer):
        into_page = offset % mmap.PAGESIZE
        buffer.madvise(mmap.MADV_RANDOM, offset - into_page, part.nbytes + into_page)


def lock_file(file: IO[Any], wait: bool) -> bool:
    """Locks a file until it is closed. False if another holds the lock and we do not `wait`."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_deleted(file: IO[Any]) -> bool:
    return os.fstat(file.fileno()).st_nlink == 0


def sync_file(file: IO[Any]) -> None:
    file.flush()
    os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    descriptor = open_folder(folder)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def swap_folders(a: Path, b: Path) -> bool:
    """Swaps two folders atomically. False if the system or the file system cannot."""
    import ctypes

    at_fdcwd, rename_exchange = -100, 2
    if (renameat2 := getattr(ctypes.CDLL(None), "renameat2", None)) is None:
        return False
    return bool(renameat2(at_fdcwd, bytes(a), at_fdcwd, bytes(b), rename_exchange) == 0)


def has_unread_bytes(stream: IO[Any]) -> bool:
    """Whether a file, pipe or socket has input waiting. This neither waits nor reads."""
    with suppress(AttributeError, OSError, ValueError):  # closed, or not a real file
        descriptor = stream.fileno()
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode):
            return os.lseek(descriptor, 0, os.SEEK_CUR) < status.st_size
        if stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode):
            return any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))
    return False


def fork(niceness: int) -> bool:
    """True in the child, which runs at a lower priority and leaves no zombie when it ends."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    if os.fork():
        return False
    os.nice(niceness)
    return True


def wait_for_children() -> None:
    with suppress(ChildProcessError):
        os.wait()  # with SIGCHLD ignored, this returns only once all of them have ended


def limit_memory(size_bytes: int) -> None:
    """Caps the data of this process and of those that it forks."""
    with suppress(ValueError):  # the limit is lower already
        resource.setrlimit(resource.RLIMIT_DATA, (size_bytes, size_bytes))


def disable_core_dumps() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


@contextmanager
def cpu_time_limit(seconds: float) -> Iterator[None]:
    """Has the kernel kill this process if the block uses more processor time than `seconds`.

    Waiting is not counted, so a busy machine allows all that an idle one does.
    """
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    yield
    signal.setitimer(signal.ITIMER_PROF, 0)


def _cpu_quotas() -> Iterator[int]:
    for group in _cgroups("cpu"):
        quota, _, period = _read(group / "cpu.max").partition(" ")
        if not quota:
            quota, period = _read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():
            yield int(quota) // int(period)


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of its ancestors, in either cgroup version."""
    for line in _read(ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for level in (group, *group.parents):
                yield ROOT / "sys/fs/cgroup" / (controller if controllers else "") / level


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
