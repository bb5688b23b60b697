from typing import Any

from ..runtime.launch import Scheduled
from ..schedule import Buffer, Schedule
from .convolution.operations import convolve, filter_gradient, of_conv2d_transpose


@Scheduled
def conv2d_transpose_grad(
    schedule: Schedule, x: Buffer, filter: Buffer, out_grad: Buffer, **attrs: Any
) -> None:
    x_grad, filter_grad = schedule.outputs
    if x_grad:
        convolve(schedule, of_conv2d_transpose(x_grad, filter, out_grad, **attrs))
    if filter_grad:
        filter_gradient(schedule, of_conv2d_transpose(x, filter_grad, out_grad, **attrs))
