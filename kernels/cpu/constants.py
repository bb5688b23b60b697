"""Keeps what kernels derive from a Program's constants, such as packed weights, while they live."""

import functools
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

from placeops.program import Program, page_out
from placeops.registry import Array, Place

from .threads import recorder

T = TypeVar("T")

_derived: dict[int, dict[Hashable, Any]] = {}


def declare(constants: Iterable[Array]) -> None:
    """These arrays never change."""
    for array in constants:
        if id(array) not in _derived:
            # The callback is in C. Ctrl-C could stop one in Python, and so leave this entry to the
            # next array with this id.
            forget = functools.partial(_derived.pop, id(array))
            _derived[id(array)] = {"reference": weakref.ref(array, forget)}


def declare_all(program: Program, place: Place) -> Program:
    """A pass, so that it also serves the calls that are planned anew for each shape."""
    declare(program.constants.values())
    return program


def is_constant(array: Array) -> bool:
    return id(array) in _derived


def is_reused(array: Array) -> bool:
    """Is it a constant that this was asked of before? Packing one does not pay in a single run."""
    if (known := _derived.get(id(array))) is None:
        return False
    known["reused"] = is_known = "reused" in known
    return is_known


def derived(array: Array, key: Hashable, derive: Callable[[Array], T]) -> T:
    """derive(array), which must not refer to the array. For a constant it is made once per key."""
    if (known := _derived.get(id(array))) is None:
        return derive(array)
    if key not in known:
        with recorder.bind(None):  # it is no part of any one call
            known[key] = derive(array)
        page_out(array)
    result: T = known[key]
    return result
