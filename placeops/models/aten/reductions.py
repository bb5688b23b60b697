"""Reductions, running sums and sorts."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from placeops.program import Tensor

from ..lowering.common import axes_of, op
from ..lowering.formulas import widened
from ..lowering.scatter import ordered
from ..lowering.table import Call
from .entries import entry
from .promotion import arithmetic_dtype

Dims = int | Sequence[int] | None


def axes_in(x: Tensor, dim: Dims) -> list[int]:
    """No axis stands for all, and a scalar accepts 0 and -1."""
    named = [dim] if isinstance(dim, int) else dim
    return axes_of(named or range(x.ndim), x.ndim) if x.ndim else []


def _summable(x: Tensor, call: Call) -> Tensor:
    return x.astype(call.dtype).astype(arithmetic_dtype(call.dtype))


def _reduce(name: str, x: Tensor, dim: Dims, keepdim: bool, *, call: Call) -> Tensor:
    x, axes = _summable(x, call), axes_in(x, dim)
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


def _position(name: str, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    x = x.astype(arithmetic_dtype(x.dtype))
    return op(name, x, axis=dim, keepdim=keepdim) if x.ndim else op(name, x[None], axis=0)


def _extreme(name: str, x: Tensor, dim: int, keepdim: bool, *, call: Call) -> tuple[Tensor, Tensor]:
    return _reduce(name, x, dim, keepdim, call=call), _position(f"arg{name}", x, dim, keepdim)


for _name in ("max", "min"):
    entry(f"arg{_name}")(functools.partial(_position, f"arg{_name}"))
    entry(f"{_name}.dim")(functools.partial(_extreme, _name))


@entry("cumsum", dtype=None)
def _cumsum(x: Tensor, dim: int, *, call: Call) -> Tensor:
    return op("cumsum", _summable(x, call), axis=dim) if x.ndim else x


@entry("sort sort.stable", stable=None)
def _sort(x: Tensor, *, dim: int, descending: bool) -> Any:
    return ordered("argsort", x, dim, descending=descending, stable=True)


@entry("topk", sorted=None)
def _topk(x: Tensor, k: int, dim: int, largest: bool) -> Any:
    return ordered("topk", x, dim, k=k if x.ndim else 1, largest=largest)
