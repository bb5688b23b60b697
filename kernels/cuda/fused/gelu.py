from ..runtime.launch import Scheduled
from ..schedule import Buffer, Schedule
from .activation import activation


@Scheduled
def gelu(
    schedule: Schedule, x: Buffer, out_grad: Buffer | None = None, *, approximate: bool
) -> None:
    activation(schedule, "gelu_tanh" if approximate else "gelu", x, out_grad)


gelu_grad = gelu
