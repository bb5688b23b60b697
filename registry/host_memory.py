"""Refuses a large allocation that the host could not fill.

Linux lends address space that it does not have, so the allocation itself succeeds, and the process
is killed later, while it writes. Other systems fail the allocation, or page.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from . import cgroups
from .errors import OutOfMemoryError

CHECKED_FROM = 64 * 2**20
"""The smallest size in bytes that is checked. There the check costs under 1% of the writing."""

_CGROUP_FILES = {  # by version
    2: ("memory.max", "memory.current", ""),
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def _figures(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}


def _room_in_cgroups(below: int) -> Iterator[int]:
    """The bytes left under each memory limit on this process's cgroup and its ancestors."""
    for version, folder in cgroups.folders_of("memory"):
        limit_file, usage_file, prefix = _CGROUP_FILES[version]
        with contextlib.suppress(OSError, ValueError, KeyError):  # not mounted, or no limit
            if (limit := int((folder / limit_file).read_text())) < below:
                stat = _figures(folder / "memory.stat")
                file_cache = stat[f"{prefix}active_file"] + stat[f"{prefix}inactive_file"]
                reclaimable = file_cache + stat.get("slab_reclaimable", 0)
                yield max(limit - int((folder / usage_file).read_text()) + reclaimable, 0)


def available_bytes() -> int | None:
    """How much more this process can write before it is killed, or None if nothing says."""
    try:
        system = _figures(cgroups.PROC / "meminfo")
        total, room, swap = (
            1024 * system[f"{x}:"] for x in ("MemTotal", "MemAvailable", "SwapFree")
        )
    except (OSError, ValueError, KeyError):
        return None
    return min([room, *_room_in_cgroups(below=total)]) + swap


def require_host_memory(size: int) -> None:
    """Call this before allocating `size` bytes on the host that will all be written."""
    if size >= CHECKED_FROM and (room := available_bytes()) is not None and size > room:
        raise OutOfMemoryError(
            f"It needs {size / 2**30:,.2f} GiB of host memory, and {room / 2**30:,.2f} GiB is free."
        )
