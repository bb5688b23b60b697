"""Small things that several back ends need."""

import functools
import math
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from placeops.registry import (
    ANY,
    DTYPES,
    Array,
    Context,
    FallbackWarning,
    Input,
    OpDef,
    OutOfMemoryError,
    Output,
    Shape,
    StagedCall,
    Trait,
    is_narrow_float,
    reason_of,
    require,
    require_host_memory,
)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def outer_axis_inner(shape: Shape, axis: int) -> tuple[int, int, int]:
    """The shape as three sizes: the axes before `axis`, that axis, and the axes after it."""
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]
    """In elements, one for each operand."""


def broadcast_strides(shape: Shape, to: Shape) -> tuple[int, ...]:
    """The strides that show a row-major array in the shape `to`."""
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(0 if size == 1 else stride)
        stride *= size
    return (0,) * (len(to) - len(shape)) + tuple(reversed(strides))


def coalesce(shape: Shape, *strides: Sequence[int]) -> list[Axis]:
    """The axes, innermost first, without those of size 1 and merged where every operand allows.

    There is always at least one.
    """
    axes: list[Axis] = []
    for size, steps in zip(shape, zip(*strides, strict=True), strict=True):
        if size != 1:
            if axes and axes[-1].strides == tuple([size * each for each in steps]):
                size *= axes.pop().size
            axes.append(Axis(size, steps))
    return axes[::-1] or [Axis(1, (0,) * len(strides))]


def require_indices(lowest: int, highest: int, size: int, op: str = "gather") -> None:
    culprit = lowest if lowest < 0 else highest
    require(0 <= culprit < size, f"{op}: index {culprit} is out of range for an axis of {size}.")


@functools.cache
def private_op(name: str, inputs: int, outputs: int, infer_shape: Callable[..., Any]) -> OpDef:
    """An op that is not in the table, so that only a back end's pass makes calls of it."""
    return OpDef(
        name=name,
        doc="A call that a pass has made.",
        inputs=tuple(Input(f"x{k}", dtype=ANY) for k in range(inputs)),
        attrs=(),
        outputs=tuple(Output(f"out{k}", dtype=ANY) for k in range(outputs)),
        dtypes=tuple(DTYPES),
        key="x0",
        infer_shape=infer_shape,
        traits=Trait.PURE,
    )


def warn_of_loss(consequence: str, error: Exception) -> None:
    """For a part of another library that has gone or changed, and that we can do without."""
    warnings.warn(f"{consequence}: {reason_of(error)}", FallbackWarning, stacklevel=3)


def require_room_to_widen(*tensors: Array) -> None:
    """Hold the float32 copies of narrow arrays or TensorMetas to the host's free memory."""
    narrow = (x for x in tensors if x is not None and is_narrow_float(x.dtype))
    require_host_memory(sum(4 * x.size for x in narrow))


def all_zeros(ctx: Context) -> StagedCall:
    """The kernel for an empty input, whose every sum is 0."""
    out = ctx.outputs
    if isinstance(out, tuple):
        return StagedCall(lambda *_: tuple(x and np.zeros(x.shape, x.dtype) for x in out))
    return StagedCall(lambda *_: np.zeros(out.shape, out.dtype))


def materialized(foreign: Any) -> Any:
    """An array whose memory holds its values. DLPack knows nothing of torch's lazy tensors."""
    torch: Any = sys.modules.get("torch")
    is_tensor = isinstance(foreign, getattr(torch, "Tensor", ()))
    if not is_tensor or foreign.layout != torch.strided:
        return foreign
    try:
        if foreign.data_ptr() == foreign.storage_offset() * foreign.itemsize and foreign.numel():
            if not foreign.untyped_storage().nbytes():
                raise BufferError("its storage has been freed")
            # Some of torch's derivatives give zeros that have no memory. Their copy has some.
            copy = foreign.detach().clone(memory_format=torch.contiguous_format)
            if not copy.data_ptr():
                raise BufferError("it has no memory that holds its values")
            return copy
        if foreign.is_conj() or foreign.is_neg():
            return foreign.detach().resolve_conj().resolve_neg()
    except torch.OutOfMemoryError as error:
        raise OutOfMemoryError(f"cannot evaluate a lazy tensor: {reason_of(error)}") from error
    return foreign
