from typing import Any

from ..runtime.launch import Scheduled
from ..schedule import Buffer, Schedule
from .convolution.operations import convolve, of_conv2d


@Scheduled
def conv2d(schedule: Schedule, input: Buffer, filter: Buffer, **attrs: Any) -> None:
    convolve(schedule, of_conv2d(input, filter, schedule.outputs[0], **attrs))
