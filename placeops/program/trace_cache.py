"""A captured function's traces, all of which have one version of what it reads from outside."""

import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from placeops.registry import Array, InvalidArgumentError, TensorMeta, reason_of
from placeops.registry.internal import brief, lock, recorder_of

from .cache import LRUCache
from .constants import Copy, differences, interned
from .guards import Guards, IdleChanges
from .passes import with_defaults
from .reachable import Names, Reachable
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
        self._function, self._fallback, self._names = function, fallback, Names()
        self._recent = LRUCache[GuardedTrace]()
        self._alive = weakref.WeakSet[GuardedTrace]()
        """Also has those that only a replay still holds."""
        self._noise = set[Hashable]()
        """Where traces differ although nothing has changed, as those with random numbers do."""

    def get(self, structure: Hashable, arrays: Sequence[Array]) -> GuardedTrace:
        metas = tuple(map(TensorMeta.of, arrays))
        try:
            found = self._recent.get((structure, metas))
        except TypeError as error:
            raise InvalidArgumentError(
                "an argument of a captured function that is not an array is part of its signature, "
                f"and so must be hashable.\n{reason_of(error)}"
            ) from None
        if found and found.guards.hold():
            if (enclosing := recorder_of(arrays)) and found.checked_for != enclosing.depth:
                self._require_one_version([found], found.guards)
                found.checked_for = enclosing.depth
            if not found.guards.is_suspect:
                return found
        is_changed: bool | None = None
        if found:
            new, is_changed = self._instead_of(found)
            found.guards.is_revoked = new is not found
        else:
            new = self._trace(structure, metas)
        self._drop_outdated(is_changed=is_changed)
        if new is found:
            return new
        # Signatures that only draw other numbers would have each other traced again for ever.
        self._require_one_version(self._current(), new.guards, trusts_abridged=is_changed is False)
        if not new.traced.enclosing:
            self._recent.put((structure, metas), new)
            with lock:
                self._alive.add(new)
        return new

    def _current(self) -> list[GuardedTrace]:
        with lock:
            return [each for each in self._alive if not each.guards.is_revoked]

    def _trace(
        self,
        structure: Hashable,
        metas: tuple[TensorMeta, ...],
        earlier: Guards | None = None,
        idle: IdleChanges | None = None,
    ) -> GuardedTrace:
        roots, idle = [self._function, *other_leaves(structure)], idle or IdleChanges()
        others = [each for each in self._current() if each.guards.hold()]
        has_threads = threading.active_count() > 1
        before = Reachable(roots, self._names, idle.skips)
        traced = Traced.of(self._function, structure, metas)
        traced.program, copies = interned(with_defaults(traced.program, fallback=self._fallback))
        after = Reachable(roots, self._names, idle.skips)
        guards = Guards(before, after, traced.program)
        guards.idle_changes, guards.has_noise = idle, bool(self._noise)
        guards.is_suspect = has_threads and guards.may_have_raced(earlier)
        for each in () if guards.is_suspect else others:
            each.guards.follow(guards, is_repeat=earlier is not None)
        return GuardedTrace(structure, metas, traced, guards, copies)

    def _again(self, old: GuardedTrace, idle: IdleChanges | None = None) -> GuardedTrace:
        return self._trace(old.structure, old.metas, old.guards, idle)

    def _instead_of(self, old: GuardedTrace) -> tuple[GuardedTrace, bool]:
        """Trace again, and tell whether that is a new version. The old trace stays if it serves."""
        is_assigned, idle = old.guards.is_assigned(), old.guards.counting_changes()
        new = self._again(old, idle)
        changed = _differences(old, new)
        if not (changed or new.traced.enclosing):
            old.guards = new.guards
            return old, False
        if old.guards.is_suspect and new.guards.hold() and not changed <= self._noise:
            first, new = new, self._again(new, idle)
            self._noise |= _differences(first, new) if new.guards.hold() else set()
        if changed and changed <= self._noise:
            return new, is_assigned
        new.guards.idle_changes = IdleChanges()
        return self._again(new) if idle.may_skip() else new, True  # it may read what was skipped

    def _drop_outdated(self, *, is_changed: bool | None) -> None:
        """Free the old version if there is a new one. If that is not known, one trace tells."""
        failing = [x for x in self._current() if not (x.guards.is_suspect or x.guards.hold())]
        for each in failing:
            each.guards.suspect()
        if is_changed is None and failing:
            try:
                _, is_changed = self._instead_of(max(failing, key=lambda x: x.guards.constant_size))
            except Exception:  # that signature no longer fits, and this call did not ask for it
                is_changed = True
        if is_changed:
            for each in self._current():
                each.guards.is_revoked |= each.guards.is_suspect
            self._recent.keep_only(lambda each: not each.guards.is_revoked)

    def _require_one_version(
        self, traces: Sequence[GuardedTrace], now: Guards, *, trusts_abridged: bool = False
    ) -> None:
        """See that none of these serves another version than a trace that is made now.

        One whose guards cannot vouch for it is traced again before its next call.
        """
        overwritten = {x: x.guards.overwritten(now) for x in traces if x.guards.hold()}
        if any(overwritten.values()):
            self._refuse_if_read(overwritten)
        for each, arrays in overwritten.items():
            if arrays or (each.guards.is_abridged and not trusts_abridged):
                each.guards.suspect()

    def _refuse_if_read(self, overwritten: Mapping[GuardedTrace, Sequence[Array]]) -> None:
        """Raise if the likeliest reader of an array that was written to now has other constants."""
        old, array = max(
            ((each, array) for each, arrays in overwritten.items() for array in arrays),
            key=lambda pair: (id(pair[1]) in pair[0].guards.taken, pair[0].guards.constant_size),
        )
        try:
            changed = _differences(old, new := self._again(old))
            is_read = changed and all(type(each) is int for each in changed)
            is_read = is_read and not any(
                _differences(new, self._again(old)) for _ in range(_REPEATS)
            )
        except Exception:  # that signature's own next call will say why
            return
        if is_read:
            raise InvalidArgumentError(
                f"{brief(array)}, which this function reads from outside, was changed "
                "in place after a trace took its values, so a new trace would get others."
                "\nPass it as an argument, assign a new array to its name, or capture again."
            )


def _differences(a: GuardedTrace, b: GuardedTrace) -> set[Hashable]:
    in_result = {"result"} if a.traced.result != b.traced.result else set()
    return {*differences(a.traced.program, b.traced.program), *in_result}
