"""Random numbers in a model. The call's seed is their key, and each node has its own stream."""

import zlib
from collections.abc import Sequence
from typing import Any

from placeops.program import Tensor

from .common import op, require_sizes
from .formulas import widened
from .table import Call


def draw(call: Call, name: str, shape: Sequence[int], dtype: Any, **attrs: float) -> Tensor:
    """Call uniform or gaussian."""
    require_sizes(shape)
    if (stream := call.node.stream) is None:
        stream = zlib.crc32(repr(call.node.outputs).encode())
    return op(name, call.tracer.key_for_noise(), shape=shape, dtype=dtype, seed=stream, **attrs)


def is_below(call: Call, probability: Tensor, shape: Sequence[int]) -> Tensor:
    """A mask that is true with this probability."""
    probability = widened(probability)
    return draw(call, "uniform", shape, probability.dtype, min=0, max=1) < probability


def dropout(call: Call, x: Tensor, ratio: Tensor) -> tuple[Tensor, Tensor]:
    """x with some elements dropped and the others scaled up, and the mask of those others."""
    wide = widened(x)
    is_kept = ~is_below(call, ratio := ratio.reshape(()).astype(wide.dtype), x.shape)
    return (wide / (1 - ratio)).where(is_kept, 0).astype(x.dtype), is_kept
