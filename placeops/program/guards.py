"""Tells whether what a trace may have read from outside has changed since."""

import contextlib
import math
import operator
from collections import Counter
from collections.abc import Hashable
from typing import Any

from placeops.registry import Array

from .constants import digest, on_host
from .ir import Program
from .reachable import PLAIN, Key, Reachable, Reference

_ALWAYS_DIGESTED_SIZE = 2**22
"""An array with more elements than this and than every constant may be a data set on disk."""
_IDLE_CHANGES = 3
"""After this many changes that left the trace as it was, a guess is no longer checked at a call."""


class Guards:
    """What a function could reach, from just before one of its traces and just after."""

    def __init__(self, before: Reachable, after: Reachable, program: Program) -> None:
        sizes = [x.size for x in program.metas_of((*program.constants,)) if x]
        self.constant_size, self.is_revoked = sum(sizes), False
        limit = max([_ALWAYS_DIGESTED_SIZE, *sizes])
        self._arrays = after.arrays
        self._contents = {key: _contents(x) for key, x in after.arrays.items() if _size(x) <= limit}
        self._idle_changes = Counter[Key]()

        def is_rewritten(key: Key) -> bool:
            old, new = before.references.get(key), after.references.get(key)
            if old is None or new is None or old.value is None:
                return False
            return not _is_same(key, old.value, new.value)

        self._is_abridged = len(self._contents) < len(after.arrays) or not all(
            is_rewritten((holder, len)) for holder in after.abridged
        )
        # A counter that the function itself raises, or a log that it extends, is no input of it.
        self._watch(
            {
                key: each
                for key, each in after.references.items()
                if id(each.value) in after.arrays
                or not (is_rewritten(key) or (type(key[1]) is int and is_rewritten((key[0], len))))
            }
        )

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
                return not self.is_revoked
        except Exception:  # it was deleted, or a new key cannot be compared with an old one
            return False
        return not (self.is_revoked or self._changed())

    def _changed(self) -> dict[Key, Reference]:
        changed = dict(self._watched)
        for key, each in list(changed.items()):
            with contextlib.suppress(Exception):
                if _is_same(key, each.read(), each.value):
                    del changed[key]
        return changed

    def only_guesses_changed(self) -> bool:
        changed = self._changed().items()
        return all(x.is_guess and (k[1] is len or isinstance(x.value, PLAIN)) for k, x in changed)

    def revoke(self) -> None:
        self.is_revoked = True

    def forget_changed(self) -> None:
        if not self.hold():
            changed = self._changed()
            self._watch({key: x for key, x in self._watched.items() if key not in changed})

    def succeeding(self, old: "Guards") -> "Guards":
        """These guards, in place of ones whose trace came out the same although they failed.

        A step count beside a weight in a dict would otherwise have every call traced again.
        """
        counts = self._idle_changes = old._idle_changes
        for key, reference in old._changed().items():
            new = self._watched.get(key)
            if new and reference.is_guess and _digests(reference).isdisjoint(_digests(new)):
                counts[key] += 1
        self._watch({key: x for key, x in self._watched.items() if counts[key] < _IDLE_CHANGES})
        return self

    def overwritten(self, later: "Guards") -> list[Array]:
        """The arrays whose elements were changed between these guards and later ones."""
        return [
            x
            for key, contents in self._contents.items()
            if (x := later._arrays.get(key)) is not None
            and contents != (later._contents.get(key) or _contents(x))
        ]

    def is_in_doubt(self, later: "Guards") -> bool:
        """Whether something may have changed that `hold` does not check."""
        is_lax = max(self._idle_changes.values(), default=0) >= _IDLE_CHANGES
        return is_lax or self._is_abridged or bool(self.overwritten(later))


def _is_same(key: Key, a: Any, b: Any) -> bool:
    """Equal numbers are the same if they also print alike, which 0.0 and -0.0 do not."""
    if a is b or type(a) is not type(b):
        return a is b
    if key[1] is len and type(a) is tuple:
        return len(a) == len(b) and all(_is_same(key, *x) for x in zip(a, b, strict=True))
    return isinstance(a, PLAIN) and repr(a) == repr(b)


def _size(array: Any) -> int:
    with contextlib.suppress(Exception):  # it is another library's, and may have no shape
        return math.prod(array.shape)
    return 0


def _digests(reference: Reference) -> set[Hashable]:
    arrays = Reachable([reference.value]).arrays.values()
    return {_contents(x) for x in arrays if _size(x) <= _ALWAYS_DIGESTED_SIZE}


def _contents(array: Any) -> Hashable:
    """A digest of an array, or None if no op could read it either."""
    try:
        return digest(on_host(array.detach() if getattr(array, "requires_grad", False) else array))
    except Exception:  # it is another library's, and may never be read
        return None
