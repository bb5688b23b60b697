"""Tells whether what a trace may have read from outside has changed since."""

import contextlib
import math
import operator
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any

from placeops.registry import Array

from .constants import digest, has_digest, interned_with, on_host
from .ir import Program
from .reachable import PLAIN, Key, Names, Reachable, Reference

_ALWAYS_DIGESTED_SIZE = 2**22
"""An array with more elements than this and than every constant may be a data set on disk."""
_IDLE_CHANGES, _IDLE_CHANGES_OF_LIST = 3, 9


class IdleChanges(Counter[Key | int]):
    """How often a guess, or any in a long list, has changed and left a trace as it was."""

    def skips(self, key: Key, is_crowded: bool) -> bool:
        """A step count beside a weight in a dict would otherwise have every call traced again."""
        return self[key] >= _IDLE_CHANGES or (is_crowded and self[key[0]] >= _IDLE_CHANGES_OF_LIST)

    def may_skip(self) -> bool:
        return max(self.values(), default=0) >= _IDLE_CHANGES


class Guards:
    """What a function could reach, from just before one of its traces and just after."""

    def __init__(self, before: Reachable, after: Reachable, program: Program) -> None:
        sizes = [x.size for x in program.metas_of((*program.constants,)) if x]
        self.constant_size, self.is_revoked, self.is_suspect = sum(sizes), False, False
        limit = max([_ALWAYS_DIGESTED_SIZE, *sizes])
        self.arrays = after.arrays
        self._contents = {key: _contents(x) for key, x in after.arrays.items() if _size(x) <= limit}
        constants = set(map(id, program.constants.values()))
        self.taken = {key for key, x in self._contents.items() if id(interned_with(x)) in constants}
        """The ids of the arrays that are constants of the trace as they stand."""
        self.idle_changes, self.has_noise = IdleChanges(), False
        self._written = {
            key: new
            for key, new in after.references.items()
            if (old := before.references.get(key)) and not _is_same(key, old.value, new.value)
        }
        """What changed during the trace."""
        self._bound = set[Key]()
        """What changed or appeared, if that brought other arrays within reach."""
        if before.arrays.keys() != after.arrays.keys():
            self._bound = self._written.keys() | (
                after.references.keys() - before.references.keys()
            )
        self._rewritten = {
            key
            for key, new in self._written.items()
            if before.references[key].value is not None or _is_anothers(key, new)
        }
        self.is_abridged = len(self._contents) < len(after.arrays) or any(
            (holder, len) not in self._rewritten for holder in after.abridged
        )
        """Whether the function may read something that `hold` does not check."""
        self._watch(dict(self._inputs(before, after)))

    def _inputs(self, before: Reachable, after: Reachable) -> Iterator[tuple[Key, Reference]]:
        """A counter or a log of the function's own is no input. A table that it builds may be."""
        for key, each in after.references.items():
            holder, name = key
            is_log = (name is len or type(name) is int) and (holder, len) in self._rewritten
            if key not in self._rewritten:
                if not is_log or id(each.value) in after.arrays:
                    yield key, each
            elif _is_anothers(key, each):  # the function may have read it first
                yield key, before.references[key]._replace(is_guess=True)
            elif not (is_log or _is_next(before.references[key].value, each.value)):
                yield key, each._replace(is_guess=True)

    def _watch(self, references: dict[Key, Reference]) -> None:
        self._watched = references
        self._checks = (
            [operator.eq if name is len else operator.is_ for _, name in references],
            [each.read for each in references.values()],
            [each.value for each in references.values()],
        )

    def hold(self) -> bool:
        """Whether every variable, attribute and item still holds the same object or number."""
        tests, reads, values = self._checks
        try:
            if all(map(operator.call, tests, map(operator.call, reads), values)):
                return not (self.is_revoked or self.is_suspect)
        except Exception:  # it was deleted, or a new key cannot be compared with an old one
            return False
        return not (self.is_revoked or self.is_suspect or self._changed())

    def _changed(self) -> dict[Key, Reference]:
        changed = dict(self._watched)
        for key, each in list(changed.items()):
            with contextlib.suppress(Exception):
                if _is_same(key, each.read(), each.value):
                    del changed[key]
        return changed

    def may_have_raced(self, earlier: "Guards | None") -> bool:
        """Whether another thread may have put in a weight after the function read the old one.

        What two traces in a row have changed is taken for the function's own work.
        """
        is_own = earlier and earlier._bound and self._written.keys() <= earlier._bound
        return bool(self._bound) and not is_own

    def is_assigned(self) -> bool:
        """Whether anything has changed that the trace did not write itself."""
        return not self._changed().keys() <= self._rewritten

    def suspect(self) -> None:
        """Have the trace made again before it next serves, and let go of what it could reach."""
        self.idle_changes, self.is_suspect = self.counting_changes(), True
        self.arrays = {}
        self._watch({})

    def follow(self, later: "Guards", *, is_repeat: bool) -> None:
        """Accept what a later trace has written, if it only repeats one or this wrote there too."""
        accepted = {
            key: self._watched[key]._replace(value=each.value)
            for key, each in later._written.items()
            if key in self._watched and not _is_anothers(key, each)
            if is_repeat or key in self._rewritten
        }
        if accepted:
            self._watch(self._watched | accepted)

    def counting_changes(self) -> IdleChanges:
        """What `idle_changes` becomes if a new trace comes out as this one."""
        keys = {
            key
            for key, each in self._changed().items()
            if each.is_guess  # noise hides whether a trace reads it
            if key in self._rewritten or not (self.has_noise or _is_copy(each))
        }
        counts = IdleChanges(self.idle_changes)
        counts.update([*keys, *{holder for holder, _ in keys}])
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


def _is_anothers(key: Key, written: Reference) -> bool:
    """What the function names and never assigns, another thread must have written."""
    return type(key[1]) is str and not written.is_guess


def _is_next(a: Any, b: Any) -> bool:
    return type(a) is type(b) is int and b == a + 1


def _size(array: Any) -> int:
    with contextlib.suppress(Exception):  # it is another library's, and may have no shape
        return math.prod(array.shape)
    return 0


def _is_copy(reference: Reference) -> bool:
    """Whether it now holds another object with the same values. No trace shows if it reads that."""

    def values_in(root: Any) -> set[Hashable]:
        found = Reachable([root], Names())
        arrays = (x for x in found.arrays.values() if _size(x) <= _ALWAYS_DIGESTED_SIZE)
        return {*map(_contents, arrays), *map(repr, found.plain)}

    with contextlib.suppress(LookupError, AttributeError, ValueError):
        return bool(old := values_in(reference.value)) and old == values_in(reference.read())
    return False


def _on_host(array: Any) -> Array:
    return on_host(array.detach() if getattr(array, "requires_grad", False) else array)


def _contents(array: Any) -> Hashable:
    """A digest of an array, or None if no op could read it either."""
    try:
        return digest(_on_host(array))
    except Exception:  # it is another library's, and may never be read
        return None
