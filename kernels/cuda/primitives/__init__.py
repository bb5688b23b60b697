"""The primitives. Most are one launch in their own dtype, on one of a few templates."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from placeops.kernels.common import broadcast_strides
from placeops.opdefs.primitives.indexing import ranges_of
from placeops.registry import Array, Context, Shape, Staged, TensorMeta, is_integral

from ..runtime.launch import Scheduled
from ..schedule import Buffer, Schedule
from . import blas, concat, elementwise, fill, gather, reduce, scatter_add, transpose


def _elementwise(expression: str) -> Scheduled:
    def kernel(schedule: Schedule, *inputs: Buffer, **_: Any) -> None:
        elementwise.elementwise(schedule, expression, inputs, schedule.outputs[0])

    return Scheduled(kernel)


def _reduction(queue: Callable[..., None], **options: bool) -> Scheduled:
    def kernel(schedule: Schedule, x: Buffer, *, axes: Shape, keep_dims: bool) -> None:
        queue(schedule, x, schedule.outputs[0], axes, **options)

    return Scheduled(kernel)


@Scheduled
def _argmax(schedule: Schedule, x: Buffer, *, axis: int | None, keepdim: bool, dtype: str) -> None:
    reduce.argmax(schedule, x, schedule.outputs[0], axis)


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
def _expand(schedule: Schedule, x: Buffer, *, shape: Shape) -> None:
    out = schedule.outputs[0]
    elementwise.strided_copy(schedule, x, out, broadcast_strides(x.shape, out.shape))


@Scheduled
def _gather(schedule: Schedule, x: Buffer, indices: Buffer, *, axis: int) -> None:
    gather.gather(schedule, x, indices, schedule.outputs[0], axis)


@Scheduled
def _scatter_add(
    schedule: Schedule, x: Buffer, indices: Buffer, updates: Buffer, *, axis: int
) -> None:
    scatter_add.scatter_add(schedule, x, indices, updates, schedule.outputs[0], axis)


@Scheduled
def _slice(schedule: Schedule, x: Buffer, **attrs: Any) -> None:
    axes = list(zip(ranges_of(x.shape, **attrs), broadcast_strides(x.shape, x.shape), strict=True))
    elementwise.strided_copy(
        schedule,
        x,
        schedule.outputs[0],
        [taken.step * stride for taken, stride in axes],
        sum(taken.start * stride for taken, stride in axes),
    )


@Scheduled
def _concat(schedule: Schedule, x: tuple[Buffer, ...], *, axis: int) -> None:
    concat.concat(schedule, x, schedule.outputs[0], axis)


@Scheduled
def _matmul(
    schedule: Schedule, x: Buffer, y: Buffer, *, transpose_x: bool, transpose_y: bool
) -> None:
    gemm = blas.integer_gemm if is_integral(x.dtype) else blas.gemm
    gemm(schedule, x, y, schedule.outputs[0], op_a="NT"[transpose_x], op_b="NT"[transpose_y])


KERNELS = SimpleNamespace(
    **{name: _elementwise(expression) for name, expression in elementwise.EXPRESSIONS.items()},
    reduce_sum=_reduction(reduce.reduce_sum),
    reduce_mean=_reduction(reduce.reduce_sum, mean=True),
    reduce_max=_reduction(reduce.reduce_max),
    argmax=_argmax,
    full_like=_full_like,
    reshape=_reshape,
    transpose=_transpose,
    expand=_expand,
    gather=_gather,
    scatter_add=_scatter_add,
    slice=_slice,
    concat=_concat,
    matmul=_matmul,
    widening_matmul=_matmul,
)
