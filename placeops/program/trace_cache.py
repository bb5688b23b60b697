"""A captured function's traces, all of which have one version of what it reads from outside."""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from placeops.registry import Array, InvalidArgumentError, TensorMeta, reason_of
from placeops.registry.internal import brief, lock, recorder_of

from .cache import LRUCache
from .constants import Copy, differences, interned
from .guards import Guards
from .passes import with_defaults
from .reachable import Reachable
from .traced import Traced
from .trees import other_leaves

_REPEATS = 8
"""A function whose traces agree so often does not draw random numbers."""


@dataclass(eq=False)
class GuardedTrace:
    structure: Hashable
    metas: tuple[TensorMeta, ...]
    traced: Traced
    guards: Guards
    copies: list[Copy]
    """Those of its constants that are on a device."""
    checked_for: int = -1
    """The depth of the last enclosing trace that was sure to get today's values from it."""


class TraceCache:
    def __init__(self, function: Callable[..., Any], fallback: str | None) -> None:
        self._function, self._fallback = function, fallback
        self._recent = LRUCache[GuardedTrace]()
        self._alive = weakref.WeakSet[GuardedTrace]()
        """Also has those that only a replay still holds."""

    def get(self, structure: Hashable, arrays: Sequence[Array]) -> GuardedTrace:
        metas = tuple(map(TensorMeta.of, arrays))
        try:
            found = self._recent.get((structure, metas))
        except TypeError as error:
            raise InvalidArgumentError(
                "an argument of a captured function that is not an array is part of its signature, "
                f"and so must be hashable.\n{reason_of(error)}"
            ) from None
        if found and found.guards.hold() and (enclosing := recorder_of(arrays)):
            if found.checked_for != enclosing.depth and found.guards.is_in_doubt(found.guards):
                self._check([found], found.guards)
            found.checked_for = enclosing.depth
        if found and found.guards.hold():
            return found
        new = self._trace(structure, metas)
        if found and self._confirms(new, found):
            return found
        if found:
            self._revoke([x for x in self._current() if not x.guards.hold()])
        self._require_one_version(new)
        if not new.traced.enclosing:
            self._recent.put((structure, metas), new)
            with lock:
                self._alive.add(new)
        return new

    def _current(self) -> list[GuardedTrace]:
        with lock:
            return [each for each in self._alive if not each.guards.is_revoked]

    def _revoke(self, traces: Sequence[GuardedTrace]) -> None:
        for each in traces:
            each.guards.revoke()
        self._recent.keep_only(lambda each: not each.guards.is_revoked)

    def _trace(self, structure: Hashable, metas: tuple[TensorMeta, ...]) -> GuardedTrace:
        others = [each for each in self._current() if each.guards.hold()]
        before = Reachable(roots := [self._function, *other_leaves(structure)])
        traced = Traced.of(self._function, structure, metas)
        traced.program, copies = interned(with_defaults(traced.program, fallback=self._fallback))
        guards = Guards(before, Reachable(roots), traced.program)
        for each in others:
            each.guards.follow(guards)
        return GuardedTrace(structure, metas, traced, guards, copies)

    def _confirms(self, new: GuardedTrace, old: GuardedTrace) -> bool:
        """Whether a new trace shows that an old one of its signature still serves."""
        if new.traced.enclosing:
            return False
        changed = _differences(old, new)
        if changed and old.guards.only_guesses_changed():  # it may just draw random numbers
            changed -= _differences(new, self._trace(old.structure, old.metas))
        if not changed:
            old.guards = new.guards.succeeding(old.guards)
        return not changed

    def _require_one_version(self, new: GuardedTrace) -> None:
        """Check the earlier traces whose guards cannot vouch for them.

        One stands for all that have the new one's other arguments and the same kinds of op, and
        one for the rest. So the number of traces stays proportional to that of the signatures.
        """
        doubted: dict[Hashable, list[GuardedTrace]] = {}
        for each in self._current():
            if not each.guards.hold() or each.guards.is_in_doubt(new.guards):
                ops = frozenset(x.op for x in each.traced.program.instructions)
                doubted.setdefault(each.structure == new.structure and ops, []).append(each)
        for traces in doubted.values():
            self._check(traces, new.guards)

    def _check(self, traces: Sequence[GuardedTrace], now: Guards) -> None:
        """Trace the one with the most constants again, and revoke all if it has changed."""
        old = max(traces, key=lambda each: each.guards.constant_size)
        overwritten = old.guards.overwritten(now) if old.guards.hold() else []
        again = functools.partial(self._trace, old.structure, old.metas)
        if self._confirms(new := again(), old):
            return
        if overwritten and not any(_differences(new, again()) for _ in range(_REPEATS)):
            raise InvalidArgumentError(
                f"{brief(overwritten[0])}, which this function reads from outside, was changed "
                "in place after a trace took its values, so a new trace would get others."
                "\nPass it as an argument, assign a new array to its name, or capture again."
            )
        self._revoke(traces)


def _differences(a: GuardedTrace, b: GuardedTrace) -> set[Hashable]:
    in_result = {"result"} if a.traced.result != b.traced.result else set()
    return {*differences(a.traced.program, b.traced.program), *in_result}
