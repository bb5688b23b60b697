"""gelu and silu: the functions of activation.cuh, in the generator's map."""

from placeops.kernels.loops.calls import nest_of
from placeops.opdefs.activations.gelu import TANH_CUBIC, TANH_LINEAR
from placeops.opdefs.common.activation import SATURATED
from placeops.registry import DTYPES

from ..generated import OWN_FUNCTION, queue
from ..schedule import Buffer, Schedule

DISTRIBUTIONS = {
    "silu": "Logistic()",
    "gelu": "Normal()",
    "gelu_tanh": f"CubicLogistic{{{TANH_LINEAR}, {TANH_CUBIC}}}",
}
"""Each activation is x F(x), with this F of activation.cuh."""


def activation(schedule: Schedule, name: str, x: Buffer, out_grad: Buffer | None) -> None:
    """Queues one of DISTRIBUTIONS, or with an out_grad its gradient."""
    definition = f'using X = {DTYPES[x.dtype.name].c};\n#include "activation.cuh"'
    function, inputs = (
        ("{1} * activation_slope", [x, out_grad]) if out_grad else ("activation", [x])
    )
    literal = DISTRIBUTIONS[name].replace("{", "{{").replace("}", "}}")
    spelling, out = f"{function}({{0}}, Real({SATURATED}), {literal})", schedule.outputs[0]
    queue(schedule, nest_of(OWN_FUNCTION, inputs, out, {}), [*inputs, out], definition, spelling)
