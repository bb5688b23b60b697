from typing import Any

from ..runtime.launch import Scheduled
from ..schedule import Buffer, Schedule
from .convolution.operations import of_conv2d_transpose, transpose


@Scheduled
def conv2d_transpose(schedule: Schedule, x: Buffer, filter: Buffer, **attrs: Any) -> None:
    transpose(schedule, of_conv2d_transpose(x, filter, schedule.outputs[0], **attrs))
