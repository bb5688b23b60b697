"""Launches activation.cu, for gelu and silu."""

from placeops.opdefs.common.activation import SATURATED

from ..primitives.elementwise import elementwise
from ..schedule import Buffer, Schedule


def activation(schedule: Schedule, distribution: str, x: Buffer, out_grad: Buffer | None) -> None:
    """Queue x F(x), or with an out_grad its gradient. `distribution` is F, as in activation.cuh."""
    arguments = f"(x, Real({SATURATED}), {distribution})"
    expression, inputs = (
        ("y * activation_slope", [x, out_grad]) if out_grad else ("activation", [x])
    )
    elementwise(
        schedule, expression + arguments, inputs, schedule.outputs[0], file="fused/activation.cu"
    )
