from ..launch import Scheduled
from ..schedule import Buffer, Schedule
from .gate import gate


@Scheduled
def silu(schedule: Schedule, x: Buffer, out_grad: Buffer | None = None) -> None:
    gate(schedule, "Logistic()", x, out_grad)


silu_grad = silu
