"""What follows a product in a fused op: activation(product + bias + residual), rounded once."""

from dataclasses import replace
from typing import NamedTuple

from placeops.kernels.loops.ir import Loop, Node
from placeops.opdefs.common.activation import SATURATED
from placeops.registry import DTYPES, Shape

from ..generated import OWN_FUNCTION, elementwise
from ..schedule import Buffer, Schedule
from ..views import Strided
from .activation import DISTRIBUTIONS

ACTIVATIONS = {
    "identity": "x",
    "relu": "at_least(x, 0)",
    "relu6": "relu6(x)",
    "hardswish": "at_least(x, -3) * (relu6(x + 3) * Real(1.0 / 6))",
    **{name: f"activation(x, Real({SATURATED}), {x})" for name, x in DISTRIBUTIONS.items()},
}
"""As epilogue.cuh takes them."""


class Epilogue(NamedTuple):
    bias: Buffer | None = None
    residual: Buffer | None = None
    """It is laid out as the output is."""
    activation: str = "identity"

    def apply(
        self, schedule: Schedule, products: Strided, out: Strided, bias_strides: Shape
    ) -> None:
        """Queues it for a view of the output."""
        terms, wide = [products], DTYPES[out.dtype.name].accumulator
        terms += [Strided(self.bias, out.shape, bias_strides)] if self.bias else []
        terms += [replace(out, buffer=self.residual)] if self.residual else []
        nodes: list[Node] = []

        def emit(op: str, *operands: int, dtype: str = wide) -> int:
            nodes.append(Node(op, operands, dtype))
            return len(terms) + len(nodes) - 1

        value = emit("cast", 0)
        for term in range(1, len(terms)):
            value = emit("add", value, emit("cast", term))
        value = emit("cast", emit(OWN_FUNCTION, value), dtype=out.dtype.name)
        loop = Loop(tuple(x.dtype.name for x in terms), tuple(nodes), (value,))
        definition = (
            f"using X = {DTYPES[out.dtype.name].c};\n"
            f'#define ACTIVATION {ACTIVATIONS[self.activation]}\n#include "epilogue.cuh"'
        )
        elementwise(schedule, loop, [*terms, out], definition, "activated({0})")

    def apply_to_zeros(self, schedule: Schedule, out: Strided, bias_strides: Shape) -> None:
        """For a product with no terms."""
        if out.size:
            schedule.zero(zero := schedule.scratch(1, out.dtype))
            self.apply(schedule, Strided.of(zero), out, bias_strides)


NO_EPILOGUE = Epilogue()
