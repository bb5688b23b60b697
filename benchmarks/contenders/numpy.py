"""The formulas as an expert would write them in NumPy, with no care for range or offset.

Sums of products make no temporary array, and results are updated in place. A formula returns its
result and a function for the gradient, if it has one, which may reuse what was computed.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..workloads import Workload
from . import compared, formula_for

Formula = tuple[Any, Callable[[Any], Any] | None]


def group_norm(x: Any, scale: Any, bias: Any, *, groups: int, data_layout: str = "NCHW") -> Formula:
    batch, channels = len(x), len(scale)
    axes, spatial = ("ncs", 2) if data_layout == "NCHW" else ("nsc", 1)
    shape = (batch, channels, -1) if data_layout == "NCHW" else (batch, -1, channels)
    flat, products = x.reshape(shape), f"{axes},{axes}->nc"

    def group_means(sums: Any) -> Any:
        means = sums.reshape(batch, groups, -1).mean(2) / flat.shape[spatial]
        return means.repeat(channels // groups, 1)

    def affine(values: Any, factor: Any, offset: Any) -> Any:
        result = values * np.expand_dims(factor, spatial)
        result += np.expand_dims(offset, spatial)
        return result

    mean = group_means(np.einsum(f"{axes}->nc", flat))
    rstd = 1 / np.sqrt(group_means(np.einsum(products, flat, flat)) - mean * mean + 1e-5)

    def gradient(y_grad: Any) -> Any:
        dy = y_grad.reshape(shape)
        sums = np.einsum(f"{axes}->nc", dy)
        moments = (np.einsum(products, dy, flat) - mean * sums) * rstd
        slope = -group_means(moments * scale) * rstd * rstd
        x_grad = affine(flat, slope, -slope * mean - group_means(sums * scale) * rstd)
        x_grad += dy * np.expand_dims(rstd * scale, spatial)
        return x_grad, moments.sum(0), sums.sum(0)

    return affine(flat, rstd * scale, bias - mean * rstd * scale), gradient


def cos_sim(x: Any, y: Any) -> Formula:
    xx, yy = (np.vecdot(each, each, keepdims=True) for each in (x, y))
    norms = np.sqrt(xx * yy)
    out = (x @ y.T if len(y) == 1 else np.vecdot(x, y, keepdims=True)) / norms

    def gradient(out_grad: Any) -> Any:
        cross, along = out_grad / norms, out_grad * out
        x_grad = cross * y
        x_grad -= along / xx * x
        if len(y) == 1:
            return x_grad, cross.T @ x - along.sum() / yy * y
        y_grad = cross * x
        y_grad -= along / yy * y
        return x_grad, y_grad

    return out, gradient


def rms_norm(x: Any, scale: Any) -> Formula:
    y = x * (np.vecdot(x, x, keepdims=True) / x.shape[1] + 1e-5) ** -0.5
    return np.multiply(y, scale, out=y), None


def softmax(x: Any, axis: int = -1) -> Formula:
    out = x - x.max(axis, keepdims=True)
    np.exp(out, out=out)
    out *= 1 / out.sum(axis, keepdims=True)

    def gradient(out_grad: Any) -> Any:
        x_grad = out_grad - np.vecdot(out_grad, out, axis=axis, keepdims=True)
        return np.multiply(x_grad, out, out=x_grad)

    return out, gradient


def spectral_norm(weight: Any, u: Any, v: Any, *, dim: int) -> Formula:
    moved = np.moveaxis(weight, dim, 0)
    matrix = moved.reshape(len(u), len(v))
    v = matrix.T @ u
    v = v / (np.linalg.norm(v) + 1e-12)
    product = matrix @ v
    u = product / (np.linalg.norm(product) + 1e-12)
    sigma = u @ product
    out = weight * (1 / sigma)

    def gradient(out_grad: Any) -> Any:
        outer = np.outer(-np.vdot(out_grad, out) * u, v).reshape(moved.shape)
        weight_grad = np.moveaxis(outer, 0, dim)
        weight_grad += out_grad
        return np.multiply(weight_grad, 1 / sigma, out=weight_grad)

    return out, gradient


def eigvalsh(x: Any, *, is_test: bool) -> Formula:
    values, vectors = (np.linalg.eigvalsh(x), x) if is_test else np.linalg.eigh(x)
    return values, lambda grad: (vectors * grad[..., None, :]) @ vectors.swapaxes(-1, -2)


def matmul(x: Any, y: Any) -> Formula:
    x = x.reshape(-1, len(y)) if y.ndim == 2 else x  # one product, and not one for each matrix

    def gradient(out_grad: Any) -> Any:
        out_grad = out_grad.reshape(*x.shape[:-1], -1)
        return out_grad @ y.mT, x.mT @ out_grad

    return x @ y, gradient


FORMULAS: dict[str, Callable[..., Formula]] = {
    **{each.__name__: each for each in (group_norm, cos_sim, spectral_norm, eigvalsh, matmul)},
    "mul": matmul,
    "rms_norm": rms_norm,
    "softmax": softmax,
    "add": lambda x, y: (x + y, None),
    "multiply": lambda x, y: (x * y, None),
    "exp": lambda x: (np.exp(x), None),
    "reduce_sum": lambda x, axes: (_sum(x, axes), None),
    "reduce_mean": lambda x, axes: (x.mean(axes), None),
    "reduce_max": lambda x, axes: (x.max(axes), None),
    "transpose": lambda x, perm: (x.transpose(perm).copy(), None),
    "concat": lambda *inputs, axis: (np.concatenate(inputs, axis), None),
    "cast": lambda x, dtype: (x.astype(dtype), None),
}


def _sum(x: Any, axes: tuple[int, ...]) -> Any:
    """Of a matrix by BLAS, which has threads."""
    if x.ndim != 2 or len(axes) != 1:
        return x.sum(axes)
    return np.moveaxis(x, axes[0], 1) @ np.ones(x.shape[axes[0]], x.dtype)


def call_on(workload: Workload, inputs: list[Any], cotangent: Any) -> Callable[[], Any]:
    formula, attrs = formula_for(workload, FORMULAS), workload.attrs
    if not workload.gradient:
        return lambda: formula(*inputs, **attrs)
    _, gradient = formula(*inputs, **attrs)
    if gradient is None:
        raise NotImplementedError(f"the gradient of {workload.op}")
    return lambda: gradient(cotangent)


def prepare(workload: Workload, threads: int) -> Callable[[], Any]:
    if workload.dtype in ("float16", "bfloat16") and workload.op != "cast":
        raise NotImplementedError("NumPy converts 16-bit floats one at a time")
    *inputs, cotangent = workload.arrays()
    return call_on(workload, inputs, cotangent)


as_arrays = compared
