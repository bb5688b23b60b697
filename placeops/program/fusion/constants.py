"""Constants that are computed from others: late, and once for all the Programs that share them."""

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from placeops.registry import Array, OpDef, run_op
from placeops.registry.internal import HOST, observe, own_kernels

from ..storage import WeightStore, frozen, page_out

_KEYED_BY_VALUE = 4096
"""Bytes. Each trace makes its small constants anew, so their identity says nothing."""


class Constant(NamedTuple):
    key: Hashable
    """Equal keys mean equal values."""
    array: Callable[[], NDArray[Any]]
    steps: int = 0
    """How many functions it takes to compute."""


class _Identity:
    """Keeps its array alive, so that no other can get the same id."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.array = array

    def __hash__(self) -> int:
        return id(self.array)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.array is other.array


def given(array: NDArray[Any]) -> Constant:
    if array.nbytes > _KEYED_BY_VALUE:
        return Constant(_Identity(array), lambda: array)
    return Constant((array.dtype, array.shape, array.tobytes()), lambda: array)


class DerivedConstants:
    """Those of one model or captured function. An array lives as long as a Program has it."""

    def __init__(self, store: WeightStore | None = None) -> None:
        self._keep = store.keep if store else frozen
        self._arrays: weakref.WeakValueDictionary[Hashable, NDArray[Any]]
        self._arrays = weakref.WeakValueDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return DerivedConstants, ()

    def arrays(self) -> list[NDArray[Any]]:
        return [x for reference in self._arrays.valuerefs() if (x := reference()) is not None]

    def derive(self, function: Callable[..., Any], *arguments: Any) -> Constant:
        """`function` gets an array for each Constant. Other arguments go by their text."""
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
    """A call on constants. It is made once, so a reference kernel beats compiling a tuned one."""
    kernels = own_kernels(op, HOST.device, op.dtypes[0])
    variant = "reference" if any(x.name == "reference" for x in kernels) else None
    with observe(None):
        return op.unpack(run_op(op, *arrays, **attrs, variant=variant))
