"""spectral_norm and its gradient: one pass over the weight per iteration, and one to write.

The passes do not rescale. A call whose sums come near the limits of the dtype, which includes a
zero or non-finite weight, is done again by the reference's scaled formula.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from placeops.kernels.common import ceil_div
from placeops.registry import Array, Context, Staged, TensorMeta, compute_dtype

from ....reference import spectral_norm as scaled
from ....threads import affordable_tasks, task_count
from ...runtime.memory import allocator
from ...vector.simd import LANES
from ...vector.streaming import should_stream
from . import passes

_NARROWEST_BLOCK, _WIDEST_BLOCK = 8 * LANES, 128 * LANES


def _iteration(weight: TensorMeta, dim: int, power_iters: int, eps: float) -> Callable[..., Any]:
    """`iterate(weight, u, v, out_grad)` gives the new u and v, sigma and Σ weight * out_grad."""
    dtype, wide = weight.dtype, compute_dtype(weight.dtype)
    height, inner = weight.shape[dim], math.prod(weight.shape[dim + 1 :])
    width, work, iterates = weight.size // height, 2 * weight.size * dtype.itemsize, power_iters > 0
    tasks = min(task_count(work), affordable_tasks(2 * work, 8 * height))
    if inner == 1:
        tasks = min(tasks, width)
        sweep = passes.sweep_rows.bind(dtype, tasks, iterates)
    else:
        block = max(_NARROWEST_BLOCK, min(_WIDEST_BLOCK, width // tasks) // LANES * LANES)
        block = min(block, inner)
        tasks = min(tasks, width // inner * ceil_div(inner, block))
        sweep = passes.sweep_blocks.bind(dtype, tasks, inner, block, iterates)
    update_vectors, nothing = (
        passes.update_vectors.bind(dtype, 1, iterates, eps),
        np.empty(0, dtype),
    )

    def iterate(weight: Array, u: Array, v: Array, out_grad: Array = nothing) -> Any:
        u, v, t = u.astype(wide), v.astype(wide), np.empty(width, wide)
        partials, results = np.empty(tasks * (height + 1)), np.empty(2)
        for left in range(max(power_iters, 1), 0, -1):
            sweep(weight, out_grad if left == 1 else nothing, u, t, partials)
            update_vectors(t, partials, u, v, results)
            sigma, dot = results.tolist()
            if math.isnan(sigma):
                break
        return u, v, sigma, dot

    return iterate


@Staged
def spectral_norm(
    ctx: Context, weight: TensorMeta, *_: TensorMeta, **attrs: Any
) -> Callable[..., Any]:
    if weight.size == 0:
        return lambda *inputs: scaled.spectral_norm(ctx, *inputs, **attrs)
    dtype, iterate = weight.dtype, _iteration(weight, **attrs)
    tasks = task_count(2 * weight.size * dtype.itemsize)
    write = passes.write_out.bind(dtype, tasks, should_stream(weight, 2))
    new_out = allocator(ctx.outputs.out, dtype)

    def run(weight: Array, u: Array, v: Array) -> Any:
        u_out, v_out, sigma, _ = iterate(weight, u, v)
        if math.isnan(sigma):
            return scaled.spectral_norm(ctx, weight, u, v, **attrs)
        out = new_out()
        if out.size:
            write(sigma, weight, out)
        return out, u_out.astype(dtype, copy=False), v_out.astype(dtype, copy=False)

    return run


@Staged
def spectral_norm_grad(
    ctx: Context, weight: TensorMeta, *_: TensorMeta, **attrs: Any
) -> Callable[..., Any]:
    if weight.size == 0:
        return lambda *inputs: scaled.spectral_norm_grad(ctx, *inputs, **attrs)
    dtype, iterate = weight.dtype, _iteration(weight, **attrs)
    inner = math.prod(weight.shape[attrs["dim"] + 1 :])
    tasks = task_count(2 * weight.size * dtype.itemsize)
    length = inner if inner > 1 else weight.shape[attrs["dim"]]
    write = passes.write_gradient.bind(dtype, tasks, length, should_stream(weight, 3, length))
    new_grad, largest = allocator(ctx.outputs, dtype), float(np.finfo(compute_dtype(dtype)).max)

    def run(weight: Array, u: Array, v: Array, out_grad: Array) -> Array:
        u_out, v_out, sigma, dot = iterate(weight, u, v, out_grad)
        underflowed = abs(dot) < largest**-0.6 and out_grad.any()
        if underflowed or not abs(dot / sigma) < math.sqrt(largest):
            return scaled.spectral_norm_grad(ctx, weight, u, v, out_grad, **attrs)
        weight_grad, vectors = new_grad(), (u_out, v_out) if inner > 1 else (v_out, u_out)
        write(sigma, dot / sigma, out_grad, *vectors, weight_grad)
        return weight_grad

    return run
