from typing import Any

from ..runtime.launch import Scheduled
from ..schedule import Buffer, Schedule
from .group_norm import normalize


@Scheduled
def group_norm_silu(
    schedule: Schedule, x: Buffer, scale: Buffer | None, bias: Buffer | None, **attrs: Any
) -> None:
    normalize(schedule, x, scale, bias, **attrs, silu=True)
