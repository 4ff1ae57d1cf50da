"""The file systems that this process has mounted, as Linux lists them."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

PROCESS_FOLDER = Path("/proc/self")


@dataclass(frozen=True)
class Mount:
    point: Path  # where it is mounted
    root: Path  # the folder of the file system that appears there
    kind: str  # such as ext4, nfs4 or cgroup2
    options: list[str]  # of the file system; for cgroup v1, they name its controllers


def mounts() -> list[Mount]:
    """Every mount, in the order of mounting. The list is empty on systems other than Linux."""
    try:
        table = os.fsdecode((PROCESS_FOLDER / "mountinfo").read_bytes())
    except OSError:
        return []
    found = []
    for line in table.split("\n"):
        # See proc_pid_mountinfo(5). A lone hyphen ends a list of optional fields.
        before, separator, after = line.partition(" - ")
        if separator:
            root, point = before.split(" ")[3:5]
            kind, *_, options = after.split(" ")
            found.append(Mount(_unescaped(point), _unescaped(root), kind, options.split(",")))
    return found


def file_system_of(path: Path) -> str:
    """The kind of file system that holds a path, or "" if that is unknown."""
    resolved = path.resolve()
    kinds = {mount.point: mount.kind for mount in mounts()}  # a later mount hides an earlier one
    for folder in (resolved, *resolved.parents):
        if folder in kinds:
            return kinds[folder]
    return ""


def _unescaped(field: str) -> Path:
    """The kernel writes white space and backslashes in a path as octal escapes."""
    return Path(re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), field))
