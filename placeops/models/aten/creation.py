"""New tensors: filled, counted and random."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from placeops.program import Tensor
from placeops.registry import broadcast_shapes, is_inexact

from ..lowering import noise
from ..lowering.common import op, range_of, require_table
from ..lowering.formulas import widened
from ..lowering.scatter import ordered
from ..lowering.table import Call
from .entries import entry, supported
from .promotion import tensor_of

_TINY = 2.0**-24
"""Keeps an exponential variate above 0, since samplers divide by it."""


@entry("full", dtype=None)
def _full(shape: Sequence[int], value: Any, *, call: Call) -> Tensor:
    return tensor_of(call, value, call.dtype).broadcast_to(tuple(shape))


@entry("full_like fill.Scalar fill.Tensor", dtype=None)
def _full_like(x: Tensor, value: Any, *, call: Call) -> Tensor:
    return _full(x.shape, value, call=call)


@entry(
    "empty.memory_format empty_strided empty_permuted _efficientzerotensor",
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


def _triangle(indices: Any, rows: int, columns: int, offset: int, *, call: Call) -> Tensor:
    require_table(rows, columns)
    return call.constant(np.stack(indices(int(rows), int(offset), int(columns))), call.dtype)


entry("tril_indices", dtype=None)(functools.partial(_triangle, np.tril_indices))
entry("triu_indices", dtype=None)(functools.partial(_triangle, np.triu_indices))


@entry("rand", dtype=None)
def _rand(shape: Sequence[int], *, call: Call) -> Tensor:
    return _uniform(shape, 0, 1, call)


@entry("randn", dtype=None)
def _randn(shape: Sequence[int], *, call: Call) -> Tensor:
    return noise.draw(call, "gaussian", shape, call.dtype)


def _uniform(shape: Sequence[int], low: float, high: float, call: Call) -> Tensor:
    return noise.draw(call, "uniform", shape, call.dtype, min=low, max=high)


@entry(
    "normal.Tensor_Tensor normal.Tensor_float normal.float_Tensor normal.float_float", dtype=None
)
def _normal(mean: Any, std: Any, size: Sequence[int] = (), *, call: Call) -> Tensor:
    shift, scale = (tensor_of(call, each, call.dtype) for each in (mean, std))
    z = _randn(broadcast_shapes(shift.shape, scale.shape, tuple(size)), call=call)
    return z * scale + shift


def _randint(low: int, high: int, shape: Sequence[int], *, call: Call) -> Tensor:
    """Two draws of 20 bits. Their remainder is uneven by at most (high - low) / 2^40."""
    supported(high - low <= 2**31, "a range of over 2^31")
    first, second = noise.draw(call, "uniform", (2, *shape), "float32", min=0, max=2**20).astype(
        "int64"
    )
    return (first * 2**20 + second) % (high - low) + low


entry("rand_like", dtype=None)(lambda x, *, call: _rand(x.shape, call=call))
entry("randn_like", dtype=None)(lambda x, *, call: _randn(x.shape, call=call))
entry("normal_functional")(lambda x, mean, std, *, call: _normal(mean, std, x.shape, call=call))
entry("uniform")(lambda x, low, high, *, call: _uniform(x.shape, low, high, call))
entry("exponential")(
    lambda x, rate, *, call: -op("log1p", -_uniform(x.shape, _TINY, 1, call)) / rate
)
entry("randint.low", dtype=None)(_randint)
entry("randint", dtype=None)(lambda high, shape, *, call: _randint(0, high, shape, call=call))
entry("randint_like", dtype=None)(lambda x, high, *, call: _randint(0, high, x.shape, call=call))
entry("randint_like.low_dtype", dtype=None)(
    lambda x, low, high, *, call: _randint(low, high, x.shape, call=call)
)
entry("bernoulli")(lambda x, *, call: noise.is_below(call, x, x.shape))
entry("bernoulli.p")(
    lambda x, p, *, call: noise.is_below(call, call.constant(p, "float32"), x.shape)
)


@entry("randperm", dtype=None)
def _randperm(count: int, *, call: Call) -> Tensor:
    return ordered("argsort", noise.draw(call, "gaussian", (count,), "float32"), 0)[1]


@entry("multinomial")
def _multinomial(weights: Tensor, count: int, replacement: bool, *, call: Call) -> Tensor:
    """A race of exponential clocks, whose rates are the weights."""
    rates = widened(weights)[..., None, :] if replacement else widened(weights)
    shape = (*weights.shape[:-1], count, weights.shape[-1]) if replacement else weights.shape
    u = noise.draw(call, "uniform", shape, rates.dtype, min=_TINY, max=1)
    speeds = rates / -op("log1p", -u)
    return speeds.argmax(-1) if replacement else ordered("topk", speeds, -1, k=count)[1]


@entry("native_dropout")
def _dropout(x: Tensor, p: float, train: bool | None, *, call: Call) -> tuple[Tensor, Tensor]:
    if train is False or p == 0:
        return x, call.constant(True).broadcast_to(x.shape)
    return noise.dropout(
        call, x, call.constant(p, "float64" if x.dtype == "float64" else "float32")
    )
