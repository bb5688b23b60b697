"""Ops that reshape, join, cut, repeat and pad."""

import functools
import math
from collections.abc import Sequence

from placeops.program import Tensor
from placeops.registry import broadcast_shapes, require

from ..lowering.common import (
    axis_of,
    channels_first,
    from_channels_first,
    op,
    op_outputs,
)
from ..lowering.movement import depth_to_space, padded, space_to_depth
from ..lowering.table import Float, Int, Ints
from .entries import LAYOUTS, entry, one_to_one

entry("builtin.combine")(lambda *parts: list(parts))
entry("assign share_data_")(lambda x: x)
entry("transpose")(lambda x, *, perm: x.transpose([axis_of(each, x.ndim) for each in perm]))
entry("stack")(lambda parts, *, axis: op("stack", parts, axis=axis))
entry("expand_as", target_shape=None)(lambda x, y: x.broadcast_to(y.shape))
one_to_one("flip", "axis")
one_to_one("triu tril", "diagonal")


@entry("reshape")
def _reshape(x: Tensor, shape: Ints) -> Tensor:
    """0 keeps a size, unless x has no elements: then it is a size, and -1 counts without it."""
    if x.size:
        return x.reshape([x.shape[k] if n == 0 else n for k, n in enumerate(shape)])
    if -1 in shape and shape.count(0) == x.shape.count(0):
        rest = math.prod(filter(None, x.shape)) // -math.prod(filter(None, shape))
        shape = [rest if n == -1 else n for n in shape]
    return x.reshape(shape)


@entry("flatten")
def _flatten(x: Tensor, *, start_axis: int, stop_axis: int) -> Tensor:
    return op("flatten", x, start_axis=start_axis, stop_axis=stop_axis) if x.ndim else x[None]


@entry("squeeze")
def squeeze(x: Tensor, axis: Ints) -> Tensor:
    """Drop the axes of size 1 among those given. Paddle leaves the others without an error."""
    axes = [axis_of(each, max(x.ndim, 1)) for each in axis] or range(x.ndim)
    return x.reshape([size for k, size in enumerate(x.shape) if k not in axes or size != 1])


@entry("unsqueeze")
def _unsqueeze(x: Tensor, axis: Ints) -> Tensor:
    """Insert the axes one after another. NumPy and ONNX count them all in the result."""
    shape = list(x.shape)
    for each in axis:
        shape.insert(axis_of(each, len(shape) + 1), 1)
    return x.reshape(shape)


@entry("concat")
def _concat(parts: list[Tensor], axis: Int) -> Tensor:
    return op("concat", parts, axis=axis)


def _split_sections(x: Tensor, sections: int | Sequence[int], axis: int) -> list[Tensor]:
    return list(op_outputs("split", x, num_or_sections=sections, axis=axis))


@entry("split")
def _split(x: Tensor, sections: Ints, axis: Int) -> list[Tensor]:
    return _split_sections(x, sections, axis)


@entry("split_with_num")
def _split_with_num(x: Tensor, axis: Int, *, num: int) -> list[Tensor]:
    return _split_sections(x, num, axis)


@entry("builtin.split")
def _unpack(parts: list[Tensor]) -> tuple[Tensor, ...]:
    require(isinstance(parts, list), "it takes a list of tensors.")
    return tuple(parts)


@entry("unbind unstack")
def _unstack(x: Tensor, *, axis: int, num: int = 0) -> list[Tensor]:
    return [squeeze(part, [axis]) for part in _split_sections(x, num or x.shape[axis], axis)]


@entry("expand")
def _expand(x: Tensor, shape: Ints) -> Tensor:
    added = shape[: max(len(shape) - x.ndim, 0)]
    require(-1 not in added, f"a -1 in {list(shape)} has no size of {x.shape} to keep.")
    return x.broadcast_to(
        tuple(x.shape[k] if n == -1 else n for k, n in enumerate(shape, -len(shape)))
    )


@entry("broadcast_tensors")
def _broadcast_tensors(parts: list[Tensor]) -> list[Tensor]:
    shape = functools.reduce(broadcast_shapes, [x.shape for x in parts])
    return [x.broadcast_to(shape) for x in parts]


@entry("meshgrid")
def _meshgrid(parts: list[Tensor]) -> list[Tensor]:
    rank = len(parts)
    return _broadcast_tensors([x.reshape(-1, *[1] * (rank - 1 - k)) for k, x in enumerate(parts)])


@entry("tile")
def _tile(x: Tensor, repeat_times: Ints) -> Tensor:
    return op("tile", x, repeat_times=repeat_times)


@entry("repeat_interleave", output_size=None)  # a hint
def _repeat_interleave(x: Tensor, *, repeats: int, axis: int) -> Tensor:
    after = axis_of(axis, x.ndim) + 1
    head, tail = x.shape[:after], x.shape[after:]
    copies = x.reshape(*head, 1, *tail).broadcast_to((*head, repeats, *tail))
    return copies.reshape(*head[:-1], head[-1] * repeats, *tail)


@entry("roll")
def _roll(x: Tensor, shifts: Ints, *, axis: list[int]) -> Tensor:
    if not axis:
        return _roll(x.reshape(x.size), shifts, axis=[0]).reshape(x.shape)
    for shift, each in zip(shifts, axis, strict=True):
        if x.size and (shift := shift % x.shape[each]):
            x = op("concat", _split_sections(x, [-1, shift], each)[::-1], axis=each)
    return x


@entry("pad")
def _pad(x: Tensor, pad_value: Float, *, paddings: list[int]) -> Tensor:
    require(len(paddings) == 2 * x.ndim, f"paddings must have {2 * x.ndim} values.")
    return padded(x, list(zip(paddings[::2], paddings[1::2], strict=True)), pad_value)


@entry("pad3d", mode=["constant", "reflect", "replicate", "circular"], data_format=LAYOUTS)
def _pad3d(x: Tensor, paddings: Ints, *, mode: str, pad_value: float, data_format: str) -> Tensor:
    left, right, top, bottom, front, back = paddings
    pads = [(front, back), (top, bottom), (left, right), *[(0, 0)] * (data_format[-1] == "C")]
    return padded(x, pads, pad_value if mode == "constant" else 0, mode)


@entry("pixel_shuffle", data_format=LAYOUTS)
def _pixel_shuffle(x: Tensor, *, upscale_factor: int, data_format: str) -> Tensor:
    return from_channels_first(
        depth_to_space(channels_first(x, data_format), upscale_factor), data_format
    )


@entry("pixel_unshuffle", data_format=LAYOUTS)
def _pixel_unshuffle(x: Tensor, *, downscale_factor: int, data_format: str) -> Tensor:
    return from_channels_first(
        space_to_depth(channels_first(x, data_format), downscale_factor), data_format
    )


@entry("channel_shuffle", data_format=LAYOUTS)
def _channel_shuffle(x: Tensor, *, groups: int, data_format: str) -> Tensor:
    x = channels_first(x, data_format)
    grouped = x.reshape(x.shape[0], groups, x.shape[1] // groups, math.prod(x.shape[2:]))
    return from_channels_first(grouped.transpose(0, 2, 1, 3).reshape(x.shape), data_format)
