"""Tells whether what a trace may have read from outside has changed since."""

import contextlib
import operator
from collections import Counter
from collections.abc import Hashable
from typing import Any

from placeops.registry import Array

from .constants import digest, on_host
from .ir import Program
from .reachable import PLAIN, Key, Reachable, Reference

_ALWAYS_DIGESTED_BYTES = 2**24
_IDLE_CHANGES = 3
"""After this many changes that left the trace as it was, a guess is no longer checked at a call."""


class Guards:
    """What a function could reach, from just before one of its traces and just after."""

    def __init__(self, before: Reachable, after: Reachable, program: Program) -> None:
        sizes = [x.size * x.dtype.itemsize for x in program.metas_of((*program.constants,)) if x]
        self.constant_bytes, self.is_revoked = sum(sizes), False
        limit = max([_ALWAYS_DIGESTED_BYTES, *sizes])
        self._contents = {key: (x, limit, _contents(x, limit)) for key, x in after.arrays.items()}
        self._idle_changes = Counter[Key]()

        def is_rewritten(key: Key) -> bool:
            old, new = before.references.get(key), after.references.get(key)
            if old is None or new is None or old.value is None:
                return False
            return not _is_same(old.value, new.value)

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
        except (LookupError, AttributeError, ValueError):  # it was deleted
            return False
        return not (self.is_revoked or self._changed())

    def _changed(self) -> dict[Key, Reference]:
        changed = dict(self._watched)
        for key, each in list(changed.items()):
            with contextlib.suppress(LookupError, AttributeError, ValueError):
                if _is_same(each.read(), each.value):
                    del changed[key]
        return changed

    def only_guesses_changed(self) -> bool:
        return all(x.is_guess and isinstance(x.value, PLAIN) for x in self._changed().values())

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
            for key, (x, limit, contents) in self._contents.items()
            if (now := later._contents.get(key))
            and contents != (now[2] if now[1] == limit else _contents(x, limit))
        ]

    def is_in_doubt(self, later: "Guards") -> bool:
        """Whether something may have changed that `hold` does not check."""
        is_lax = max(self._idle_changes.values(), default=0) >= _IDLE_CHANGES
        return is_lax or bool(self.overwritten(later))


def _is_same(a: Any, b: Any) -> bool:
    """Equal numbers are the same if they also print alike, which 0.0 and -0.0 do not."""
    return a is b or (type(a) is type(b) and isinstance(a, PLAIN) and repr(a) == repr(b))


def _digests(reference: Reference) -> set[Hashable]:
    arrays = Reachable([reference.value]).arrays.values()
    return {_contents(x, _ALWAYS_DIGESTED_BYTES) for x in arrays}


def _contents(array: Any, limit: int) -> Hashable:
    """A digest of an array, or None if no op could read it either.

    Evenly spaced elements stand for one above `limit` bytes, which may be a data set on disk.
    """
    try:
        host = on_host(array.detach() if getattr(array, "requires_grad", False) else array)
        return digest(host if host.nbytes <= limit else host.flat[:: host.size // 65_521 | 1])
    except Exception:  # it is another library's, and may never be read
        return None
