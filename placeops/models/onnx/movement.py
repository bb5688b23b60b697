"""Operators that create, reshape and index tensors."""

import math
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from placeops.program import Tensor
from placeops.registry import Shape, is_inexact, require

from ..lowering import indexing
from ..lowering.common import (
    axes_of,
    axis_of,
    host_number,
    host_values,
    iota,
    on_axis,
    op,
    op_outputs,
    range_of,
    tracer_of,
)
from ..lowering.einsum import einsum
from ..lowering.movement import depth_to_space, expanded, padded, space_to_depth
from ..lowering.table import Call, Flag, Float, Int, Ints
from .entries import ELEMENT_TYPES, entry

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}


@entry("Shape")
def shape_of(x: Tensor, *, call: Call, start: int = 0, end: int | None = None) -> Tensor:
    return call.constant(x.shape[start:end], "int64")


@entry("Size")
def size_of(x: Tensor, *, call: Call) -> Tensor:
    return call.constant(x.size, "int64")


@entry("ConstantOfShape")
def constant_of_shape(shape: Ints, *, call: Call, value: NDArray[Any] | None = None) -> Tensor:
    one = call.constant(np.float32(0) if value is None else value.reshape(()))
    return expanded(one, shape)


@entry("Range")
def range_between(
    start: Tensor, limit: Tensor, delta: Tensor, *, call: Call, stash_type: Literal[1] = 1
) -> Tensor:
    return range_of(call.tracer, map(host_number, (start, limit, delta)), start.dtype)


@entry("Reshape")
def reshape(x: Tensor, shape: Ints, *, call: Call, allowzero: Flag = 0) -> Tensor:
    sizes = shape
    if not allowzero:
        require(0 not in sizes[x.ndim :], f"a 0 in {list(sizes)} has no size of {x.shape} to keep.")
        sizes = tuple(size or x.shape[axis] for axis, size in enumerate(sizes))
    return x.reshape(sizes)


@entry("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    require(abs(axis) <= x.ndim, f"axis {axis} is out of range for rank {x.ndim}.")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@entry("Squeeze")
def squeeze(x: Tensor, axes: Ints = (), *, call: Call) -> Tensor:
    ones = (axis for axis, size in enumerate(x.shape) if size == 1)
    dropped = axes_of(axes, x.ndim) if axes or call.node.inputs[1:] else list(ones)
    require(
        all(x.shape[axis] == 1 for axis in dropped),
        f"the axes {dropped} of {x.shape} are not all of size 1.",
    )
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in dropped])


@entry("Unsqueeze")
def unsqueeze(x: Tensor, axes: Ints, *, call: Call) -> Tensor:
    added, shape = axes, list(x.shape)
    for axis in sorted(axes_of(added, x.ndim + len(added))):
        shape.insert(axis, 1)
    return x.reshape(shape)


@entry("Transpose")
def transpose(x: Tensor, *, perm: Shape = ()) -> Tensor:
    return x.transpose(perm)


@entry("Expand")
def expand(x: Tensor, shape: Ints, *, call: Call) -> Tensor:
    return expanded(x, shape)


@entry("Tile")
def tile(x: Tensor, repeats: Ints, *, call: Call) -> Tensor:
    times = repeats
    require(len(times) == x.ndim, f"repeats must have {x.ndim} values, got {list(times)}.")
    return op("tile", x, repeat_times=times)


@entry("Concat")
def concat(*inputs: Tensor, axis: int) -> Tensor:
    return op("concat", list(inputs), axis=axis)


@entry("Split")
def split(
    x: Tensor, split: Ints = (), *, call: Call, axis: int = 0, num_outputs: int | None = None
) -> Any:
    count, length = len(call.node.outputs), x.shape[axis_of(axis, x.ndim)]
    sizes, part = split, -(-length // count)
    require(num_outputs in (None, count), f"num_outputs is {num_outputs}, but it has {count}.")
    if not sizes:
        require(num_outputs or length % count == 0, f"{length} is not {count} equal parts.")
        sizes = tuple(min(part, max(length - k * part, 0)) for k in range(count))
    require(
        len(sizes) == count and all(n >= 0 for n in sizes),
        f"split {list(sizes)} is not {count} sizes.",
    )
    return tuple(op_outputs("split", x, num_or_sections=sizes, axis=axis))


@entry("Slice")
def slice_of(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints = (), steps: Ints = (), *, call: Call
) -> Tensor:
    first, last = starts, ends
    cut = axes_of(axes or range(len(first)), x.ndim)
    require(len(cut) == len(first), "starts and axes must have one length.")
    # Going backwards from before the first element, ONNX takes that one and Python none.
    clamped = [max(start, -x.shape[axis]) for axis, start in zip(cut, first, strict=True)]
    return x[indexing.slices(x, cut, clamped, last, steps or [1] * len(first))]


@entry("Gather")
def gather(x: Tensor, indices: Tensor, *, call: Call, axis: int = 0) -> Tensor:
    axis, tracer = axis_of(axis, x.ndim), call.tracer
    is_table = x.value in tracer.stored and x.ndim == 2 and axis == 0 and is_inexact(x.dtype)
    if is_table and tracer.reads_inputs(indices) and not tracer.mode.wraps_ids:
        tracer.trusts_ids = True
        return op("embedding", indices, x)
    return indexing.gather(x, indices, axis)


@entry("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return indexing.take_along_axis(x, indices, axis)


@entry("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    return indexing.gather_nd(x, indices, batch_dims)


@entry("OneHot")
def one_hot(indices: Tensor, depth: Float, values: Tensor, *, call: Call, axis: int = -1) -> Tensor:
    axis, count = axis_of(axis, indices.ndim + 1), math.trunc(depth)
    indices = op("unsqueeze", indices.astype("int64"), axis=[axis])
    classes = on_axis(iota(call.tracer, count), axis, indices.ndim)
    return values[1].where((indices == classes) | (indices == classes - count), values[0])


@entry("EyeLike")
def eye_like(x: Tensor, *, call: Call, dtype: int | None = None, k: int = 0) -> Tensor:
    rows, columns = (iota(call.tracer, size) for size in x.shape)
    return (columns - rows[:, None] == k).astype(ELEMENT_TYPES[dtype] if dtype else x.dtype)


@entry("ReverseSequence")
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, call: Call, batch_axis: Flag = 1, time_axis: Flag = 0
) -> Tensor:
    steps = on_axis(iota(call.tracer, x.shape[time_axis]), time_axis, x.ndim)
    ends = on_axis(lengths, batch_axis, x.ndim)
    return op("take_along_axis", x, (ends - 1 - steps).where(steps < ends, steps), axis=time_axis)


@entry("Einsum")
def einsum_of(*operands: Tensor, equation: str) -> Tensor:
    return einsum(equation, operands)


@entry("Trilu")
def trilu(x: Tensor, k: Int = 0, *, call: Call, upper: Flag = 1) -> Tensor:
    return op("triu" if upper else "tril", x, diagonal=k)


def _is_plain(value: Tensor) -> bool:
    """Whether a number is the same in every call, and fits in a float attribute."""
    known = tracer_of(value).known(value)
    return known is not None and (is_inexact(value.dtype) or abs(int(known.sum())) < 2**53)


@entry("Pad")
def pad(
    x: Tensor,
    pads: Ints,
    constant_value: Tensor | None = None,
    axes: Ints = (),
    *,
    call: Call,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
    value: float = 0,
) -> Tensor:
    amounts, pairs = pads, [(0, 0)] * x.ndim
    chosen = axes_of(axes or range(x.ndim), x.ndim)
    require(len(amounts) == 2 * len(chosen), f"pads must have {2 * len(chosen)} values.")
    for k, axis in enumerate(chosen):
        pairs[axis] = amounts[k], amounts[k + len(chosen)]
    if mode == "constant" and constant_value is not None and not _is_plain(constant_value):
        is_inside = padded(x.constant(np.True_).broadcast_to(x.shape), pairs)
        return padded(x, pairs).where(is_inside, constant_value.reshape(()))
    if mode == "constant":
        return padded(x, pairs, float(next(iter(host_values(constant_value)), value)))
    if mode == "wrap":  # which joins the ends that a crop leaves
        x = padded(x, [(min(before, 0), min(after, 0)) for before, after in pairs])
        pairs = [(max(before, 0), max(after, 0)) for before, after in pairs]
    return padded(x, pairs, mode=_PAD_MODES[mode])


entry("DepthToSpace", mode=["DCR", "CRD"])(
    lambda x, *, blocksize, mode="DCR": depth_to_space(x, blocksize, mode)
)
entry("SpaceToDepth", mode=["DCR", "CRD"])(
    lambda x, *, blocksize, mode="DCR": space_to_depth(x, blocksize, mode)
)
