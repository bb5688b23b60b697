"""A captured function's traces, all of which have one version of what it reads from outside."""

import functools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from placeops.registry import (
    Array,
    InvalidArgumentError,
    Shape,
    TensorMeta,
    is_symbolic,
    listed,
    reason_of,
)
from placeops.registry.internal import brief, lock, recorder_of

from .cache import LRUCache
from .constants import Copy, interned
from .fingerprint import FORM, Fingerprint
from .guards import Guards, IdleChanges
from .ir import Program
from .passes import with_defaults
from .reachable import Names, Reachable
from .shapes import Domain, Pattern, SizeHistory
from .symbolic import NOT_READY, Log, with_symbols
from .traced import Traced
from .trees import other_leaves

_REPEATS = 8
"""A function whose traces agree so often does not draw random numbers."""


class _Signature(NamedTuple):
    """What a function is traced for."""

    structure: Hashable
    metas: tuple[TensorMeta, ...]
    pattern: Pattern | None
    """None if the sizes are symbols of an enclosing trace, which then gets the guards."""

    @property
    def kind(self) -> Hashable:
        """All but the sizes."""
        return self.structure, *((x.dtype, x.ndim) for x in self.metas)


@dataclass(eq=False)
class GuardedTrace:
    signature: _Signature
    key: int
    """The hash of its kind."""
    domain: Domain
    traced: Traced
    guards: Guards
    fingerprint: Fingerprint
    copies: list[Copy]
    """Those of its constants that are on a device."""
    checked_for: int = -1
    """The depth of the last enclosing trace that was sure to get today's values from it."""


class _Retired(NamedTuple):
    """What is kept of an outdated trace, to tell from the next one which changes mattered."""

    key: int
    """The hash of its kind, since a signature may hold a whole model."""
    domain: Domain
    guards: Guards
    fingerprint: Fingerprint


class TraceCache:
    def __init__(self, function: Callable[..., Any], log: Log, **defaults: Any) -> None:
        """`defaults` are fields for the instructions that have none of their own."""
        self._function, self._defaults, self._log, self._names = function, defaults, log, Names()
        self._recent, self._retired = LRUCache[GuardedTrace](), LRUCache[_Retired]()
        self._histories = LRUCache[SizeHistory]()
        self._alive = weakref.WeakSet[GuardedTrace]()
        """Also has those that only a replay still holds."""
        self._noise = set[Hashable]()
        """Where traces differ although nothing has changed, as those with random numbers do."""

    def get(self, structure: Hashable, arrays: Sequence[Array]) -> GuardedTrace:
        signature = _Signature(structure, tuple(map(TensorMeta.of, arrays)), None)
        shapes, kind = [x.shape for x in signature.metas], signature.kind
        try:
            key = hash(kind)
        except TypeError as error:
            raise InvalidArgumentError(
                "an argument of a captured function that is not an array is part of its signature, "
                f"and so must be hashable.\n{reason_of(error)}"
            ) from None
        if is_symbolic(shapes):
            return self._renew(signature, None)
        found = self._recent.find(
            lambda x: x.key == key and x.domain.admits(shapes) and x.signature.kind == kind
        )
        if found and found.guards.hold():
            if (enclosing := recorder_of(arrays)) and found.checked_for != enclosing.depth:
                self._require_one_version([found], found.guards)
                found.checked_for = enclosing.depth
            if not found.guards.is_suspect:
                return found
        old = found or self._retired.find(lambda x: x.key == key and x.domain.admits(shapes))
        self._log.append(self._reason(key, shapes, old))
        if not (history := self._histories.get(key)):
            self._histories.put(key, history := SizeHistory(shapes))
        pattern = old.domain.pattern if old else history.pattern(shapes)
        new = self._renew(signature._replace(pattern=pattern), old)
        if not new.traced.enclosing:
            self._recent.put(new, new)
            with lock:
                self._alive.add(new)
        return new

    def _reason(
        self, key: int, shapes: Sequence[Shape], old: GuardedTrace | _Retired | None
    ) -> str:
        if old and (names := old.guards.changed_names()):
            return f"what it can read from outside has changed: {listed(names, 3)}"
        if old:
            return "what it can read from outside may have changed"
        if latest := self._recent.find(lambda each: each.key == key):
            labels = [f"array {k}" for k in range(len(shapes))]
            return latest.domain.why_not(shapes, labels) or NOT_READY
        if self._histories.get(key):
            return NOT_READY
        if self._log:
            return "a dtype, a rank, or an argument that is not an array is new"
        return "the first call"

    def _renew(self, signature: _Signature, old: GuardedTrace | _Retired | None) -> GuardedTrace:
        """Trace a signature, and bring the others to the version that it gets."""
        others = [each.guards for each in self._current() if each.guards.hold()]
        if old:
            new, is_changed = self._again(signature, old)
            is_idle = not is_changed
        else:
            new, is_changed, is_idle = self._trace(signature), False, False
        for each in others:
            each.follow(new.guards, is_idle=is_idle)
        if (
            isinstance(old, GuardedTrace)
            and not old.fingerprint.differences(new.fingerprint)
            and not new.traced.enclosing
        ):
            old.guards, new = new.guards, old  # it is already bound
        elif old:
            old.guards.is_revoked = True
            self._retired.keep_only(lambda each: each is not old)
        self._retire_outdated(new, is_changed=is_changed)
        if new is not old:
            self._require_one_version(self._current(), new.guards, trusts_skips=is_idle)
        return new

    def _current(self) -> list[GuardedTrace]:
        with lock:
            return [each for each in self._alive if not each.guards.is_revoked]

    def _reachable(self, structure: Hashable, idle: IdleChanges) -> Reachable:
        return Reachable([self._function, *other_leaves(structure)], self._names, idle.skips)

    def _trace(self, signature: _Signature, idle: IdleChanges | None = None) -> GuardedTrace:
        structure, metas, pattern = signature
        before, results = self._reachable(structure, idle := idle or IdleChanges()), []

        def make(metas: Sequence[TensorMeta]) -> Program:
            results.append((traced := Traced.of(self._function, structure, metas)).result)
            return with_defaults(traced.program, **self._defaults)

        program = make(metas) if pattern is None else with_symbols(make, metas, pattern, self._log)
        traced = Traced(program, results[-1])
        traced.program, copies, digests = interned(program)
        guards = Guards(before, self._reachable(structure, idle), traced.program, idle)
        key, domain = hash(signature.kind), program.domain
        return GuardedTrace(
            signature, key, domain, traced, guards, Fingerprint(traced, digests), copies
        )

    def _again(
        self, signature: _Signature, old: GuardedTrace | _Retired
    ) -> tuple[GuardedTrace, bool]:
        """Trace a signature again, and tell whether that gives a new version."""
        trace, guards = functools.partial(self._trace, signature), old.guards
        guards.suspect()
        new = trace(idle := guards.idle_changes)
        changed = old.fingerprint.differences(new.fingerprint)
        if not changed <= self._noise and guards.changed_only_itself() and new.guards.hold():
            first, new = new, trace(idle)
            first.guards.follow(new.guards, is_idle=True)
            first.guards.suspect()
            if first.guards.changed_only_itself() and new.guards.hold():
                self._noise |= first.fingerprint.differences(new.fingerprint)
        if not changed <= self._noise:  # it may now read what was skipped
            new = trace() if idle.skipped() else new
            new.guards.idle_changes = IdleChanges()
            return new, True
        # Noise hides whether it reads what has changed, so then only its own writes count.
        counts = guards.counting_changes(new.guards, only_own=bool(changed))
        new.guards.idle_changes = counts
        if counts.skipped() != idle.skipped():
            new.guards.keep_to(self._reachable(signature.structure, counts))
        return new, False

    def _retire_outdated(self, new: GuardedTrace, *, is_changed: bool) -> None:
        """Free the traces that may have an old version, if anything has changed."""
        doubtful = [each for each in self._current() if each is not new and not each.guards.hold()]
        if is_changed or any(each.guards.changed() for each in doubtful):
            for each in doubtful:
                (guards := each.guards).suspect()
                guards.is_revoked = True
                retired = _Retired(each.key, each.domain, guards, each.fingerprint)
                self._retired.put((each.key, each.domain), retired)
        self._recent.keep_only(lambda each: not each.guards.is_revoked)

    def _require_one_version(
        self, traces: Sequence[GuardedTrace], now: Guards, *, trusts_skips: bool = False
    ) -> None:
        """See that none of these serves another version than a trace that is made now.

        One whose guards cannot vouch for it is traced again before its next call. Without
        `trusts_skips`, the bookkeeping of a function with noise would keep that up for ever.
        """
        overwritten = {x: x.guards.overwritten(now) for x in traces if x.guards.hold()}
        if any(overwritten.values()):
            self._refuse_if_read(overwritten)
        for each, arrays in overwritten.items():
            if arrays or each.guards.is_abridged or (each.guards.skips and not trusts_skips):
                each.guards.suspect()

    def _refuse_if_read(self, overwritten: Mapping[GuardedTrace, Sequence[Array]]) -> None:
        """Raise if the likeliest reader of an array that was written to now has other constants."""
        old, array = max(
            ((each, array) for each, arrays in overwritten.items() for array in arrays),
            key=lambda pair: (id(pair[1]) in pair[0].guards.taken, pair[0].guards.constant_size),
        )

        def again() -> Fingerprint:
            return self._trace(old.signature).fingerprint

        try:
            changed = old.fingerprint.differences(new := again())
            is_in_values = changed and changed.isdisjoint(FORM)
            is_read = is_in_values and not any(new.differences(again()) for _ in range(_REPEATS))
        except Exception:  # that signature's own next call will say why
            return
        if is_read:
            raise InvalidArgumentError(
                f"{brief(array)}, which this function reads from outside, was changed "
                "in place after a trace took its values, so a new trace would get others."
                "\nPass it as an argument, assign a new array to its name, or capture again."
            )
