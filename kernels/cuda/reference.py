"""Plain CuPy kernels. They compute in float64, where neither TF32 nor flushing to zero applies."""

import functools
import math
from collections.abc import Callable
from typing import Any

import cupy as cp

from placeops.registry import Array, Context, compute_dtype

from .solver import eigh


def plain(kernel: Callable[..., Any], *, handles_empty: bool = False) -> Callable[..., Any]:
    """Run on the place's device, widen the inputs, and give each output its shape and dtype.

    An empty first input gives zeros, unless the kernel `handles_empty`.
    """

    def widen(x: Array) -> Array:
        return x.astype(compute_dtype(x.dtype)).astype("c16" if x.dtype.kind == "c" else "f8")

    def narrow(value: Array, meta: Any) -> Array:
        if value is None:
            return cp.zeros(meta.shape, meta.dtype)
        single = value.astype(compute_dtype(meta.dtype))
        return single.astype(meta.dtype, order="C").reshape(meta.shape)

    @functools.wraps(kernel)
    def run(ctx: Context, /, *inputs: Array, **attrs: Any) -> Any:
        several = isinstance(ctx.outputs, tuple)
        metas = ctx.outputs if several else (ctx.outputs,)
        with cp.cuda.Device(ctx.place.index):
            values: Any = [None] * len(metas)
            if inputs[0].size or handles_empty:
                result = kernel(*(x if x is None else widen(x) for x in inputs), **attrs)
                values = result if several else (result,)
            outputs = tuple(m and narrow(v, m) for v, m in zip(values, metas, strict=True))
        return outputs if several else outputs[0]

    return run


def _over_peak(values: Array, axis: Any = None) -> tuple[Array, Array]:
    """values / peak, whose squares stay in range, and the peak; 1 stands in for a peak of 0."""
    peak = cp.abs(values).max(axis, keepdims=axis is not None)
    peak = cp.where(peak == 0, 1, peak)
    return values / peak, peak


def _grouped(x: Array, groups: int, data_layout: str) -> Array:
    """[N, groups, channels per group, spatial]."""
    x = x if data_layout == "NCHW" else cp.moveaxis(x, -1, 1)
    return x.reshape(x.shape[0], groups, x.shape[1] // groups, -1)


def _ungrouped(x: Array, data_layout: str) -> Array:
    return x if data_layout == "NCHW" else cp.moveaxis(x, -1, 1)


def _group_mean(x: Array) -> Array:
    return x.mean((2, 3), keepdims=True)


@plain
def group_norm(
    x: Array, scale: Array, bias: Array, *, groups: int, epsilon: float, data_layout: str
) -> Any:
    x = _grouped(x, groups, data_layout)
    first = x[:, :, :1, :1]
    rough = first + _group_mean(x - first)
    residual = _group_mean(x - rough)
    centred = (x - rough) - residual
    scaled, peak = _over_peak(centred, (2, 3))
    variance = _group_mean(scaled * scaled) * peak * peak
    y = centred / cp.sqrt(variance + epsilon)
    y = y if scale is None else y * scale.reshape(groups, -1, 1)
    y = y if bias is None else y + bias.reshape(groups, -1, 1)
    return _ungrouped(y, data_layout), rough + residual, variance


@plain
def group_norm_grad(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    y_grad: Array,
    *,
    groups: int,
    epsilon: float,
    data_layout: str,
) -> Any:
    y_grad, std = (
        _grouped(y_grad, groups, data_layout),
        cp.sqrt(variance + epsilon)[..., None, None],
    )
    centred = _grouped(x, groups, data_layout) - mean[..., None, None]
    xn = (centred - _group_mean(centred)) / std
    g = y_grad if scale is None else y_grad * scale.reshape(groups, -1, 1)
    x_grad = (g - _group_mean(g) - xn * _group_mean(g * xn)) / std
    return _ungrouped(x_grad, data_layout), (y_grad * xn).sum((0, 3)), y_grad.sum((0, 3))


def _iterate(weight: Array, u: Array, v: Array, dim: int, power_iters: int, eps: float) -> Any:
    """weight / sigma, then peak / sigma (0 if sigma is), the weight's peak, u and v."""
    weight, peak = _over_peak(weight)
    matrix, u, v = cp.moveaxis(weight, dim, 0).reshape(u.size, v.size), u.ravel(), v.ravel()

    def normalised(product: Array, old: Array) -> Array:
        scaled, size = _over_peak(product)
        norm = cp.sqrt((scaled * scaled).sum())
        return cp.where(norm == 0, old, scaled / (norm + eps / peak / size))

    for _ in range(power_iters):
        v = normalised(matrix.T @ u, v)
        u = normalised(matrix @ v, u)
    sigma = (u * (matrix @ v)).sum()
    inverse = cp.where(sigma == 0, 0, 1 / sigma)
    return weight * inverse, inverse, peak, u, v


@functools.partial(plain, handles_empty=True)
def spectral_norm(
    weight: Array, u: Array, v: Array, *, dim: int, power_iters: int, eps: float
) -> Any:
    if weight.size == 0:
        return weight, u, v
    out, _, _, u, v = _iterate(weight, u, v, dim, power_iters, eps)
    return out, u, v


@plain
def spectral_norm_grad(
    weight: Array, u: Array, v: Array, out_grad: Array, *, dim: int, power_iters: int, eps: float
) -> Array:
    out, inverse, peak, u, v = _iterate(weight, u, v, dim, power_iters, eps)
    outer = cp.moveaxis((u[:, None] * v).reshape(cp.moveaxis(weight, dim, 0).shape), 0, dim)
    return (out_grad - (out_grad * out).sum() * outer) * inverse / peak


@plain
def eigvalsh(x: Array, *, uplo: str, is_test: bool) -> Any:
    return eigh(x, uplo, with_vectors=not is_test)


@plain
def eigvalsh_grad(eigenvectors: Array, eigenvalues_grad: Array, **_: Any) -> Array:
    return (eigenvectors * eigenvalues_grad[..., None, :]) @ eigenvectors.conj().swapaxes(-1, -2)


def _directions(x: Array) -> tuple[Array, Array, Array]:
    """Unit rows, peak / norm, and the peak of each row. A zero row gives zeros."""
    rows, peak = _over_peak(x.reshape(len(x), -1), 1)
    norm = cp.sqrt((rows * rows).sum(1, keepdims=True))
    inverse = cp.where(norm == 0, 0, 1 / norm)
    return rows * inverse, inverse, peak


@plain
def cos_sim(x: Array, y: Array) -> Array:
    cosine = (_directions(x)[0] * _directions(y)[0]).sum(1)
    return cp.where(cp.abs(cosine) > 1, cp.sign(cosine), cosine)


@plain
def cos_sim_grad(x: Array, y: Array, out: Array, out_grad: Array) -> Any:
    (x, x_inverse, x_peak), (y, y_inverse, y_peak) = _directions(x), _directions(y)
    cosine = (x * y).sum(1, keepdims=True)
    y_terms = out_grad * (x - cosine * y)
    y_terms = y_terms if len(y) == len(x) else y_terms.sum(0)
    return out_grad * (y - cosine * x) * x_inverse / x_peak, y_terms * y_inverse / y_peak


def _flattened(x: Array, split: int) -> Array:
    return x.reshape(math.prod(x.shape[:split]), math.prod(x.shape[split:]))


@plain
def mul(x: Array, y: Array, *, x_num_col_dims: int, y_num_col_dims: int) -> Array:
    return _flattened(x, x_num_col_dims) @ _flattened(y, y_num_col_dims)


@plain
def mul_grad(
    x: Array, y: Array, out_grad: Array, *, x_num_col_dims: int, y_num_col_dims: int
) -> Any:
    x, out_grad = _flattened(x, x_num_col_dims), _flattened(out_grad, x_num_col_dims)
    return out_grad @ _flattened(y, y_num_col_dims).T, x.T @ out_grad
