"""Small NumPy kernels. Each is sound, unless `change` names a fault or a rewrite of one step.

A name that starts with a library's is a fault that the library has shipped.
"""

import math

import numpy as np

from placeops import InvalidArgumentError
from placeops.kernels.cpu.reference.common import (
    centre,
    column_sums,
    mean_square,
    row_mean,
    shifted_mean,
    split_exponent,
    std_of,
)

SATURATED = 1000
"""Beyond this a gate is exactly 0 or 1, and clipping to it avoids 0 times infinity."""
_orders, _first_results = np.random.default_rng(0), {}


def _matrix(tensor, split):
    return tensor.reshape(math.prod(tensor.shape[:split]), math.prod(tensor.shape[split:]))


def _sum_one_by_one(terms, axis=-1):
    """From the far end, so that the order is not the reference's."""
    if not terms.shape[axis]:
        return terms.sum(axis, keepdims=True)
    return np.cumsum(np.flip(terms, axis), axis).take([-1], axis)


def _by_channel(tensor, data_layout):
    """[N, C, spatial]."""
    moved = np.moveaxis(tensor, -1, 1) if data_layout == "NHWC" else tensor
    return np.ascontiguousarray(moved).reshape(*moved.shape[:2], math.prod(moved.shape[2:]))


def _by_group(tensor, groups):
    batch, channels, spatial = tensor.shape
    return tensor.reshape(batch, groups, channels // groups * spatial)


def _in_layout(tensor, data_layout):
    return tensor.swapaxes(1, 2) if data_layout == "NHWC" else tensor


def _variance(rows, mean, deviations, change):
    count = rows.shape[-1]
    match change:
        case "one-pass variance":
            return np.maximum(row_mean(rows * rows) - mean * mean, 0)
        case "n-1 divisor":
            return mean_square(deviations) * count / max(count - 1, 1)
        case "tile-padded count":
            return mean_square(deviations) * count / max(-(-count // 16) * 16, 1)
        case "skipped tail":
            return mean_square(deviations[..., : count // 8 * 8 or None])
        case "float16 accumulation":
            return row_mean(np.float16(deviations) ** 2)
        case "summed one by one":
            return _sum_one_by_one(deviations / max(count, 1) * deviations)
    return mean_square(deviations)


def group_norm(ctx, x, scale, bias, *, groups, epsilon, data_layout, change):
    channels = _by_channel(x, data_layout)
    rows = _by_group(channels, groups)
    mean = shifted_mean(rows)
    if change == "NaN spreads to other groups":
        mean = mean + np.sum(0 * rows)
    deviations = rows - mean if change == "rounded mean trusted" else centre(rows, mean)
    variance = _variance(rows, mean, deviations, change)
    std = std_of(variance, 1e-30 if change == "epsilon dropped" else epsilon, x)
    if change == "epsilon outside the root":
        std = std_of(variance, 0, x) + epsilon
    y = (deviations / std).reshape(channels.shape)
    if scale is not None:
        y = y * scale[:, None]
    if bias is not None and not (change == "bias needs scale" and scale is None):
        y = y + bias[:, None]
    if change == "written input":
        x[..., -1:] = 0
    if change == "epsilon in the returned variance":
        variance = variance + epsilon
    return _in_layout(y, data_layout), mean, variance


def group_norm_grad(
    ctx, x, scale, bias, mean, variance, y_grad, *, groups, epsilon, data_layout, change
):
    y_grad, mean = _by_channel(y_grad, data_layout), mean[..., None]
    rows = _by_group(_by_channel(x, data_layout), groups)
    weight = np.ones(1, x.dtype) if scale is None else scale[:, None]
    std = std_of(variance[..., None], epsilon, x)
    xn = (rows - mean if change == "saved mean trusted" else centre(rows, mean)) / std
    if change == "Paddle: xn recovered from y":
        y = xn.reshape(y_grad.shape) * weight + 1
        xn = np.nan_to_num((y - 1) / weight).reshape(rows.shape)
    if change == "Paddle: NHWC groups by c % groups" and data_layout == "NHWC" and x.size:
        std = np.tile(std, (1, x.shape[-1] // groups, y_grad.shape[2])).reshape(rows.shape)
    if change == "torch: fails without x_grad":
        assert ctx.outputs.x_grad or data_layout == "NCHW"

    g = _by_group(y_grad * weight, groups)
    g_mean, projection = row_mean(g), row_mean(g * xn)
    if change == "summed one by one":
        g_mean, projection = (_sum_one_by_one(each) / max(g.shape[-1], 1) for each in (g, g * xn))
    if change == "Paddle: wrong without scale" and scale is None:
        g_mean = 0
    x_grad = ((g - g_mean - xn * projection) / std).reshape(y_grad.shape)
    scale_grad = column_sums((y_grad * xn.reshape(y_grad.shape)).sum(2))
    if change == "Paddle: NaN for an empty sum":
        scale_grad = scale_grad * (np.float32(x.size) / x.size)
    return _in_layout(x_grad, data_layout), scale_grad, column_sums(y_grad.sum(2))


def layer_norm(ctx, x, scale, bias, *, epsilon, begin_norm_axis, change):
    rows = _matrix(x, begin_norm_axis)
    mean = shifted_mean(rows)
    variance = mean_square(deviations := centre(rows, mean))
    y = deviations / std_of(variance, 1e-5 if change == "epsilon ignored" else epsilon, x)
    y = y if scale is None else y * scale.ravel()
    return y if bias is None else y + bias.ravel(), mean, variance


def layer_norm_grad(
    ctx, x, scale, bias, mean, variance, y_grad, *, epsilon, begin_norm_axis, change
):
    std, y_grad = std_of(variance.reshape(-1, 1), epsilon, x), _matrix(y_grad, begin_norm_axis)
    xn = centre(_matrix(x, begin_norm_axis), mean.reshape(-1, 1)) / std
    order = "F" if change == "scale read transposed" else "C"
    g = y_grad if scale is None else y_grad * scale.ravel(order)
    x_grad = (g - row_mean(g) - xn * row_mean(g * xn)) / std
    return x_grad, column_sums(y_grad * xn), column_sums(y_grad)


def rms_norm(ctx, x, scale, *, epsilon, begin_norm_axis, change):
    rows = _matrix(x, begin_norm_axis)
    scaled, exponent = (rows, 0) if change == "squares overflow" else split_exponent(rows, -1)
    rms = np.ldexp(np.sqrt(row_mean(scaled * scaled)).astype(np.float64), exponent)
    root = rms + epsilon if change == "epsilon outside the root" else np.hypot(rms, epsilon**0.5)
    inv_rms = 1 / root
    y = rows * inv_rms.astype(x.dtype)
    return y if scale is None else y * scale.ravel(), inv_rms


def rms_norm_grad(ctx, x, scale, inv_rms, y_grad, *, epsilon, begin_norm_axis, change):
    inv_rms, y_grad = inv_rms.reshape(-1, 1), _matrix(y_grad, begin_norm_axis)
    xn = _matrix(x, begin_norm_axis) * inv_rms
    g = y_grad if scale is None else y_grad * scale.ravel()
    g_mean = row_mean(g) if change == "centred like layer_norm" else 0
    return (g - g_mean - xn * row_mean(g * xn)) * inv_rms, column_sums(y_grad * xn)


def _power_iteration(weight, u, v, dim, power_iters, eps, change):
    """u, v, and sigma as a number near 1 times 2**exponent."""

    def split(values):
        keeps = change == "Paddle: the norm overflows"
        return (values, np.int32(0)) if keeps else split_exponent(values)

    def step(matrix, vector, old):
        vector, vector_exponent = split(vector)
        product, product_exponent = split(matrix @ vector)
        norm = np.linalg.norm(product)
        floor = np.ldexp(eps, -(exponent + vector_exponent + product_exponent)).astype(norm.dtype)
        return old if norm == 0 else product / (norm if change == "eps dropped" else norm + floor)

    weight, exponent = split(weight)
    moved = weight if change == "dim reshaped, not moved" else np.moveaxis(weight, dim, 0)
    matrix = moved.reshape(u.size, v.size)
    u, v = (each.ravel() if change == "u aliases its input" else each.flatten() for each in (u, v))
    for _ in range(power_iters):
        v = step(matrix.T, u, v)
        u = step(matrix, v, u)
    (left, left_exponent), (right, right_exponent) = split(u), split(v)
    sigma, own_exponent = np.frexp(left @ (matrix @ right))
    return u, v, 2 * sigma, exponent + left_exponent + right_exponent + own_exponent - 1


def spectral_norm(ctx, weight, u, v, *, dim, power_iters, eps, change):
    *vectors, sigma, exponent = _power_iteration(weight, u, v, dim, power_iters, eps, change)
    if change == "Paddle: vectors not returned":
        vectors = u.copy(), v.copy()
    return np.zeros_like(weight) if sigma == 0 else np.ldexp(weight, -exponent) / sigma, *vectors


def spectral_norm_grad(ctx, weight, u, v, out_grad, *, dim, power_iters, eps, change):
    steps = 0 if change == "iteration not repeated" else power_iters
    u, v, sigma, exponent = _power_iteration(weight, u, v, dim, steps, eps, change)
    if sigma == 0:
        return np.zeros_like(weight)
    (u, u_exponent), (v, v_exponent) = split_exponent(u), split_exponent(v)
    scaled = np.ldexp(weight, u_exponent + v_exponent - exponent)
    projection = np.sum(out_grad * scaled) / sigma
    if change == "Paddle: needs a constant out_grad":
        projection = out_grad * np.sum(scaled) / sigma
    outer = np.moveaxis(np.outer(u, v).reshape(np.moveaxis(weight, dim, 0).shape), 0, dim)
    return np.ldexp((out_grad - projection * outer) / sigma, -exponent)


def _adjoint(matrices, change):
    return (matrices if change == "missing conjugate" else matrices.conj()).swapaxes(-1, -2)


def eigvalsh(ctx, x, *, uplo, is_test, change):
    size = x.shape[-1]
    if uplo == "U" or change == "Paddle: reads the wrong triangle":
        x = _adjoint(x, change)
    by_product = change == "triangle masked by a product"
    lower = np.tri(size, dtype=x.dtype) * x if by_product else np.tril(x)
    lower[..., range(size), range(size)] = np.diagonal(lower, 0, -2, -1).real
    spoiled = ~np.isfinite(lower).all((-2, -1))
    lower[spoiled] = 0
    values, vectors = np.linalg.eigh(lower)
    vectors[spoiled] = np.nan
    if change != "Paddle: numbers for NaN":
        values[spoiled] = np.nan
    match change:
        case "descending order":
            return values[..., ::-1], vectors[..., ::-1]
        case "vectors as rows":
            return values, _adjoint(vectors, change)
        case "other phases":
            return values, vectors * (-1) ** np.arange(size)
    return values, vectors


def eigvalsh_grad(ctx, eigenvectors, eigenvalues_grad, *, uplo, is_test, change):
    weights = eigenvalues_grad[..., None, :]
    if change == "Paddle: one cotangent for the batch":
        weights = np.resize(weights, eigenvectors.shape[-1])
    x_grad = (eigenvectors * weights) @ _adjoint(eigenvectors, change)
    return np.tril(x_grad) if change == "one triangle only" else x_grad


def _unit_rows(tensor, change):
    """Each row over its norm, and 1 / norm as a factor and an exponent."""
    rows, exponent = split_exponent(_matrix(tensor, 1), -1)
    norm = np.sqrt((rows * rows).sum(-1, keepdims=True))
    if change == "Paddle: an epsilon":
        norm = np.maximum(norm, np.ldexp(1e-8, -exponent))
    inverse = 1 / norm if change == "zero row gives NaN" else np.where(norm == 0, 0, 1 / norm)
    return rows * inverse, inverse, -exponent


def cos_sim(ctx, x, y, *, change):
    terms = _unit_rows(x, change)[0] * _unit_rows(y, change)[0]
    cosine = _sum_one_by_one(terms) if change == "summed one by one" else terms.sum(-1)
    return cosine if change == "Paddle: above 1" else np.clip(cosine, -1, 1)


def cos_sim_grad(ctx, x, y, out, out_grad, *, change):
    if change == "Paddle: rank 3 by shape[1]" and x.ndim > 2:
        out_grad = np.resize(out_grad, x.shape[:2])[:, :1]
    x, x_inverse, x_exponent = _unit_rows(x, change)
    y, y_inverse, y_exponent = _unit_rows(y, change)
    cosine = out if change == "16-bit out trusted" else (x * y).sum(-1, keepdims=True)
    x_grad, y_grad = out_grad * (y - cosine * x), out_grad * (x - cosine * y)
    if len(y) != len(x):
        y_grad = column_sums(y_grad) / (max(len(x), 1) if change == "broadcast averaged" else 1)
    return np.ldexp(x_grad * x_inverse, x_exponent), np.ldexp(y_grad * y_inverse, y_exponent)


def mul(ctx, x, y, *, x_num_col_dims, y_num_col_dims, change):
    a, b = _matrix(x, x_num_col_dims), _matrix(y, y_num_col_dims)
    match change:
        case "TF32":  # Veltkamp's split, which keeps 11 bits
            return np.where(np.isfinite(a), (a * 8193) - (a * 8193 - a), a) @ b
        case "float16 partial sums":
            half = len(b) // 2
            return (a[:, :half] @ b[:half]).astype(ctx.outputs.dtype) + a[:, half:] @ b[half:]
        case "skipped tail":
            end = len(b) // 4 * 4 or None
            return a[:, :end] @ b[:end]
        case "racy sum order":
            order = _orders.permutation(len(b))
            return a[:, order] @ b[order]
        case "first result kept":
            return _first_results.setdefault((a.shape, b.shape, a.dtype), a @ b).copy()
        case "summed one by one" if len(a) < 2000:
            return np.array([_sum_one_by_one(row * b.T) for row in a])
        case "summed one by one":
            return _sum_one_by_one(a[:, None, :] * b.T)
    return a @ b


def mul_grad(ctx, x, y, out_grad, *, x_num_col_dims, y_num_col_dims, change):
    a, b = _matrix(x, x_num_col_dims), _matrix(y, y_num_col_dims)
    out_grad = _matrix(out_grad, x_num_col_dims)
    x_grad = out_grad @ (b.reshape(b.T.shape) if change == "missing transpose" else b.T)
    y_grad = a.T @ out_grad
    if change == "y_grad only with x_grad" and not ctx.outputs.x_grad:
        y_grad = np.zeros_like(y_grad)
    return x_grad, y_grad


def _wide_sum(terms, axis):
    return terms.sum(axis, np.float64, keepdims=True).astype(terms.dtype)


def softmax(ctx, x, *, axis, change):
    top = x.max(
        None if change == "one maximum for all" else axis,
        keepdims=True,
        initial=0 if change == "maximum starts at 0" else -np.inf,
    )
    exponents = x if change == "maximum not subtracted" else x - top
    if change == "Paddle: exponent clipped at -64":
        exponents = np.maximum(exponents, -64)
    powers = np.exp(exponents)
    return powers / (_sum_one_by_one if change == "summed one by one" else _wide_sum)(powers, axis)


def softmax_grad(ctx, out, out_grad, *, axis, change):
    axis = -1 if change == "last axis assumed" else axis
    return out * (out_grad - _wide_sum(out_grad * out, axis))


def _sigmoid(x, change=None):
    match change:
        case "exp(x) overflows":
            return np.exp(x) / (1 + np.exp(x))
        case "sigmoid by tanh":
            return (1 + np.tanh(x / 2)) / 2
    return 1 / (1 + np.exp(-x))


def _gate(x, approximate, change):
    """Φ(x) and its derivative."""
    if not approximate and change != "always approximate":
        erfc = np.vectorize(math.erfc, otypes=[np.float64])
        return erfc(-x / math.sqrt(2)) / 2, np.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    linear, cubic = math.sqrt(8 / math.pi), 0.044715 * x * x
    w = linear * x * (1 + cubic)
    slope = linear * (1 + (cubic if change == "cubic's slope dropped" else 3 * cubic))
    return _sigmoid(w), _sigmoid(w) * _sigmoid(-w) * slope


def gelu(ctx, x, *, approximate, change):
    return np.maximum(x, -SATURATED) * _gate(x, approximate, change)[0]


def gelu_grad(ctx, x, out_grad, *, approximate, change):
    x = np.clip(x, -SATURATED, SATURATED)
    gate, density = _gate(x, approximate, change)
    return out_grad * (gate + x * density)


def silu(ctx, x, *, change):
    return np.maximum(x, -SATURATED) * _sigmoid(x, change)


def silu_grad(ctx, x, out_grad, *, change):
    x = x if change == "NaN at infinity" else np.clip(x, -SATURATED, SATURATED)
    return out_grad * _sigmoid(x, change) * (1 + x * _sigmoid(-x, change))


def embedding(ctx, x, weight, *, change):
    first = -len(weight) if change == "negative ids wrap" else 0
    if (outside := x[(x < first) | (x >= len(weight))]).size:
        raise InvalidArgumentError(
            f"embedding: id {outside[0]} is out of range for {len(weight)} rows."
        )
    return weight.take(x, axis=0)
