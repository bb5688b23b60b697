"""Constants that are computed from others: late, and once for all the Programs that share them."""

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from placeops.registry import Array, OpDef, run_op
from placeops.registry.internal import HOST, observe, own_kernels

from ..storage import frozen, page_out

_MAX_BYTES_KEYED_BY_VALUE = 4096
"""Small constants are compared by value, because the passes make them anew."""


class Constant(NamedTuple):
    key: Hashable
    """Equal keys mean equal values."""
    array: Callable[[], NDArray[Any]]
    steps: int = 0
    """How many functions it takes to compute."""


class _Identity:
    """A key that compares arrays by identity. It keeps its array, so the id is never reused."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.array = array

    def __hash__(self) -> int:
        return id(self.array)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.array is other.array


def as_constant(array: NDArray[Any]) -> Constant:
    if array.nbytes > _MAX_BYTES_KEYED_BY_VALUE:
        return Constant(_Identity(array), lambda: array)
    return Constant((array.dtype, array.shape, array.tobytes()), lambda: array)


class DerivedConstants:
    """A cache of the constants that passes compute for one model or captured function.

    An array stays in it for as long as some Program holds that array.
    """

    def __init__(self, keep: Callable[[NDArray[Any]], NDArray[Any]] = frozen) -> None:
        self._keep = keep
        self._arrays: weakref.WeakValueDictionary[Hashable, NDArray[Any]]
        self._arrays = weakref.WeakValueDictionary()

    def derive(self, function: Callable[..., Any], *arguments: Any) -> Constant:
        """A lazy `function(*arguments)`. Arguments that are not Constants are keyed by repr."""
        key = function, *(x.key if isinstance(x, Constant) else repr(x) for x in arguments)

        def array() -> NDArray[Any]:
            if (found := self._arrays.get(key)) is not None:
                return found
            values = [x.array() if isinstance(x, Constant) else x for x in arguments]
            with np.errstate(all="ignore"):
                made = self._keep(function(*values))
            for value in values:
                page_out(value)
            return self._arrays.setdefault(key, made)

        return Constant(key, array, 1 + sum(x.steps for x in arguments if isinstance(x, Constant)))


def evaluate(op: OpDef, arrays: Sequence[Array], attrs: Mapping[str, Any]) -> dict[str, Array]:
    """Run a call on constants. It runs once, so the reference kernel is used: it needs no JIT."""
    kernels = own_kernels(op, HOST.device, op.dtypes[0])
    variant = "reference" if any(x.name == "reference" for x in kernels) else None
    with observe(None):
        return op.unpack(run_op(op, *arrays, **attrs, variant=variant))
