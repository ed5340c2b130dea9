"""How much memory a run may take. In a container or a Slurm job, that is far less than the host has free."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_LIMIT_FILES = {"": ("", "memory.max"), "memory": ("memory", "memory.limit_in_bytes")}
"""By controller, the folder and the file that hold a limit, in version 2 of Linux's control groups and in version 1."""


def _limits(memberships: Path, groups: Path) -> Iterator[int]:
    """Those of this process's control group, and of each group above it."""
    lines = memberships.read_text().splitlines() if memberships.exists() else []
    for line in lines:
        _, controller, group = line.split(":", 2)
        if controller not in _LIMIT_FILES:
            continue
        folder, name = _LIMIT_FILES[controller]
        own = PurePosixPath(group.lstrip("/"))
        for level in (own, *own.parents):
            path = groups / folder / level / name
            if path.is_file() and (limit := path.read_text().strip()) != "max":
                yield int(limit)


def free_bytes(memberships: Path = Path("/proc/self/cgroup"), groups: Path = Path("/sys/fs/cgroup")) -> int:
    return min([psutil.virtual_memory().available, *_limits(memberships, groups)])
