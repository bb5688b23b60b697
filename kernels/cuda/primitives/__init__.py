"""The primitives, in plain CuPy."""

import functools
from types import SimpleNamespace
from typing import Any

import cupy as cp
import cupyx.scipy.special

from placeops.kernels.composite.array_primitives import ArrayPrimitives
from placeops.opdefs.primitives import PRIMITIVES
from placeops.registry import Array, Context

from ..blas import gemm
from ..launch import Scheduled
from ..schedule import Buffer, Schedule


class _CupyPrimitives(ArrayPrimitives):
    def erf(self, x: Array) -> Array:
        return cupyx.scipy.special.erf(x)

    def extremes(self, indices: Array) -> tuple[int, int]:
        lowest, highest = cp.stack([indices.min(), indices.max()]).get()  # gather's one wait
        return int(lowest), int(highest)


_PRIMITIVES = _CupyPrimitives(cp)


def _run(name: str, ctx: Context, /, *inputs: Array, **attrs: Any) -> Array:
    with cp.cuda.Device(ctx.place.index):
        return _PRIMITIVES(name, ctx.outputs, *inputs, **attrs)


@Scheduled
def matmul(
    schedule: Schedule, x: Buffer, y: Buffer, *, transpose_x: bool, transpose_y: bool
) -> None:
    gemm(schedule, x, y, schedule.outputs[0], op_a="NT"[transpose_x], op_b="NT"[transpose_y])


KERNELS = SimpleNamespace(**{name: functools.partial(_run, name) for name in PRIMITIVES})
KERNELS.matmul = matmul
