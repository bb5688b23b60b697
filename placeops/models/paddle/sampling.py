"""Random numbers, and selections whose size depends on values."""

from placeops.program import Tensor
from placeops.registry import broadcast_shapes

from ..lowering import noise, selection
from ..lowering.table import Call, Float, Ints
from .encoding import dtype_named
from .entries import entry


@entry("uniform", seed=None)
def _uniform(shape: Ints, low: Float, high: Float, *, call: Call, dtype: str) -> Tensor:
    return noise.draw(call, "uniform", shape, dtype_named(dtype), min=low, max=high)


@entry("gaussian", seed=None)
def _gaussian(shape: Ints, *, call: Call, mean: float, std: float, dtype: str) -> Tensor:
    return noise.draw(call, "gaussian", shape, dtype_named(dtype), mean=mean, std=std)


entry("bernoulli")(lambda x, *, call: noise.is_below(call, x, x.shape).astype(x.dtype))
entry("nonzero")(lambda x: selection.nonzero(x, 1))


@entry("masked_select")
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    shape = broadcast_shapes(x.shape, mask.shape)
    return selection.compress(x.broadcast_to(shape), mask.broadcast_to(shape), None)
