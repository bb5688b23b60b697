"""Broadcasts, pads and rearrangements of blocks."""

import math
from collections.abc import Sequence
from typing import Any

from placeops.opdefs.common.windows import Pads
from placeops.program import Tensor
from placeops.registry import always_equal, broadcast_shapes, require

from .common import op, require_sizes


def expanded(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Broadcast x and the shape against each other."""
    require_sizes(shape)
    shape = broadcast_shapes(x.shape, tuple(shape))
    is_reshape = always_equal(math.prod(shape), x.size) and x.size
    return x.reshape(shape) if is_reshape else op("expand", x, shape=shape)


def padded(x: Tensor, pads: Pads, value: Any = 0, mode: str = "constant") -> Tensor:
    """Pad the last axes. A negative amount crops, after the other end is padded."""
    pads = [*[(0, 0)] * (x.ndim - len(pads)), *pads]
    sizes = [n + before + after for n, (before, after) in zip(x.shape, pads, strict=True)]
    require(all(n >= 0 for n in sizes), f"the pads {pads} crop more than shape {x.shape} has.")
    if any(added := [max(n, 0) for pair in pads for n in pair]):
        x = op("pad", x, paddings=added, pad_value=value, mode=mode)
    starts = (max(-before, 0) for before, _ in pads)
    return x[tuple(slice(start, start + n) for start, n in zip(starts, sizes, strict=True))]


def depth_to_space(x: Tensor, block: int, mode: str = "CRD") -> Tensor:
    """Move channels of NCHW images into blocks of pixels. ONNX's mode CRD is pixel_shuffle."""
    n, channels, h, w = x.shape
    c = channels // block**2
    if mode == "DCR":
        x = x.reshape(n, block, block, c, h, w).transpose(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(n, c, block, block, h, w).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(n, c, h * block, w * block)


def space_to_depth(x: Tensor, block: int, mode: str = "CRD") -> Tensor:
    """Invert `depth_to_space`."""
    n, c, height, width = x.shape
    h, w = height // block, width // block
    perm = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return x.reshape(n, c, h, block, w, block).transpose(perm).reshape(n, c * block**2, h, w)
