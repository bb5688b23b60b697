from typing import Any

from ..runtime.launch import Scheduled
from ..schedule import Buffer, Schedule
from .convolution.operations import filter_gradient, of_conv2d, transpose


@Scheduled
def conv2d_grad(
    schedule: Schedule, input: Buffer, filter: Buffer, out_grad: Buffer, **attrs: Any
) -> None:
    input_grad, filter_grad = schedule.outputs
    if input_grad:
        transpose(schedule, of_conv2d(input_grad, filter, out_grad, **attrs))
    if filter_grad:
        filter_gradient(schedule, of_conv2d(input, filter_grad, out_grad, **attrs))
