from ..runtime.launch import Scheduled
from ..schedule import Buffer, Schedule
from .activation import activation


@Scheduled
def silu(schedule: Schedule, x: Buffer, out_grad: Buffer | None = None) -> None:
    activation(schedule, "silu", x, out_grad)


silu_grad = silu
