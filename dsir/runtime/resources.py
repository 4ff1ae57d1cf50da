"""What this process may use: how many workers fit in its cores and memory, and its file systems.

Containers, Slurm and systemd set their limits with control groups (cgroups), and a limit on a group also
binds the groups below it. joblib and Ray read only the topmost group, so the groups are read here.
"""

import math
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

PROCESS_FOLDER = Path("/proc/self")

# Peak memory in bytes, rounded up from benchmarks/worker_memory.py.
BASE_BYTES = 600_000_000  # code, the model and samples
THREAD_BYTES = 200_000_000  # one worker's buffers
PROCESS_BYTES = 500_000_000  # a worker that is a process of its own, as with Ray or joblib


def default_workers() -> int:
    """Return the number of threads to use without --workers: one for each usable core, if memory allows."""
    return within_limits(visible_cores(), THREAD_BYTES)


def within_limits(workers: int, bytes_each: int, reserved_bytes: int = BASE_BYTES) -> int:
    """Reduce `workers` to what the CPU quota and the memory allow, but to no fewer than one.

    A worker takes `bytes_each`, and `reserved_bytes` are needed besides. A part of a core counts as one.
    """
    if (quota := cpu_quota()) is not None:
        workers = min(workers, math.ceil(quota))
    if (memory := memory_limit()) is not None:
        workers = min(workers, (memory - reserved_bytes) // bytes_each)
    return max(workers, 1)


def visible_cores() -> int:
    """Return the number of cores that this process may be scheduled on, whatever its CPU quota."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def cpu_quota() -> float | None:
    """Return the CPU time that this process's groups allow, in cores, or None if they set no quota."""
    quotas = []
    for group in _groups("cpu"):
        version_2 = _words(group / "cpu.max")
        version_1 = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        match version_2 or version_1:
            case [quota, period] if quota.isdecimal():  # no quota is written as "max" or -1
                quotas.append(int(quota) / int(period))
    return min(quotas, default=None)


def memory_limit() -> int | None:
    """Return the bytes of memory that the machine has and this process's groups allow, if known."""
    limits = []
    for group in _groups("memory"):
        # Above memory.high, a process is not killed but all but stopped.
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limits += [int(word) for word in _words(group / name) if word.isdecimal()]
        # Version 1 also tells the limit of the groups above, which a container cannot see.
        statistics = _words(group / "memory.stat")
        if "hierarchical_memory_limit" in statistics:
            limits.append(int(statistics[statistics.index("hierarchical_memory_limit") + 1]))
    with suppress(AttributeError, OSError, ValueError):  # not every system has these names
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min((limit for limit in limits if limit > 0), default=None)


def _groups(controller: str) -> list[Path]:
    """List the folders of this process's group for "cpu" or "memory", and of the visible groups above it."""
    memberships = _memberships()
    folders = []
    for mount in mounts():
        if mount.kind == "cgroup2":
            group = memberships.get("")
        elif mount.kind == "cgroup" and controller in mount.options:
            group = memberships.get(controller)
        else:
            continue
        # A container may have only its own part of the hierarchy mounted.
        if group is not None and group.is_relative_to(mount.root) and ".." not in group.parts:
            below = group.relative_to(mount.root)
            folders += [mount.point / level for level in (below, *below.parents)]
    return folders


def _memberships() -> dict[str, Path]:
    """Return this process's group for each controller of cgroup v1, and under "" its group in cgroup v2."""
    groups = {}
    for line in _text(PROCESS_FOLDER / "cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        for controller in controllers.split(","):
            groups[controller] = Path(group)
    return groups


@dataclass(frozen=True)
class Mount:
    point: Path  # where it is mounted
    root: Path  # the folder of the file system that appears there
    kind: str  # such as ext4, nfs4 or cgroup2
    options: list[str]  # of the file system; for cgroup v1, they name its controllers


def mounts() -> list[Mount]:
    """List every mount, in the order of mounting. The list is empty on systems other than Linux."""
    table = []
    for line in _text(PROCESS_FOLDER / "mountinfo").split("\n"):
        # See proc_pid_mountinfo(5). A lone hyphen ends a list of optional fields.
        before, separator, after = line.partition(" - ")
        if separator:
            root, point = before.split(" ")[3:5]
            kind, *_, options = after.split(" ")
            table.append(Mount(_unescaped(point), _unescaped(root), kind, options.split(",")))
    return table


def file_system_of(path: Path) -> str:
    """Return the kind of file system that holds a path, or "" if that is unknown."""
    resolved = path.resolve()
    kinds = {mount.point: mount.kind for mount in mounts()}  # a later mount hides an earlier one
    for folder in (resolved, *resolved.parents):
        if folder in kinds:
            return kinds[folder]
    return ""


def _unescaped(field: str) -> Path:
    """Undo the octal escapes in which Linux writes a path's white space and backslashes."""
    return Path(re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), field))


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    """Return a file's text, or "" if it is missing or cannot be read."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
