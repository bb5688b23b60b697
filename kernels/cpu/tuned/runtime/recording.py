"""Repeats the launches of kernels whose arrays stay where they are, as a CUDA graph does.

The Python around a launch is slow in a model, since each kernel pushes it out of the caches.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from placeops.kernels.common import setting
from placeops.registry import Array

from ...threads import recorder
from .thread_pool import Launch, relaunch


class _GoneError(Exception):
    pass


def _weakly(x: Any) -> Any:
    if type(x) is tuple:
        return tuple(map(_weakly, x))
    return weakref.ref(x) if isinstance(x, np.ndarray) and x.size else x


def _strongly(x: Any) -> Any:
    if type(x) is tuple:
        return tuple(map(_strongly, x))
    if isinstance(x, weakref.ref) and (x := x()) is None:
        raise _GoneError
    return x


def needs_python() -> None:
    """Call this in an `into` that touches its arrays with NumPy, so that a replay calls it too."""
    if record := recorder.get():
        record(None)


def _in_python(_queue: int, _helpers: int, arguments: Any) -> bool:
    _, function, arrays = arguments
    function(*arrays)
    return True


def record(into: Callable[..., None], *arrays: Array) -> list[Launch]:
    """Run `into(*arrays)`, and give the launches that do the same again on these arrays.

    If a launch took an array that did not outlive the call, then Python made or read it, and so
    has a part in the work. The one launch is then `into` itself.
    """
    seen: list[Any] = []
    with setting(recorder, lambda launch: seen.append(_weakly(launch))):
        into(*arrays)
    try:
        launches = list(map(_strongly, seen))
    except _GoneError:
        launches = []
    return launches if launches and all(launches) else [(_in_python, (1, into, arrays))]


class Recording(NamedTuple):
    launches: Sequence[Launch]
    most_tasks: int

    @classmethod
    def of(cls, launches: Sequence[Launch]) -> "Recording":
        return cls(launches, max((arguments[0] for _, arguments in launches), default=1))

    def replay(self) -> None:
        relaunch(*self)
