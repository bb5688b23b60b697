"""The LRU cache in which captured functions, models and the torch layer keep each signature."""

import itertools
import operator
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar, cast

from placeops.registry.internal import lock

MAX_SIGNATURES = 64

Entry = TypeVar("Entry")
_last_use = operator.itemgetter(0)


class LRUCache(Generic[Entry]):
    """Keeps the `MAX_SIGNATURES` most recently used entries. Readers take no lock."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, list[Any]] = {}
        """Maps a key to [the time of its last use, its entry, the key]."""
        self._clock = itertools.count()

    def get(self, key: Hashable) -> Entry | None:
        if (found := self._entries.get(key)) is None:
            return None
        found[0] = next(self._clock)
        entry: Entry = found[1]
        return entry

    def find(self, is_wanted: Callable[[Entry], object]) -> Entry | None:
        """The most recently used entry that is wanted."""
        for found in sorted(list(self._entries.values()), key=_last_use, reverse=True):  # noqa: C414
            if is_wanted(entry := cast(Entry, found[1])):
                found[0] = next(self._clock)
                return entry
        return None

    def put(self, key: Hashable, entry: Entry) -> None:
        with lock:
            self._entries[key] = [next(self._clock), entry, key]
            if len(self._entries) > MAX_SIGNATURES:
                del self._entries[min(self._entries.values(), key=_last_use)[2]]

    def items(self) -> list[tuple[Hashable, Entry]]:
        with lock:
            return [(key, entry) for key, (_, entry, _) in list(self._entries.items())]

    def keep_only(self, is_current: Callable[[Entry], bool]) -> None:
        for key, entry in self.items():
            if not is_current(entry):
                with lock:
                    self._entries.pop(key, None)
