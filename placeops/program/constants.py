"""Holds each constant once: one array for equal values, and one copy of it on each place.

The tables here are weak. A captured function or a model owns its constants through its Programs
and replays, so their memory comes back when it is dropped.
"""

import hashlib
import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from placeops.registry import Array, Place, TensorMeta, delay_fork, get_backend, place_of, to_numpy
from placeops.registry.internal import HOST, Symbolic, home, observe, plan_cache, preparation

from .ir import Program
from .storage import is_borrowed, is_mapped, page_out


@dataclass(eq=False)
class Copy:
    """An array on a device. It is shared for as long as anything holds this object."""

    array: Array
    original: Array = None
    """The array whose id is its key."""


_arrays: weakref.WeakValueDictionary[Hashable, NDArray[Any]] = weakref.WeakValueDictionary()
_copies: weakref.WeakValueDictionary[Hashable, Copy] = weakref.WeakValueDictionary()
_copying = threading.RLock()


def on_host(array: Array) -> NDArray[Any]:
    """Read a constant in order to compare it. That is no part of any call."""
    with observe(None):
        return to_numpy(array)


def digest(array: NDArray[Any]) -> Hashable:
    """Equal digests mean equal bits."""
    return array.shape, array.dtype, hashlib.sha256(_bytes_of(array).data).digest()


def has_digest(array: NDArray[Any], expected: Hashable) -> bool:
    """Where a constant has that digest, comparing with it is several times faster than hashing."""
    if (held := interned_with(expected)) is None or TensorMeta.of(held) != TensorMeta.of(array):
        return digest(array) == expected
    return np.array_equal(_bytes_of(held), _bytes_of(array))


def interned_with(digest: Hashable) -> NDArray[Any] | None:
    return _arrays.get(digest)


def interned_array(array: NDArray[Any]) -> NDArray[Any]:
    return _arrays.setdefault(digest(array), array)


def _bytes_of(array: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def interned(program: Program) -> tuple[Program, list[Copy], dict[int, Hashable]]:
    """Replace each constant of a new trace by the one with the same values that is already held.

    A device's array is still the user's, who may write to it. So it is replaced by a copy, which
    the caller must hold. Also gives each constant's digest, or its identity where it is not read.
    """
    constants, copies, digests = dict(program.constants), [], dict[int, Hashable]()
    for value, array in program.constants.items():
        if isinstance(array, Symbolic):
            digests[value] = id(array)
        elif is_mapped(array) or is_borrowed(array):
            # A later array may get its id, but not its weak reference.
            digests[value] = id(reference := weakref.ref(array)), reference
        elif (place := place_of(array)) == HOST:
            digests[value] = digest(array)
            constants[value] = _arrays.setdefault(digests[value], array)
        else:
            digests[value] = digest(host := on_host(array))
            copies.append(copy := _copy(digests[value], host, place))
            constants[value] = copy.array
    return replace(program, constants=constants), copies, digests


def resident(constant: Array, place: Place, *, once: bool) -> Copy:
    """A constant as a contiguous array on a place. A copy for use only `once` is not shared."""
    prepare = preparation(constant, place := home(place, constant.dtype))
    if prepare is None:
        return Copy(constant)
    if once:
        with observe(None):
            return _copies.get(_key(id(constant), place)) or Copy(prepare(constant))
    return _copy(id(constant), constant, place, original=constant)


def _key(name: Hashable, place: Place) -> Hashable:
    return name, place, plan_cache.generation  # a setting or a registration may replace a device


def _copy(name: Hashable, source: Array, place: Place, original: Array = None) -> Copy:
    key, backend = _key(name, place), get_backend(place.device)
    prepare: Callable[[Array], Array] | None = preparation(source, place)
    assert prepare is not None
    with delay_fork(), _copying:
        if (copy := _copies.get(key)) is None:
            with observe(None), backend.lasting_memory(place.index):  # it is no part of one call
                copy = Copy(prepare(source), original)
                backend.synchronize(place.index)  # the next call may come on another stream
            _copies[key] = copy
            page_out(source)
        return copy
