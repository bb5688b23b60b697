"""Repeats the launches of kernels whose arrays stay where they are, as a CUDA graph does.

The Python around a launch is slow in a model, since each kernel pushes it out of the caches.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from placeops.registry import Array

from ...threads import recorder
from .thread_pool import Launch, relaunch


def _in_python(_queue: int, _helpers: int, arguments: Any) -> bool:
    _, function, arrays = arguments
    function(*arrays)
    return True


def _takes(arguments: tuple[Any, ...], array: Array) -> bool:
    return any(_takes(x, array) if type(x) is tuple else x is array for x in arguments)


def launches_of(write: Callable[..., None], arrays: Sequence[Array]) -> list[Launch]:
    """Run `write(*arrays)`, and give each launch that this thread made meanwhile."""
    launches: list[Launch] = []
    with recorder.bind(launches.append):
        write(*arrays)
    return launches


def record(
    write: Callable[..., None], arrays: Sequence[Array], *, is_recordable: bool
) -> list[Launch]:
    """Run `write(*arrays)`, and give the launches that do the same again on these arrays.

    A launch that does not take the output fills scratch, such as a padded image, which is not worth
    keeping for each step. Or it is a signal handler's. The one launch is then `write` itself.
    """
    launches = launches_of(write, arrays)
    if is_recordable and launches and all(_takes(taken, arrays[-1]) for _, taken in launches):
        return launches
    return [(_in_python, (1, write, arrays))]


class Recording(NamedTuple):
    launches: Sequence[Launch]
    most_tasks: int

    @classmethod
    def of(cls, launches: Sequence[Launch]) -> "Recording":
        return cls(launches, max((arguments[0] for _, arguments in launches), default=1))

    def replay(self) -> None:
        relaunch(*self)
