"""Launches gate.cu, for gelu and silu."""

from placeops.opdefs.gatekit import SATURATED

from ..primitives.elementwise import elementwise
from ..schedule import Buffer, Schedule


def gate(schedule: Schedule, distribution: str, x: Buffer, out_grad: Buffer | None) -> None:
    """Queue x F(x), or with an out_grad its gradient. `distribution` is F, as in gate.cuh."""
    arguments = f"(x, Real({SATURATED}), {distribution})"
    expression, inputs = ("y * gate_slope", [x, out_grad]) if out_grad else ("gate", [x])
    elementwise(schedule, expression + arguments, inputs, schedule.outputs[0], file="fused/gate.cu")
