"""Linux's control groups, through which a container limits a process's memory and CPU time."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

PROC, MOUNT = Path("/proc"), Path("/sys/fs/cgroup")


def folders_of(controller: str) -> Iterator[tuple[int, Path]]:
    """The version and the folder of this process's group and of each ancestor, since all their
    limits apply. A container hides some of these folders."""
    try:
        lines = (PROC / "self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # version 2 names none
            own = Path(group.lstrip("/"))
            for each in (own, *own.parents):
                yield 1 if controllers else 2, MOUNT / controllers / each


def available_cores() -> int:
    """The cores that this process may run on, or its CPU quota rounded up if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1]
    for version, folder in folders_of("cpu"):
        files = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with contextlib.suppress(OSError, ValueError):  # hidden, or "max" for no quota
            quota, period = (int(x) for name in files for x in (folder / name).read_text().split())
            if quota > 0:  # version 1 writes -1 for none
                limits.append(math.ceil(quota / period))
    return min(limits)
