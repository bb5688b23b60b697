"""What the converters share.

A converter takes a `Call`, the node's inputs in order, and its attributes by name, in lower case.
Its signature says what is implemented: an attribute that it does not name, or a value outside a
`Literal`, is refused when the file is loaded.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from placeops.program import Tensor
from placeops.program.storage import frozen
from placeops.registry import Shape, compute_dtype, is_inexact, require, run_op

from ..folding import FoldingTracer
from ..graph import Node

DTYPES = {
    1: "float32",
    6: "int32",
    7: "int64",
    9: "bool",
    10: "float16",
    11: "float64",
    16: "bfloat16",
}
"""By their numbers in TensorProto."""
MAX_TABLE_ELEMENTS = 2**24
"""Of the positions or weights that a converter works out on the host."""

Flag: TypeAlias = Literal[0, 1]
Ints: TypeAlias = Tensor | Shape | None
"""An input, which older opsets may have as an attribute."""
Pads: TypeAlias = Sequence[tuple[int, int]]
_Converter = TypeVar("_Converter", bound=Callable[..., Any])

OPERATORS: dict[str, Callable[..., Any]] = {}


class Call(NamedTuple):
    tracer: FoldingTracer
    node: Node
    opset: int

    def wants(self, output: int) -> bool:
        return output < len(self.node.outputs) and self.node.outputs[output] is not None

    def ints(self, given: Ints) -> Shape:
        """Empty if it is absent."""
        if not isinstance(given, Tensor):
            return given or ()
        require(given.dtype.kind == "i", f"sizes and axes must be integers, got {given.dtype}.")
        return tuple(self.values(given))

    def values(self, given: Tensor | None) -> list[Any]:
        return (
            [] if given is None or not given.size else self.tracer.value_of(given).ravel().tolist()
        )

    def number(self, given: Tensor | None, default: Any = None) -> Any:
        if given is None:
            return default
        require(given.size == 1, f"expected one number, got shape {given.shape}.")
        return self.values(given)[0]

    def constant(self, values: Any, dtype: Any = None) -> Tensor:
        return self.tracer.lift(frozen(np.asarray(values, dtype)))


def operator(*kinds: str) -> Callable[[_Converter], _Converter]:
    def register(converter: _Converter) -> _Converter:
        OPERATORS.update(dict.fromkeys(kinds, converter))
        return converter

    return register


def op(name: str, /, *inputs: Any, **attrs: Any) -> Any:
    return run_op(f"placeops::{name}", *inputs, **attrs)


def widened(x: Tensor) -> Tensor:
    """For a formula of several steps, so that a 16-bit result is rounded once."""
    return x.astype(compute_dtype(x.dtype))


def require_float(x: Tensor) -> None:
    require(is_inexact(x.dtype), f"it is implemented for floats, not for dtype {x.dtype}.")


def require_table(elements: float) -> None:
    require(
        elements <= MAX_TABLE_ELEMENTS,
        f"it needs a table of {elements:,} elements; the limit is {MAX_TABLE_ELEMENTS:,}.",
    )


def positions(count: int) -> NDArray[np.int64]:
    require_table(count)
    return np.arange(count, dtype=np.int64)


def axis_of(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}.")
    return axis % rank


def axes_of(axes: Sequence[int], rank: int) -> list[int]:
    found = [axis_of(axis, rank) for axis in axes]
    require(len(set(found)) == len(found), f"the axes {list(axes)} repeat.")
    return found


def along(axis: int, index: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * axis, index)


def on_axis(vector: Any, axis: int, rank: int) -> Any:
    """Shaped to broadcast along one axis."""
    return vector.reshape(vector.size, *[1] * (rank - axis - 1))


def padded(x: Tensor, pads: Pads, value: Any = 0, mode: str = "constant") -> Tensor:
    """Along the last axes. A negative amount crops."""
    pads = [*[(0, 0)] * (x.ndim - len(pads)), *pads]
    sizes = [n + before + after for n, (before, after) in zip(x.shape, pads, strict=True)]
    require(min(sizes, default=0) >= 0, f"the pads {pads} crop more than shape {x.shape} has.")
    if any(added := [max(n, 0) for pair in pads for n in pair]):
        x = op("pad", x, paddings=added, pad_value=value, mode=mode)
    starts = (max(-before, 0) for before, _ in pads)
    return x[tuple(slice(start, start + n) for start, n in zip(starts, sizes, strict=True))]
