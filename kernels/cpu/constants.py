"""Keeps what kernels derive from a Program's constants, such as packed weights, while they live."""

import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

from placeops.registry import Array

T = TypeVar("T")

_derived: dict[int, dict[Hashable, Any]] = {}


def declare(constants: Iterable[Array]) -> None:
    """These arrays never change."""
    for array in constants:
        if id(array) not in _derived:
            weakref.finalize(array, _derived.pop, id(array), None)
            _derived[id(array)] = {}


def is_constant(array: Array) -> bool:
    return id(array) in _derived


def derived(array: Array, key: Hashable, derive: Callable[[Array], T]) -> T:
    """derive(array), which must not refer to the array. For a constant it is made once per key."""
    known = _derived.get(id(array), {})
    if key not in known:
        known[key] = derive(array)
    result: T = known[key]
    return result
