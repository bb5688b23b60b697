"""The primitives. Most are generated; those that move tiles or follow indices are hand-written."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from placeops.kernels.loops.calls import FUSED, nest_of
from placeops.kernels.loops.listing import Generated
from placeops.opdefs import PRIMITIVES
from placeops.registry import Array, Context, Place, Shape, Staged, TensorMeta, is_integral

from ..generated import queue
from ..runtime.launch import Scheduled
from ..schedule import Buffer, Launch, Schedule
from . import blas, concat, indices, transpose


class _Generated(Scheduled, Generated):
    def __init__(self, op: str) -> None:
        def kernel(schedule: Schedule, /, *inputs: Any, **attrs: Any) -> None:
            outputs: Any = schedule.outputs
            queue(schedule, nest_of(op, inputs, outputs[0], attrs), [*inputs, *outputs])

        def sources(place: Place, *call: Any) -> list[str]:
            steps = self.schedule_on(place.index, *call).steps
            return [x.source.generated for x in steps if isinstance(x, Launch)]

        super().__init__(kernel)
        self.sources = functools.partial(sources)


@Staged
def _reshape(ctx: Context, x: TensorMeta, *, shape: Shape) -> Callable[[Array], Array]:
    return lambda x: x.reshape(ctx.outputs.shape)


@Scheduled
def _transpose(schedule: Schedule, x: Buffer, *, perm: Shape) -> None:
    transpose.transpose(schedule, x, schedule.outputs[0], perm)


@Scheduled
def _concat(schedule: Schedule, x: tuple[Buffer, ...], *, axis: int) -> None:
    concat.concat(schedule, x, schedule.outputs[0], axis)


@Scheduled
def _matmul(
    schedule: Schedule, x: Buffer, y: Buffer, *, transpose_x: bool, transpose_y: bool
) -> None:
    gemm = blas.integer_gemm if is_integral(x.dtype) else blas.gemm
    gemm(schedule, x, y, schedule.outputs[0], op_a="NT"[transpose_x], op_b="NT"[transpose_y])


_HAND_WRITTEN = {
    "reshape": _reshape,
    "transpose": _transpose,
    "gather": indices.CheckedAtOnce("gather", indices.unchecked_gather),
    "scatter_add": indices.CheckedAtOnce("scatter_add", indices.unchecked_scatter_add),
    "concat": _concat,
    "matmul": _matmul,
    "widening_matmul": _matmul,
}
KERNELS = SimpleNamespace(**{op: _Generated(op) for op in (*PRIMITIVES, FUSED)} | _HAND_WRITTEN)
