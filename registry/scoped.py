"""Values that hold for one `with` block, and that no Ctrl-C can leave set.

An interrupt can land inside an `__enter__` or `__exit__` that is written in Python, and so skip the
reset. Here the block is a lock, which C takes and releases, and a value counts only while its lock
is held. So there is nothing to reset.
"""

import threading
import weakref
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Generic, TypeAlias, TypeVar

T = TypeVar("T")
_Block: TypeAlias = "weakref.ref[threading.Lock]"


class ScopedValue(Generic[T]):
    """A context variable that is set for one `with` block at a time, and is None outside them."""

    def __init__(self) -> None:
        self.by_block: dict[_Block, T] = {}
        """The values in all threads. An entry goes as its block is freed, by a callback in C."""
        self._blocks = ContextVar[tuple[_Block, ...]]("blocks", default=())

    def bind(self, value: T | None) -> AbstractContextManager[object]:
        """A block in which this thread, and the tasks that it starts, get this value.

        Call it in the `with` statement itself: a block nests where it was made.
        """
        lock = threading.Lock()
        try:
            if value is None:
                block = weakref.ref(lock)
            else:
                self.by_block[block := weakref.ref(lock, self.by_block.pop)] = value
            self._blocks.set((block, *[outer for outer in self._blocks.get() if outer()]))
            return lock
        finally:
            del lock  # which an interrupt's traceback would keep

    def get(self) -> T | None:
        """The innermost block's value."""
        if self.by_block:
            for block in filter(_is_open, self._blocks.get()):
                return self.by_block.get(block)
        return None

    def all(self) -> list[T | None]:
        """The value of each block around the caller, the innermost first."""
        return [self.by_block.get(block) for block in self._blocks.get() if _is_open(block)]


def _is_open(block: _Block) -> bool:
    return getattr(block(), "locked", bool)()  # with no variable for a traceback to keep
