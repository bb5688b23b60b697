"""New tensors: filled, counted and random."""

from collections.abc import Sequence
from typing import Any

from placeops.program import Tensor
from placeops.registry import is_inexact

from ..lowering import noise
from ..lowering.common import range_of
from ..lowering.table import Call
from .entries import entry
from .promotion import tensor_of


@entry("full", dtype=None)
def _full(shape: Sequence[int], value: Any, *, call: Call) -> Tensor:
    return tensor_of(call, value, call.dtype).broadcast_to(tuple(shape))


@entry("full_like fill.Scalar fill.Tensor", dtype=None)
def _full_like(x: Tensor, value: Any, *, call: Call) -> Tensor:
    return _full(x.shape, value, call=call)


@entry(
    "empty.memory_format empty_strided empty_permuted",
    dtype=None,
    stride=None,
    physical_layout=None,
)
def _empty(shape: Sequence[int], *, call: Call) -> Tensor:
    return _full(shape, 0, call=call)


entry("scalar_tensor", dtype=None)(lambda value, *, call: _full((), value, call=call))


@entry("arange.start_step", dtype=None)
def _arange(start: float, end: float, step: float, *, call: Call) -> Tensor:
    bounds = start, end, step
    if not is_inexact(call.dtype):
        bounds = tuple(int(x) if isinstance(x, float) else x for x in bounds)  # type: ignore[assignment]
    return range_of(call.tracer, bounds, call.dtype)


@entry("rand", dtype=None)
def _rand(shape: Sequence[int], *, call: Call) -> Tensor:
    return noise.draw(call, "uniform", shape, call.dtype, min=0, max=1)


@entry("randn", dtype=None)
def _randn(shape: Sequence[int], *, call: Call) -> Tensor:
    return noise.draw(call, "gaussian", shape, call.dtype)


entry("rand_like", dtype=None)(lambda x, *, call: _rand(x.shape, call=call))
entry("randn_like", dtype=None)(lambda x, *, call: _randn(x.shape, call=call))
entry("bernoulli")(lambda x, *, call: noise.is_below(call, x, x.shape))
entry("bernoulli.p")(
    lambda x, p, *, call: noise.is_below(call, call.constant(p, "float32"), x.shape)
)


@entry("native_dropout")
def _dropout(x: Tensor, p: float, train: bool | None, *, call: Call) -> tuple[Tensor, Tensor]:
    if train is False or p == 0:
        return x, call.constant(True).broadcast_to(x.shape)
    return noise.dropout(
        call, x, call.constant(p, "float64" if x.dtype == "float64" else "float32")
    )
