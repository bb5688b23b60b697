"""Reductions, and distances between rows."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from placeops.program import Tensor
from placeops.registry import broadcast_shapes

from ..lowering.common import axes_of, op, require_table
from ..lowering.formulas import norm, widened
from ..lowering.gradients import gradients
from ..lowering.table import Call
from .entries import entry
from .promotion import arithmetic_dtype

Dims = int | Sequence[int] | None


def axes_in(x: Tensor, dim: Dims) -> list[int]:
    """No axis stands for all, and a scalar accepts 0 and -1."""
    named = [dim] if isinstance(dim, int) else dim
    return axes_of(named or range(x.ndim), x.ndim) if x.ndim else []


def summable(x: Tensor, call: Call) -> Tensor:
    return x.astype(call.dtype).astype(arithmetic_dtype(call.dtype))


def _reduce(name: str, x: Tensor, dim: Dims, keepdim: bool, *, call: Call) -> Tensor:
    x, axes = summable(x, call), axes_in(x, dim)
    if name == "prod":
        return op(name, x, axis=axes, keepdim=keepdim) if axes else x
    result: Tensor = getattr(x, name)(axes, keepdims=keepdim) if axes else x
    return result


def _reduce_all(name: str, x: Tensor, *, call: Call) -> Tensor:
    return _reduce(name, x, None, False, call=call)


_REDUCTIONS = {"sum": "sum.dim_IntList", "mean": "mean.dim", "prod": "prod.dim_int"}
for _name, _kind in (_REDUCTIONS | {"max": "amax", "min": "amin"}).items():
    entry(_kind, dtype=None)(functools.partial(_reduce, _name))
    entry(_name, dtype=None)(functools.partial(_reduce_all, _name))


@entry("any.dim any.dims")
def _any(x: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    axes = [] if dim == [] else axes_in(x, dim)
    return x.astype(bool).max(axes, keepdims=keepdim) if axes else x.astype(bool)


entry("any")(lambda x: _any(x, None, False))


@entry("var.correction")
def _variance(x: Tensor, dim: Dims, *, correction: float | None, keepdim: bool) -> Tensor:
    x, axes = widened(x), axes_in(x, dim)
    count = math.prod(x.shape[k] for k in axes) - (1 if correction is None else correction)
    squares = (x - x.mean(axes, keepdims=True)) ** 2
    return squares.sum(axes, keepdims=keepdim) / max(count, 0)


@entry("var_mean.correction")
def _moments(
    x: Tensor, dim: Dims, *, correction: float | None, keepdim: bool
) -> tuple[Tensor, Tensor]:
    mean = widened(x).mean(axes_in(x, dim), keepdims=keepdim)
    return _variance(x, dim, correction=correction, keepdim=keepdim), mean


def _position(name: str, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    x = x.astype(arithmetic_dtype(x.dtype))
    return op(name, x, axis=dim, keepdim=keepdim) if x.ndim else op(name, x[None], axis=0)


def _extreme(name: str, x: Tensor, dim: int, keepdim: bool, *, call: Call) -> tuple[Tensor, Tensor]:
    return _reduce(name, x, dim, keepdim, call=call), _position(f"arg{name}", x, dim, keepdim)


for _name in ("max", "min"):
    entry(f"arg{_name}")(functools.partial(_position, f"arg{_name}"))
    entry(f"{_name}.dim")(functools.partial(_extreme, _name))


@entry("_cdist_forward", compute_mode=None)
def _distances(x: Tensor, y: Tensor, p: float) -> Tensor:
    return norm(widened(x)[..., :, None, :] - widened(y)[..., None, :, :], p, [-1], False)


@entry("_pdist_forward")
def _pair_distances(x: Tensor, p: float) -> Tensor:
    require_table(len(x), len(x))
    first, second = (widened(x).take(at, 0) for at in np.triu_indices(len(x), 1))
    return norm(first - second, p, [-1], False)


@entry("_cdist_backward")
def _distances_backward(grad: Tensor, x: Tensor, y: Tensor, p: float, _: Tensor) -> Any:
    if not (x.size and y.size):
        return x.full(0)
    batch = broadcast_shapes(x.shape[:-2], y.shape[:-2])  # autograd sums over it later
    x = x.broadcast_to((*batch, *x.shape[-2:]))
    return gradients(lambda x, y: _distances(x, y, p), [x], grad, [y])


entry("_pdist_backward")(
    lambda grad, x, p, _: gradients(lambda x: _pair_distances(x, p), [x], grad)
)
