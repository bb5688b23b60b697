"""The primitives. Each is one launch in its own dtype, on one of a few templates."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from placeops.registry import Array, Context, Shape, Staged, TensorMeta

from ..blas import gemm
from ..launch import Scheduled
from ..schedule import Buffer, Schedule
from . import elementwise, fill, gather, reduce, transpose


def _elementwise(expression: str) -> Scheduled:
    def kernel(schedule: Schedule, *inputs: Buffer, **_: Any) -> None:
        elementwise.elementwise(schedule, expression, inputs, schedule.outputs[0])

    return Scheduled(kernel)


def _reduction(reducer: reduce.Reducer, *, mean: bool = False) -> Scheduled:
    def kernel(schedule: Schedule, x: Buffer, *, axes: Shape, keep_dims: bool) -> None:
        reduce.reduce(schedule, reducer, x, schedule.outputs[0], axes, mean=mean)

    return Scheduled(kernel)


@Scheduled
def _full_like(schedule: Schedule, x: Buffer, *, value: float, shape: Shape | None) -> None:
    fill.fill(schedule, schedule.outputs[0], value)


@Staged
def _reshape(ctx: Context, x: TensorMeta, *, shape: Shape) -> Callable[[Array], Array]:
    return lambda x: x.reshape(ctx.outputs.shape)


@Scheduled
def _transpose(schedule: Schedule, x: Buffer, *, perm: Shape) -> None:
    transpose.transpose(schedule, x, schedule.outputs[0], perm)


@Scheduled
def _gather(schedule: Schedule, x: Buffer, indices: Buffer, *, axis: int) -> None:
    gather.gather(schedule, x, indices, schedule.outputs[0], axis)


@Scheduled
def _matmul(
    schedule: Schedule, x: Buffer, y: Buffer, *, transpose_x: bool, transpose_y: bool
) -> None:
    gemm(schedule, x, y, schedule.outputs[0], op_a="NT"[transpose_x], op_b="NT"[transpose_y])


KERNELS = SimpleNamespace(
    **{name: _elementwise(expression) for name, expression in elementwise.EXPRESSIONS.items()},
    reduce_sum=_reduction(reduce.SUM),
    reduce_mean=_reduction(reduce.SUM, mean=True),
    reduce_max=_reduction(reduce.MAX),
    full_like=_full_like,
    reshape=_reshape,
    transpose=_transpose,
    gather=_gather,
    matmul=_matmul,
)
