"""Lets tools such as tracing watch the calls and copies that are made inside a block.

Work that inherits the block's context is watched too, such as an asyncio task or `to_thread` call.
So an observer may be called from several threads at once.
"""

import functools
from collections.abc import Callable, Sized
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

from .backends import Place
from .meta import Array
from .scoped import ScopedValue

T = TypeVar("T")


class Observer:
    """A watcher of calls.

    Each method returns `proceed()`, called once, or does that work itself.
    """

    def on_call(self, plan: Any, inputs: tuple[Array, ...], proceed: Callable[[], Any]) -> Any:
        """Wraps a call. `plan` has the checked `call`, the `kernel`, its `ctx` and the `place`."""
        return proceed()

    def on_copy(
        self, array: Array, source: Place, target: Place, proceed: Callable[[], Array]
    ) -> Array:
        return proceed()


_observers = ScopedValue[Observer]()
watching: Sized = _observers.by_block
"""The observers of all threads. While it is empty, a call pays only for looking at it."""


def observe(observer: Observer | None) -> AbstractContextManager[object]:
    """Add an observer for a block. None hides the block from all, as for their own calls."""
    return _observers.bind(observer)


def notify(event: str, proceed: Callable[[], Any], *details: Any) -> Any:
    for observer in _observers.all():
        if observer is None:
            break
        proceed = functools.partial(getattr(observer, event), *details, proceed)
    return proceed()


_frames: ContextVar[tuple[tuple[object, Any], ...]] = ContextVar("frames", default=())


class CallStack(Generic[T]):
    """An observer's notes on the calls in progress. Each thread or task sees only its own."""

    def frames(self) -> list[T]:
        """This observer's frames, the outermost first."""
        return [frame for owner, frame in _frames.get() if owner is self]

    def run(self, frame: T, proceed: Callable[[], Any]) -> Any:
        outer = _frames.get()
        try:
            _frames.set((*outer, (self, frame)))
            return proceed()
        finally:
            _frames.set(outer)
