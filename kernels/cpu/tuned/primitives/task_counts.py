"""Into how many tasks the primitives cut their work, which is mostly to stream memory."""

from ...threads import task_count, thread_count

_LONG_TASK_BYTES = 8 * 1024 * 1024


def stream_tasks(work_bytes: int) -> int:
    """One for each thread, unless those would be long.

    A thread then tends to get the same part of each array, which is still in its own cache.
    """
    rounds = max(work_bytes // (_LONG_TASK_BYTES * thread_count()), 1)
    return min(task_count(work_bytes), rounds * thread_count())
