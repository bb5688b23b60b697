"""The table of ONNX's converters, and the tools that only they use.

A converter takes a `Call`, the node's inputs in order, and its attributes by name, in lower case.
Its signature says what is implemented: an attribute that it does not name, or a value outside a
`Literal`, is refused when the file is loaded.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from placeops.program import Tensor
from placeops.registry import DTYPES, Shape, is_integral, require

from ..graph import Node
from ..lowering import axis_of, constant, host_number, host_values, op
from ..tracer import ModelTracer

ELEMENT_TYPES = {x.onnx: name for name, x in DTYPES.items() if x.kind != "complex"}
"""The supported dtypes, by their numbers in TensorProto."""

Flag: TypeAlias = Literal[0, 1]
Ints: TypeAlias = Tensor | Shape | None
"""A list of integers that is an input in newer opsets, and an attribute in older ones."""
Pads: TypeAlias = Sequence[tuple[int, int]]
_Converter = TypeVar("_Converter", bound=Callable[..., Any])

OPERATORS: dict[str, Callable[..., Any]] = {}


class Call(NamedTuple):
    """The node that is being converted, with its opset."""

    tracer: ModelTracer
    node: Node
    opset: int

    def has_output(self, output: int) -> bool:
        return output < len(self.node.outputs) and self.node.outputs[output] is not None

    def ints(self, given: Ints) -> Shape:
        """Read integers on the host. An absent input has none."""
        if not isinstance(given, Tensor):
            return given or ()
        require(is_integral(given.dtype), f"sizes and axes must be integers, got {given.dtype}.")
        return tuple(host_values(given))

    def number(self, given: Tensor | None, default: Any = None) -> Any:
        return default if given is None else host_number(given)

    def constant(self, values: Any, dtype: Any = None) -> Tensor:
        return constant(self.tracer, values, dtype)


def operator(*kinds: str) -> Callable[[_Converter], _Converter]:
    def register(converter: _Converter) -> _Converter:
        OPERATORS.update(dict.fromkeys(kinds, converter))
        return converter

    return register


def axes_of(axes: Sequence[int], rank: int) -> list[int]:
    found = [axis_of(axis, rank) for axis in axes]
    require(len(set(found)) == len(found), f"the axes {list(axes)} repeat.")
    return found


def padded(x: Tensor, pads: Pads, value: Any = 0, mode: str = "constant") -> Tensor:
    """Pad the last axes. A negative amount crops, after the other end is padded."""
    pads = [*[(0, 0)] * (x.ndim - len(pads)), *pads]
    sizes = [n + before + after for n, (before, after) in zip(x.shape, pads, strict=True)]
    require(all(n >= 0 for n in sizes), f"the pads {pads} crop more than shape {x.shape} has.")
    if any(added := [max(n, 0) for pair in pads for n in pair]):
        x = op("pad", x, paddings=added, pad_value=value, mode=mode)
    starts = (max(-before, 0) for before, _ in pads)
    return x[tuple(slice(start, start + n) for start, n in zip(starts, sizes, strict=True))]
