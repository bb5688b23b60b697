import math
from collections.abc import Callable
from typing import Any

import cupy as cp

from placeops.kernels.common import all_zeros, ceil_div
from placeops.registry import Array, Context, TensorMeta

from .launch import WARP, Launch, blocks_to_fill, new, power_of_two, staged_on_device, vectorised
from .sources import Instance
from .walks import FEWEST_LOADS, LINE_BYTES

_PRODUCT_THREADS, _WRITE_THREADS = 512, 256
_HEADER_DOUBLES = 6


class _Matrix:
    """The weight as the kernels see it."""

    def __init__(self, weight: TensorMeta, dim: int) -> None:
        outer, inner = math.prod(weight.shape[:dim]), math.prod(weight.shape[dim + 1 :])
        # With dim last, memory holds Wᵀ. Swapping the vectors' roles keeps the reads contiguous.
        self.transposed = inner == 1
        sizes = (
            (1, outer, weight.shape[dim]) if self.transposed else (outer, weight.shape[dim], inner)
        )
        self.sizes = dict(zip(("outer", "height", "inner"), sizes, strict=True))
        self.height, self.width, self.dtype = sizes[1], sizes[0] * sizes[2], weight.dtype

    def left_and_right(self, u: Array, v: Array) -> tuple[Array, Array]:
        return (v, u) if self.transposed else (u, v)

    def code(self, width: int) -> Instance:
        return Instance("spectral_norm.cu", self.dtype.name, width)

    def writer(self, name: str, width: int) -> Launch:
        blocks = ceil_div(self.height * self.width, width * _WRITE_THREADS * FEWEST_LOADS)
        return Launch(self.code(width), name, blocks, _WRITE_THREADS, **self.sizes)

    def iteration(self, width: int, power_iters: int, eps: float) -> Callable[..., Array]:
        """`iterate(weight, u, v, out_grad)`, which returns the kernels' scratch, with sigma set."""
        code, vectors, most_blocks = self.code(width), self.width // width, blocks_to_fill()
        team = power_of_two(ceil_div(vectors, FEWEST_LOADS), 1, WARP)
        team = _PRODUCT_THREADS if vectors >= _PRODUCT_THREADS else team
        tile = power_of_two(vectors, 1, min(WARP, LINE_BYTES // (width * self.dtype.itemsize)))
        by_rows = ("multiply_rows", ceil_div(self.height * team, _PRODUCT_THREADS), team)
        by_columns = ("multiply_columns", ceil_div(vectors, tile), tile)
        for_u, for_v = (by_columns, by_rows) if self.transposed else (by_rows, by_columns)

        def product(name: str, blocks: int, threads: int, *, last: bool = False) -> Launch:
            flags = {"threads": threads, "normalises": power_iters > 0, "settles": last, "eps": eps}
            return Launch(
                code, name, min(blocks, most_blocks), _PRODUCT_THREADS, **self.sizes, **flags
            )

        load = Launch(
            code, "load_vectors", 2, _PRODUCT_THREADS, height=self.height, width=self.width
        )
        update_v, update_u, finish = product(*for_v), product(*for_u), product(*for_u, last=True)
        doubles = (
            _HEADER_DOUBLES + self.height + self.width + max(self.height, self.width) + most_blocks
        )

        def iterate(weight: Array, u: Array, v: Array, out_grad: Array) -> Array:
            scratch = cp.empty(doubles, "float64")
            load(*self.left_and_right(u, v), scratch)
            for left in reversed(range(power_iters)):
                update_v(weight, None, scratch)
                if left:
                    update_u(weight, None, scratch)
            finish(weight, out_grad, scratch)
            return scratch

        return iterate


@staged_on_device
def spectral_norm(
    ctx: Context, weight: TensorMeta, *_: TensorMeta, dim: int, power_iters: int, eps: float
) -> Callable[..., Any]:
    if weight.size == 0:
        return lambda *inputs: tuple(each.copy() for each in inputs)
    matrix = _Matrix(weight, dim)

    def plan(width: int) -> Callable[..., Any]:
        iterate = matrix.iteration(width, power_iters, eps)
        write = matrix.writer("write_outputs", width)

        def run(weight: Array, u: Array, v: Array) -> Any:
            out, u_out, v_out = map(new, ctx.outputs)
            write(weight, iterate(weight, u, v, None), out, *matrix.left_and_right(u_out, v_out))
            return out, u_out, v_out

        return run

    return vectorised(plan, weight, matrix.sizes["inner"], streamed=(0,))


@staged_on_device
def spectral_norm_grad(
    ctx: Context, weight: TensorMeta, *_: TensorMeta, dim: int, power_iters: int, eps: float
) -> Callable[..., Any]:
    if weight.size == 0:
        return all_zeros(ctx, cp)
    matrix = _Matrix(weight, dim)

    def plan(width: int) -> Callable[..., Any]:
        iterate = matrix.iteration(width, power_iters, eps)
        write = matrix.writer("write_gradient", width)

        def run(weight: Array, u: Array, v: Array, out_grad: Array) -> Array:
            weight_grad = new(ctx.outputs)
            write(out_grad, iterate(weight, u, v, out_grad), weight_grad)
            return weight_grad

        return run

    return vectorised(plan, weight, matrix.sizes["inner"], streamed=(0, 3))
