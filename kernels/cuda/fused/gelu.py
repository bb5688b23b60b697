from placeops.opdefs.activations.gelu import TANH_CUBIC, TANH_LINEAR

from ..runtime.launch import Scheduled
from ..schedule import Buffer, Schedule
from .activation import activation

_NEARLY_NORMAL = f"CubicLogistic{{{TANH_LINEAR}, {TANH_CUBIC}}}"


@Scheduled
def gelu(
    schedule: Schedule, x: Buffer, out_grad: Buffer | None = None, *, approximate: bool
) -> None:
    activation(schedule, _NEARLY_NORMAL if approximate else "Normal()", x, out_grad)


gelu_grad = gelu
