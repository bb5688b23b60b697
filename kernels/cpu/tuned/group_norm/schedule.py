"""Spreads units of work, each summed and then written, over the threads."""

from ...threads import task_count
from ..jit import Progress, Sums, inlined
from ..tasks import await_tasks, share


def schedule(units: int, work_bytes: int) -> tuple[int, int]:
    """The number of tasks, and of parts in each unit. Units are cut only if they are too few."""
    wanted = task_count(work_bytes)
    if units >= wanted:
        return wanted, 1
    parts = -(-wanted // units)
    return 2 * units * parts, parts


@inlined
def assignment(
    progress: Progress, task: int, tasks: int, units: int, parts: int
) -> tuple[int, int, int, bool, bool]:
    """A task's range of units, its part of each, whether it sums, and whether it writes."""
    if parts == 1:
        first, last = share(units, task, tasks)
        return first, last, 0, True, True
    pieces = tasks // 2
    writes = task >= pieces
    if writes:
        await_tasks(progress, pieces)
    unit, part = divmod(task % pieces, parts)
    return unit, unit + 1, part, not writes, writes


@inlined
def gather(partials: Sums, unit: int, parts: int, width: int, index: int) -> float:
    """Add up one of the `width` sums that each part of a unit left."""
    result = 0.0
    for piece in range(unit * parts, (unit + 1) * parts):
        result += partials[piece * width + index]
    return result
