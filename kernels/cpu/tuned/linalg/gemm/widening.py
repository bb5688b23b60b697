"""Makes a kernel for 16 and 32 bits from one for float32."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from placeops.kernels.common import require_room_to_widen
from placeops.registry import HALF_DTYPES, Array, Context, Staged, StagedCall, TensorMeta, is_half

from ....constants import declare, derived, is_constant
from ....threads import task_count
from ...runtime.jit import In, Out, WideIn, WideOut
from ...runtime.memory import FLOAT32, aligned, with_output
from ...runtime.thread_pool import Tasks
from ...vector.loops import copy, split_range


@Tasks.for_dtypes(*HALF_DTYPES)
def _widen(task: int, tasks: int, source: In, target: WideOut) -> None:
    start, stop = split_range(source.size, task, tasks)
    copy(start, stop, None, source, target)


@Tasks.for_dtypes(*HALF_DTYPES)
def _narrow(task: int, tasks: int, source: WideIn, target: Out) -> None:
    start, stop = split_range(source.size, task, tasks)
    copy(start, stop, None, source, target)


def to_float32(x: Array) -> Array:
    wide = aligned(x.shape, FLOAT32)
    _widen.bind(x.dtype, task_count(6 * x.size))(x, wide)
    if is_constant(x):
        declare([wide])
    return wide


def narrow_into(wide: Array, out: Array) -> None:
    _narrow.bind(out.dtype, task_count(6 * out.size))(wide, out)


def _is_narrow(x: Any) -> bool:
    return x is not None and is_half(x.dtype)


def in_float32(stage: Callable[..., StagedCall]) -> Staged:
    """Decorates `stage(out, *inputs, **attrs)`, which sees float32, for an op with one output."""

    @functools.wraps(stage)
    def kernel(ctx: Context, *inputs: Any, **attrs: Any) -> StagedCall:
        if not _is_narrow(out := ctx.outputs):
            return stage(out, *inputs, **attrs)
        metas = (TensorMeta(x.shape, FLOAT32) if _is_narrow(x) else x for x in (out, *inputs))
        compute = stage(*metas, **attrs).run

        def write(*arrays: Array) -> None:
            require_room_to_widen(*arrays)
            wide = (derived(x, "wide", to_float32) if _is_narrow(x) else x for x in arrays[:-1])
            narrow_into(compute(*wide), arrays[-1])

        return with_output(out, write, is_recordable=False)

    return Staged(kernel)
