"""A captured function's traces, all of which have one version of what it reads from outside."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from placeops.registry import Array, InvalidArgumentError, TensorMeta, reason_of
from placeops.registry.internal import brief, lock, recorder_of

from .cache import LRUCache
from .constants import Copy, differences, interned, may_be_versions
from .guards import Guards
from .passes import with_defaults
from .reachable import Reachable
from .traced import Traced
from .trees import other_leaves


@dataclass(eq=False)
class GuardedTrace:
    structure: Hashable
    metas: tuple[TensorMeta, ...]
    traced: Traced
    guards: Guards
    copies: list[Copy]
    """Those of its constants that are on a device."""


class TraceCache:
    def __init__(self, function: Callable[..., Any], fallback: str | None) -> None:
        self._function, self._fallback = function, fallback
        self._recent = LRUCache[GuardedTrace]()
        self._alive = weakref.WeakSet[GuardedTrace]()
        """Also has those that only a replay still holds."""
        self._enclosing_depth = -1
        """Identifies the last enclosing trace for which the others were checked."""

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
            self._check_for(enclosing.depth, found)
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

    def _check_for(self, enclosing_depth: int, found: GuardedTrace) -> None:
        """An enclosing trace takes today's values of all else that it reads."""
        if enclosing_depth != self._enclosing_depth:
            now = self._reachable(found.structure)
            self._require_one_version(replace(found, guards=Guards(now, now, found.traced.program)))
            self._enclosing_depth = enclosing_depth

    def _reachable(self, structure: Hashable) -> Reachable:
        return Reachable([self._function, *other_leaves(structure)])

    def _current(self) -> list[GuardedTrace]:
        with lock:
            return [each for each in self._alive if not each.guards.is_revoked]

    def _revoke(self, traces: Sequence[GuardedTrace]) -> None:
        for each in traces:
            each.guards.revoke()
        self._recent.keep_only(lambda each: not each.guards.is_revoked)

    def _trace(self, structure: Hashable, metas: tuple[TensorMeta, ...]) -> GuardedTrace:
        others = [each for each in self._current() if each.guards.hold()]
        before = self._reachable(structure)
        traced = Traced.of(self._function, structure, metas)
        for each in others:
            each.guards.forget_changed()  # the function itself has written those
        traced.program, copies = interned(with_defaults(traced.program, fallback=self._fallback))
        guards = Guards(before, self._reachable(structure), traced.program)
        return GuardedTrace(structure, metas, traced, guards, copies)

    def _confirms(self, new: GuardedTrace, old: GuardedTrace) -> bool:
        """Whether a new trace shows that an old one of its signature still serves."""
        if new.traced.enclosing or new.traced.result != old.traced.result:
            return False
        changed = differences(old.traced.program, new.traced.program)
        if changed and old.guards.only_guesses_changed():  # it may just draw random numbers
            again = self._trace(old.structure, old.metas)
            changed -= differences(new.traced.program, again.traced.program)
        if not changed:
            old.guards = new.guards.succeeding(old.guards)
        return not changed

    def _require_one_version(self, new: GuardedTrace) -> None:
        """Check the earlier traces whose guards cannot vouch for them, by tracing some again.

        Among those with the same other arguments and the same kinds of op, the one with the most
        constants stands for all.
        """
        doubted: dict[Hashable, list[GuardedTrace]] = {}
        for each in self._current():
            program, is_sibling = each.traced.program, each.structure == new.structure
            if (
                not each.guards.hold()
                or each.guards.is_in_doubt(new.guards)
                or (is_sibling and may_be_versions(program, new.traced.program))
            ):
                ops = frozenset(instruction.op for instruction in program.instructions)
                doubted.setdefault((each.structure, ops), []).append(each)
        for traces in doubted.values():
            old = max(traces, key=lambda each: each.guards.constant_size)
            overwritten = old.guards.overwritten(new.guards) if old.guards.hold() else []
            if self._confirms(self._trace(old.structure, old.metas), old):
                continue
            if overwritten:
                raise InvalidArgumentError(
                    f"{brief(overwritten[0])}, which this function reads from outside, was changed "
                    "in place after a trace took its values, so a new trace would get others."
                    "\nPass it as an argument, assign a new array to its name, or capture again."
                )
            self._revoke(traces)
