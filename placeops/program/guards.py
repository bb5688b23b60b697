"""Tells whether what a trace may have read from outside has changed since."""

import contextlib
import math
import operator
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from placeops.registry import Array
from placeops.registry.internal import brief

from .constants import digest, has_digest, interned_with, on_host
from .ir import Program
from .reachable import PLAIN, Key, Names, Reachable, Reference, is_data

_ALWAYS_DIGESTED_SIZE = 2**22
"""An array with more elements than this and than every constant may be a data set on disk."""
_IDLE_CHANGES, _IDLE_CHANGES_OF_LIST = 3, 9
_RACE, _MADE = "a change during the trace", "a change in an object that the trace made"
"""Each is counted as one guess, since its key may be another at each trace."""


class IdleChanges(Counter[Hashable]):
    """How often a guess, or any in a long list, has changed and left a trace as it was."""

    def skips(self, key: Key, is_crowded: bool) -> bool:
        """A step count beside a weight in a dict would otherwise have every call traced again."""
        return self[key] >= _IDLE_CHANGES or (is_crowded and self[key[0]] >= _IDLE_CHANGES_OF_LIST)

    def skipped(self) -> set[Hashable]:
        return {
            key
            for key, count in self.items()
            if count >= (_IDLE_CHANGES_OF_LIST if type(key) is int else _IDLE_CHANGES)
        }


class _Values(NamedTuple):
    """Stands for an object without keeping it alive."""

    address: int
    contents: frozenset[Hashable]

    @classmethod
    def of(cls, root: Any, names: Names) -> "_Values":
        found = Reachable([root], names)
        arrays = (x for x in found.arrays.values() if _size(x) <= _ALWAYS_DIGESTED_SIZE)
        return cls(id(root), frozenset([*map(_contents, arrays), *map(repr, found.plain)]))

    def is_like(self, other: "_Values") -> bool:
        return self.contents == other.contents and (bool(self.contents) or self == other)


class _Change(NamedTuple):
    name: Hashable
    """Under which it is counted as idle. None if it never is."""
    is_own: bool
    old: _Values | None = None
    """If these are back by the next trace, that does not show whether it reads them."""


class Guards:
    """What a function could reach, from just before one of its traces and just after."""

    def __init__(
        self, before: Reachable, after: Reachable, program: Program, idle: IdleChanges
    ) -> None:
        sizes = [x.size for x in program.metas_of((*program.constants,)) if x]
        self.constant_size, self.idle_changes, self._names = sum(sizes), idle, after.names
        limit = max([_ALWAYS_DIGESTED_SIZE, *sizes])
        self.arrays = after.arrays
        self._contents = {key: _contents(x) for key, x in after.arrays.items() if _size(x) <= limit}
        constants = set(map(id, program.constants.values()))
        self.taken = {key for key, x in self._contents.items() if id(interned_with(x)) in constants}
        """The ids of the arrays that are constants of the trace as they stand."""
        old, new = before.references, after.references
        self._written = {
            key: each.value
            for key, each in new.items()
            if key in old and not _is_same(key, old[key].value, each.value)
        }
        self._rewritten = {key for key in self._written if old[key].value is not None}
        self._made = new.keys() - old.keys()
        self._evicted = {key for key in old.keys() - new.keys() if (key[0], len) in self._written}
        self._moves_arrays = before.arrays.keys() != after.arrays.keys()
        self.is_revoked = False
        self.is_suspect = _RACE not in idle.skipped() and self._may_have_raced(before, after)
        self._changes: dict[Key | str, _Change] = {}
        """What has changed since, as far as `follow` and `suspect` have seen."""
        if self.is_suspect:
            self._changes[_RACE] = _Change(_RACE, is_own=True)
        skipped = self._made if _MADE in idle.skipped() else set()
        logs = {holder for holder, name in self._rewritten if name is len}
        self.is_abridged = len(self._contents) < len(after.arrays) or bool(after.abridged - logs)
        """Whether the function may read something that `hold` cannot check."""
        self.skips = bool(skipped or after.skipped - logs)
        """Whether `hold` leaves out something that has changed often, to no effect."""
        self._watch({key: x for key, x in self._inputs(before, after) if key not in skipped})
        self._own = new.keys() - self._watched.keys()
        """The references that are no inputs."""

    def _may_have_raced(self, before: Reachable, after: Reachable) -> bool:
        """Whether another thread may have assigned something after the function had read it."""
        old, new = before.references, after.references
        texts = [key for key in self._written if type(key[1]) is str]
        if not all(new[key].is_guess for key in texts):  # its code names that and never assigns it
            return True
        keys = [key for key in texts if not _is_next(old[key].value, new[key].value)]
        if self._moves_arrays:
            added = (key for key in self._made if (key[0], len) in self._written)
            keys += [
                key
                for key in (*self._written, *added, *self._evicted)
                if key[1] is not len
                and not all(is_data(x[key].value) for x in (old, new) if key in x)
            ]
        has_threads = before.has_threads or after.has_threads
        return has_threads and any(name not in after.names.assigned for _, name in keys)

    def _inputs(self, before: Reachable, after: Reachable) -> Iterator[tuple[Key, Reference]]:
        """A counter or a log of the function's own is no input. A table that it builds may be."""
        for key, each in after.references.items():
            holder, name = key
            is_log = (name is len or type(name) is int) and (holder, len) in self._rewritten
            if key not in self._rewritten:
                if not is_log or id(each.value) in after.arrays:
                    yield key, each
            elif type(name) is str and not each.is_guess:
                yield key, each
            elif not (is_log or _is_next(before.references[key].value, each.value)):
                yield key, each._replace(is_guess=True)

    def _watch(self, references: dict[Key, Reference]) -> None:
        self._watched = references
        self._checks = (
            [operator.eq if name is len else operator.is_ for _, name in references],
            [each.read for each in references.values()],
            [each.value for each in references.values()],
        )

    def keep_to(self, fewer: Reachable) -> None:
        """Watch what a search finds that skips more: less, but the named keys of a skipped dict."""
        self.skips |= bool(fewer.skipped)
        self.arrays = {key: x for key, x in self.arrays.items() if key in fewer.arrays}
        found, watched = fewer.references, self._watched
        self._watch({k: watched.get(k, x) for k, x in found.items() if k not in self._own})

    def hold(self) -> bool:
        """Whether every variable, attribute and item still holds the same object or number."""
        tests, reads, values = self._checks
        try:
            if all(map(operator.call, tests, map(operator.call, reads), values)):
                return not (self.is_revoked or self.is_suspect)
        except Exception:  # it was deleted, or a new key cannot be compared with an old one
            return False
        return not (self.is_revoked or self.is_suspect or self.changed())

    def changed(self) -> dict[Key, Reference]:
        changed = dict(self._watched)
        for key, each in list(changed.items()):
            with contextlib.suppress(Exception):
                if _is_same(key, each.read(), each.value):
                    del changed[key]
        return changed

    def changed_names(self) -> list[str]:
        """For a message: the variables, attributes and keys that have changed."""
        keys = [*self.changed(), *(key for key in list(self._changes) if type(key) is tuple)]
        return list(
            dict.fromkeys(brief(name) if name is not len else "a length" for _, name in keys)
        )

    def follow(self, later: "Guards", *, is_idle: bool) -> None:
        """Accept what a later trace of the function has written, where that is its bookkeeping.

        It is if this trace wrote there too, or has come out the same after several such writes.
        An array may be a new weight, unless the later trace is `is_idle`: it came out as before.
        """
        if later.is_suspect or not (later._written.keys() | later._evicted) & self._watched.keys():
            return
        watched = dict(self._watched)
        for key in later._written.keys() & watched.keys():
            name = "written", key if type(key[1]) is str else key[0]
            is_shared = key in self._rewritten and (is_idle or not later._moves_arrays)
            if is_shared or self.idle_changes[name] >= _IDLE_CHANGES:
                watched[key] = watched[key]._replace(value=later._written[key])
                self.skips |= not is_shared
            else:
                old = _Values.of(watched[key].value, self._names) if type(key[1]) is str else None
                self._changes[key] = _Change(name, is_own=True, old=old)
        for key in later._evicted & watched.keys():  # as from a cache that it fills again
            if self.idle_changes[name := ("written", key[0])] >= _IDLE_CHANGES:
                del watched[key]
                self.skips = True
            else:
                self._changes[key] = _Change(name, is_own=True)
        self._watch(watched)

    def suspect(self) -> None:
        """Have the trace made again before it next serves, and let go of what it could reach."""
        for key, each in self.changed().items():
            if key in self._changes:
                continue
            if key in self._made or (key in self._rewritten and each.is_guess):
                self._changes[key] = _Change(_MADE if key in self._made else key, is_own=True)
            elif each.is_guess:
                old = _Values.of(each.value, self._names)
                self._changes[key] = _Change(key, is_own=False, old=old)
            else:
                self._changes[key] = _Change(None, is_own=False)
        self.is_suspect, self.arrays, self._written = True, {}, {}
        self._watch({})

    def changed_only_itself(self) -> bool:
        return all(each.is_own for each in list(self._changes.values()))

    def counting_changes(self, later: "Guards", *, only_own: bool) -> IdleChanges:
        """What `idle_changes` becomes, now that a later trace has come out as this one."""
        names, now = set[Hashable](), later._watched
        for key, each in list(self._changes.items()):
            if each.name is None or (only_own and not each.is_own):
                continue
            if each.old and (
                key not in now or each.old.is_like(_Values.of(now[key].value, self._names))
            ):
                continue
            names |= {each.name} if each.is_own else {each.name, key[0]}
        counts = IdleChanges(self.idle_changes)
        counts.update(names)
        return counts

    def overwritten(self, later: "Guards") -> list[Array]:
        """The arrays that both can reach, and whose elements have changed since these guards."""
        known = {} if later is self else later._contents
        return [
            x
            for key, contents in self._contents.items()
            if contents and (x := later.arrays.get(key)) is not None
            if not (known[key] == contents if key in known else has_digest(_on_host(x), contents))
        ]


def _is_same(key: Key, a: Any, b: Any) -> bool:
    """Equal numbers are the same if they also print alike, which 0.0 and -0.0 do not."""
    if a is b or type(a) is not type(b):
        return a is b
    if key[1] is len and type(a) is tuple:
        return len(a) == len(b) and all(_is_same(key, *x) for x in zip(a, b, strict=True))
    return isinstance(a, PLAIN) and repr(a) == repr(b)


def _is_next(a: Any, b: Any) -> bool:
    return type(a) is type(b) is int and b == a + 1


def _size(array: Any) -> int:
    with contextlib.suppress(Exception):  # it is another library's, and may have no shape
        return math.prod(array.shape)
    return 0


def _on_host(array: Any) -> Array:
    return on_host(array.detach() if getattr(array, "requires_grad", False) else array)


def _contents(array: Any) -> Hashable:
    """A digest of an array, or None if no op could read it either."""
    try:
        return digest(_on_host(array))
    except Exception:  # it is another library's, and may never be read
        return None
