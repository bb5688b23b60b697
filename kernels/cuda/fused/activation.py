"""gelu and silu: the functions of activation.cuh, in the generator's map."""

from placeops.kernels.loops.calls import nest_of
from placeops.opdefs.common.activation import SATURATED
from placeops.registry import DTYPES

from ..generated import OWN_FUNCTION, queue
from ..schedule import Buffer, Schedule


def activation(schedule: Schedule, distribution: str, x: Buffer, out_grad: Buffer | None) -> None:
    """Queue x F(x), or with an out_grad its gradient. `distribution` is F, as in activation.cuh."""
    definition = f'using X = {DTYPES[x.dtype.name].c};\n#include "activation.cuh"'
    function, inputs = (
        ("{1} * activation_slope", [x, out_grad]) if out_grad else ("activation", [x])
    )
    literal = distribution.replace("{", "{{").replace("}", "}}")
    spelling, out = f"{function}({{0}}, Real({SATURATED}), {literal})", schedule.outputs[0]
    queue(schedule, nest_of(OWN_FUNCTION, inputs, out, {}), [*inputs, out], definition, spelling)
