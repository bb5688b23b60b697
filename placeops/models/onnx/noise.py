"""Random numbers. A node's `seed` would name a stream of one runtime, so `run` takes the seed."""

from collections.abc import Sequence
from typing import Any

from placeops.program import Tensor

from ..lowering import noise
from ..lowering.common import host_values
from ..lowering.table import Call
from .entries import ELEMENT_TYPES, entry


def _shape_and_dtype(x: Tensor | None, shape: Sequence[int], dtype: int | None) -> tuple[Any, Any]:
    like = (shape, "float32") if x is None else (x.shape, x.dtype)
    return like[0], ELEMENT_TYPES[dtype] if dtype else like[1]


@entry("RandomNormal RandomNormalLike", seed=None)
def _normal(
    x: Tensor | None = None,
    *,
    call: Call,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    mean: float = 0,
    scale: float = 1,
) -> Tensor:
    return noise.draw(call, "gaussian", *_shape_and_dtype(x, shape, dtype), mean=mean, std=scale)


@entry("RandomUniform RandomUniformLike", seed=None)
def _uniform(
    x: Tensor | None = None,
    *,
    call: Call,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    low: float = 0,
    high: float = 1,
) -> Tensor:
    return noise.draw(call, "uniform", *_shape_and_dtype(x, shape, dtype), min=low, max=high)


@entry("Bernoulli", seed=None)
def _bernoulli(x: Tensor, *, call: Call, dtype: int | None = None) -> Tensor:
    return noise.is_below(call, x, x.shape).astype(ELEMENT_TYPES[dtype] if dtype else x.dtype)


@entry("Dropout", seed=None)
def _dropout(
    x: Tensor, ratio: Any = None, training_mode: Tensor | None = None, *, call: Call
) -> Any:
    if any(host_values(training_mode)):
        return noise.dropout(call, x, call.constant(0.5, "float32") if ratio is None else ratio)
    is_float = call.node.opset < 10  # the mask's dtype then
    return (x, call.constant(1, x.dtype if is_float else bool).full(1, x.shape))[
        : 1 + call.has_output(1)
    ]
