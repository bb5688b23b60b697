"""The lock that guards the registry's tables, also across a fork, and the cache of plans."""

import contextlib
import functools
import logging  # noqa: F401 (for the order of the fork hooks)
import os
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from .scoped import ScopedValue

T = TypeVar("T")
lock = threading.RLock()

_busy_threads = ScopedValue[int]()
_LONGEST_FORK_DELAY = 120


def delay_fork() -> contextlib.AbstractContextManager[object]:
    """Make a fork in another thread wait. For imports and compiles, whose locks it would copy.

    Call it in the `with` statement itself: a fork waits for as long as the block is referred to.
    """
    with lock:
        return _busy_threads.bind(threading.get_ident())


def _before_fork() -> None:
    lock.acquire()
    own, deadline = {threading.get_ident()}, time.monotonic() + _LONGEST_FORK_DELAY
    while set(_busy_threads.by_block.values()) - own and time.monotonic() < deadline:
        threading.Condition(lock).wait(0.001)  # a sleep without the lock


# Later hooks run first. If logging's took its lock before this wait, a compile could never end.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=lock.release, after_in_child=lock.release
    )


class cached_property(functools.cached_property[T]):  # noqa: N801, TID251
    """A cached property without Python 3.11's lock, which a fork could copy while it is held."""

    def __init__(self, function: Callable[[Any], T]) -> None:
        super().__init__(function)
        self.lock = contextlib.nullcontext()


class PlanCache:
    """The plans by call signature, with the oldest dropped first. Readers take no lock.

    Plans that differ only in a float, such as a learning rate, are a family, which has a limit of
    its own. So a float that never repeats pushes out only its own kind.
    """

    FAMILY_SIZE = 64

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.plans: dict[Hashable, Any] = {}
        self.layout_readers: dict[type, Any] = {}
        """Each back end's `layout_of`, keyed by its arrays' type."""
        self.generation = 0
        self._families: dict[Hashable, list[Hashable]] = {}
        self._family_of: dict[Hashable, Hashable] = {}

    def store(self, signature: Hashable, family: Hashable, plan: Any, generation: int) -> None:
        """Keep a plan, unless a registration overtook it while it was being made."""
        with lock:
            if generation != self.generation or signature in self.plans:
                return
            try:
                self._add(signature, family, plan)
            except BaseException:  # Ctrl-C, after which the tables may disagree
                self.invalidate()
                raise

    def _add(self, signature: Hashable, family: Hashable, plan: Any) -> None:
        if len(members := self._families.get(family, [])) >= self.FAMILY_SIZE:
            older = members[: self.FAMILY_SIZE // 2]
            self._drop(min(older, key=lambda each: self.plans[each].runs))
        elif len(self.plans) >= self.capacity:
            self._drop(next(iter(self.plans)))
        self.plans[signature], self._family_of[signature] = plan, family
        self._families.setdefault(family, []).append(signature)

    def _drop(self, signature: Hashable) -> None:
        family = self._family_of.pop(signature)
        self._families[family].remove(signature)
        if not self._families[family]:
            del self._families[family]
        del self.plans[signature]

    def invalidate(self) -> None:
        with lock:
            self.generation += 1
            self._families, self._family_of = {}, {}
            self.plans.clear()
            self.layout_readers.clear()


plan_cache = PlanCache(capacity=4096)


def forget_plans() -> None:
    """Plan every signature afresh. A back end calls this when a setting changes its staging."""
    plan_cache.invalidate()
