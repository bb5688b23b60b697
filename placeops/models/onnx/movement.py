"""Operators that create, reshape and index tensors."""

import math
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from placeops.program import Tensor
from placeops.registry import Shape, always_equal, broadcast_shapes, is_inexact, require

from .. import indexing
from ..einsum import einsum
from ..lowering import axis_of, host_values, op, op_outputs, positions, range_of, require_sizes
from .common import Call, Flag, Ints, axes_of, operator, padded

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}


@operator("Shape")
def shape_of(call: Call, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return call.constant(x.shape[start:end], "int64")


@operator("Size")
def size_of(call: Call, x: Tensor) -> Tensor:
    return call.constant(x.size, "int64")


@operator("ConstantOfShape")
def constant_of_shape(call: Call, shape: Tensor, *, value: NDArray[Any] | None = None) -> Tensor:
    one = call.constant(np.float32(0) if value is None else value.reshape(()))
    return _expanded(one, call.ints(shape))


@operator("Range")
def range_between(
    call: Call, start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: Literal[1] = 1
) -> Tensor:
    return range_of(call.tracer, map(call.number, (start, limit, delta)), start.dtype)


@operator("Reshape")
def reshape(call: Call, x: Tensor, shape: Tensor, *, allowzero: Flag = 0) -> Tensor:
    sizes = call.ints(shape)
    if not allowzero:
        require(0 not in sizes[x.ndim :], f"a 0 in {list(sizes)} has no size of {x.shape} to keep.")
        sizes = tuple(size or x.shape[axis] for axis, size in enumerate(sizes))
    return x.reshape(sizes)


@operator("Flatten")
def flatten(call: Call, x: Tensor, *, axis: int = 1) -> Tensor:
    require(abs(axis) <= x.ndim, f"axis {axis} is out of range for rank {x.ndim}.")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze")
def squeeze(call: Call, x: Tensor, axes: Ints = None) -> Tensor:
    ones = (axis for axis, size in enumerate(x.shape) if size == 1)
    dropped = list(ones) if axes is None else axes_of(call.ints(axes), x.ndim)
    require(
        all(x.shape[axis] == 1 for axis in dropped),
        f"the axes {dropped} of {x.shape} are not all of size 1.",
    )
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in dropped])


@operator("Unsqueeze")
def unsqueeze(call: Call, x: Tensor, axes: Ints) -> Tensor:
    added, shape = call.ints(axes), list(x.shape)
    for axis in sorted(axes_of(added, x.ndim + len(added))):
        shape.insert(axis, 1)
    return x.reshape(shape)


@operator("Transpose")
def transpose(call: Call, x: Tensor, *, perm: Shape = ()) -> Tensor:
    return x.transpose(perm)


def _expanded(x: Tensor, shape: Shape) -> Tensor:
    require_sizes(shape)
    shape = broadcast_shapes(x.shape, shape)
    return (
        x.reshape(shape)
        if always_equal(math.prod(shape), x.size) and x.size
        else op("expand", x, shape=shape)
    )


@operator("Expand")
def expand(call: Call, x: Tensor, shape: Tensor) -> Tensor:
    return _expanded(x, call.ints(shape))


@operator("Tile")
def tile(call: Call, x: Tensor, repeats: Tensor) -> Tensor:
    times = call.ints(repeats)
    require(len(times) == x.ndim, f"repeats must have {x.ndim} values, got {list(times)}.")
    return op("tile", x, repeat_times=times)


@operator("Concat")
def concat(call: Call, *inputs: Tensor, axis: int) -> Tensor:
    return op("concat", list(inputs), axis=axis)


@operator("Split")
def split(
    call: Call, x: Tensor, split: Ints = None, *, axis: int = 0, num_outputs: int | None = None
) -> Any:
    count, length = len(call.node.outputs), x.shape[axis_of(axis, x.ndim)]
    sizes, part = call.ints(split), -(-length // count)
    require(num_outputs in (None, count), f"num_outputs is {num_outputs}, but it has {count}.")
    if not sizes:
        require(num_outputs or length % count == 0, f"{length} is not {count} equal parts.")
        sizes = tuple(min(part, max(length - k * part, 0)) for k in range(count))
    require(
        len(sizes) == count and all(n >= 0 for n in sizes),
        f"split {list(sizes)} is not {count} sizes.",
    )
    return op_outputs("split", x, num_or_sections=sizes, axis=axis)


@operator("Slice")
def slice_of(
    call: Call, x: Tensor, starts: Tensor, ends: Tensor, axes: Ints = None, steps: Ints = None
) -> Tensor:
    first, last = call.ints(starts), call.ints(ends)
    cut = axes_of(call.ints(axes) or range(len(first)), x.ndim)
    require(len(cut) == len(first), "starts and axes must have one length.")
    # Going backwards from before the first element, ONNX takes that one and Python none.
    clamped = [max(start, -x.shape[axis]) for axis, start in zip(cut, first, strict=True)]
    return x[indexing.slices(x, cut, clamped, last, call.ints(steps) or [1] * len(first))]


@operator("Gather")
def gather(call: Call, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis, tracer = axis_of(axis, x.ndim), call.tracer
    is_table = x.value in tracer.stored and x.ndim == 2 and axis == 0 and is_inexact(x.dtype)
    if is_table and tracer.reads_inputs(indices):
        # Ids are not wrapped, or every language model would need integer arithmetic on the device.
        return op("embedding", indices, x)
    return indexing.gather(x, indices, axis)


@operator("GatherElements")
def gather_elements(call: Call, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return indexing.take_along_axis(x, indices, axis)


@operator("GatherND")
def gather_nd(call: Call, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    return indexing.gather_nd(x, indices, batch_dims)


@operator("ScatterND")
def scatter_nd(
    call: Call,
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    reduction: Literal["none", "add"] = "none",
) -> Tensor:
    """Without a reduction, the last of repeated indices wins, as in ONNX's own loop."""
    sizes = x.shape[: indices.shape[-1]]
    rows = call.constant(positions(math.prod(sizes)).reshape(sizes))
    chosen, flat = indexing.gather_nd(rows, indices), x.reshape(rows.size, *x.shape[len(sizes) :])
    if reduction == "add":
        return op("scatter_add", flat, chosen, updates).reshape(x.shape)
    # Scatter the updates' numbers, from 1, and then gather. Values are moved and never added.
    chosen = chosen.reshape(chosen.size)
    is_last = indexing.is_last_write(chosen, rows.size)
    numbers = call.constant(positions(chosen.size) + 1).where(is_last, 0)
    update_of_row = op("scatter_add", rows.full(0, (rows.size,)), chosen, numbers)
    source = call.constant(positions(rows.size)).where(
        update_of_row == 0, update_of_row + (rows.size - 1)
    )
    both = op("concat", [flat, updates.reshape(chosen.size, *flat.shape[1:])])
    return both.take(source, 0).reshape(x.shape)


@operator("Einsum")
def einsum_of(call: Call, *operands: Tensor, equation: str) -> Tensor:
    return einsum(equation, operands)


@operator("Trilu")
def trilu(call: Call, x: Tensor, k: Tensor | None = None, *, upper: Flag = 1) -> Tensor:
    return op("triu" if upper else "tril", x, diagonal=call.number(k, 0))


@operator("Pad")
def pad(
    call: Call,
    x: Tensor,
    pads: Tensor,
    constant_value: Tensor | None = None,
    axes: Ints = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Tensor:
    amounts, pairs = call.ints(pads), [(0, 0)] * x.ndim
    chosen = axes_of(call.ints(axes) or range(x.ndim), x.ndim)
    require(len(amounts) == 2 * len(chosen), f"pads must have {2 * len(chosen)} values.")
    for k, axis in enumerate(chosen):
        pairs[axis] = amounts[k], amounts[k + len(chosen)]
    if mode == "constant":
        return padded(x, pairs, float(next(iter(host_values(constant_value)), 0)))
    if mode == "wrap":  # which joins the ends that a crop leaves
        x = padded(x, [(min(before, 0), min(after, 0)) for before, after in pairs])
        pairs = [(max(before, 0), max(after, 0)) for before, after in pairs]
    return padded(x, pairs, mode=_PAD_MODES[mode])


@operator("DepthToSpace")
def depth_to_space(
    call: Call, x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR"
) -> Tensor:
    return indexing.depth_to_space(x, blocksize, mode)


@operator("SpaceToDepth")
def space_to_depth(
    call: Call, x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR"
) -> Tensor:
    return indexing.space_to_depth(x, blocksize, mode)
