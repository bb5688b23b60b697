"""The formulas as a NumPy or CuPy user would write them, with no care for range or offset.

Each returns its result and a function for the gradient, which may reuse what was computed.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..workloads import Workload

Formula = tuple[Any, Callable[[Any], Any]]


def group_norm(x: Any, scale: Any, bias: Any, *, groups: int, data_layout: str = "NCHW") -> Formula:
    batch, size = len(x), len(scale) // groups
    if data_layout == "NCHW":
        shape, affine, within, across = (batch, groups, size, -1), (groups, size, 1), (2, 3), (0, 3)
    else:
        shape, affine, within, across = (batch, -1, groups, size), (groups, size), (1, 3), (0, 1)
    wide = x.reshape(shape).astype(np.float32, copy=False)
    centred = wide - wide.mean(within, keepdims=True)
    rstd = 1 / np.sqrt((centred * centred).mean(within, keepdims=True) + 1e-5)
    xn = centred * rstd

    def gradient(y_grad: Any) -> Any:
        dy = y_grad.reshape(shape).astype(np.float32, copy=False)
        g = dy * scale.reshape(affine)
        x_grad = g - g.mean(within, keepdims=True) - xn * (g * xn).mean(within, keepdims=True)
        return (x_grad * rstd).astype(x.dtype, copy=False), (dy * xn).sum(across), dy.sum(across)

    return (xn * scale.reshape(affine) + bias.reshape(affine)).astype(x.dtype, copy=False), gradient


def cos_sim(x: Any, y: Any) -> Formula:
    x_norm, y_norm = (np.linalg.norm(each, axis=1, keepdims=True) for each in (x, y))
    out = (x * y).sum(1, keepdims=True) / (x_norm * y_norm)

    def gradient(out_grad: Any) -> Any:
        cross, along = out_grad / (x_norm * y_norm), out_grad * out
        x_grad = cross * y - along / x_norm**2 * x
        if len(y) == 1:
            return x_grad, cross.T @ x - along.sum() / y_norm**2 * y
        return x_grad, cross * x - along / y_norm**2 * y

    return out, gradient


def spectral_norm(weight: Any, u: Any, v: Any, *, dim: int) -> Formula:
    moved = np.moveaxis(weight, dim, 0)
    matrix = moved.reshape(len(u), len(v))
    v = matrix.T @ u
    v = v / (np.linalg.norm(v) + 1e-12)
    product = matrix @ v
    u = product / (np.linalg.norm(product) + 1e-12)
    sigma = u @ product
    out = weight / sigma

    def gradient(out_grad: Any) -> Any:
        outer = np.outer(np.vdot(out_grad, out) * u, v).reshape(moved.shape)
        return (out_grad - np.moveaxis(outer, 0, dim)) / sigma

    return out, gradient


def eigvalsh(x: Any, *, is_test: bool) -> Formula:
    values, vectors = (np.linalg.eigvalsh(x), x) if is_test else np.linalg.eigh(x)
    return values, lambda grad: (vectors * grad[..., None, :]) @ vectors.swapaxes(-1, -2)


def mul(x: Any, y: Any) -> Formula:
    return x @ y, lambda out_grad: (out_grad @ y.T, x.T @ out_grad)


FORMULAS: dict[str, Callable[..., Formula]] = {
    each.__name__: each for each in (group_norm, cos_sim, spectral_norm, eigvalsh, mul)
}


def call_on(workload: Workload, inputs: list[Any], cotangent: Any) -> Callable[[], Any]:
    formula, attrs = FORMULAS[workload.op], workload.attrs
    if not workload.gradient:
        return lambda: formula(*inputs, **attrs)
    _, gradient = formula(*inputs, **attrs)
    return lambda: gradient(cotangent)


def prepare(workload: Workload, threads: int) -> Callable[[], Any]:
    *inputs, cotangent = workload.arrays()
    return call_on(workload, inputs, cotangent)
