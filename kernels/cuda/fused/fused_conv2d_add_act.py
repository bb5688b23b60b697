from typing import Any

from ..runtime.launch import Scheduled
from ..schedule import Buffer, Schedule
from .convolution.operations import convolve, of_conv2d
from .epilogue import Epilogue


@Scheduled
def fused_conv2d_add_act(
    schedule: Schedule,
    input: Buffer,
    filter: Buffer,
    bias: Buffer | None,
    residual_data: Buffer | None,
    *,
    activation: str,
    **attrs: Any,
) -> None:
    problem = of_conv2d(input, filter, schedule.outputs[0], **attrs)
    convolve(schedule, problem, Epilogue(bias, residual_data, activation))
