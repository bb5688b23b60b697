"""Tells whether what a trace read from outside has changed, so that no two versions are served."""

import math
import operator
from collections.abc import Hashable
from typing import Any

from placeops.registry import Array, PlaceopsError

from .constants import digest, on_host
from .reachable import PLAIN, Reachable

_MAX_DIGESTED_BYTES = 2**28
"""Evenly spaced rows stand for a larger array, which may be a whole data set on disk."""


class Guards:
    """What a function could reach, from just before one of its traces and just after."""

    def __init__(self, before: Reachable, after: Reachable) -> None:
        def is_untouched(key: tuple[int, Hashable]) -> bool:
            old, new = before.references.get(key), after.references.get(key)
            return _is_same(old.value, new.value) if old and new else old is new

        # What the function itself writes, such as a counter or a log, is no input of it. An array
        # that it puts in an empty place is, as when a layer makes its weight at the first call.
        watched = []
        for key, reference in after.references.items():
            old = before.references.get(key)
            if id(reference.value) in after.arrays:
                is_input = old is None or old.value is None or is_untouched(key)
            else:
                is_input = is_untouched(key) and is_untouched((key[0], len))
            watched += [reference] * is_input
        self._reads, self._values = [x.read for x in watched], [x.value for x in watched]
        self._contents = {key: (x, _contents(x)) for key, x in after.arrays.items()}

    def hold(self) -> bool:
        """Whether every variable, attribute and item still holds the same object or number."""
        try:
            return all(map(operator.is_, map(operator.call, self._reads), self._values)) or all(
                map(_is_same, map(operator.call, self._reads), self._values)
            )
        except (LookupError, AttributeError, ValueError):  # it was deleted
            return False

    def overwritten(self, later: "Guards") -> list[Array]:
        """The arrays whose elements were changed between these guards and later ones."""
        shared = self._contents.keys() & later._contents.keys()
        return [
            self._contents[k][0] for k in shared if self._contents[k][1] != later._contents[k][1]
        ]


def _is_same(a: Any, b: Any) -> bool:
    """Equal numbers are the same if they also print alike, which 0.0 and -0.0 do not."""
    return a is b or (type(a) is type(b) and isinstance(a, PLAIN) and repr(a) == repr(b))


def _contents(array: Any) -> Hashable:
    """A digest of an array, or None if no op could read it either."""
    try:
        host = on_host(array.detach() if getattr(array, "requires_grad", False) else array)
    except PlaceopsError:
        return None
    if host.nbytes > _MAX_DIGESTED_BYTES:
        host = host[:: math.ceil(host.nbytes / _MAX_DIGESTED_BYTES)]
    return None if host.dtype.hasobject else digest(host)
