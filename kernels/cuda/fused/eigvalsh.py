from dataclasses import replace
from typing import Any

from placeops.kernels.common import ceil_div
from placeops.registry import DType, real_dtype

from ..primitives.blas import gemm
from ..runtime.cusolver import SyevBatched
from ..runtime.launch import Scheduled
from ..schedule import MAX_BLOCKS, WARP, Buffer, Schedule
from ..sources import Source

_WIDTHS = (4, 8, 16, 32, 64)
_SHARED_MEMORY_BYTES = 48 * 1024
_WORKSPACES_PER_MULTIPROCESSOR = 4
"""Matrices too large for shared memory go to a workspace. This few of them stay in the L2 cache."""
_LARGE_THREADS, _GRADIENT_THREADS, _GRADIENT_TILE = 512, 256, 32 * 33


def _source(name: str, dtype: DType, **parameters: int | str) -> Source:
    return Source.of(f"fused/{name}.cu", T=dtype, Real=real_dtype(dtype), **parameters)


def _solve_small(schedule: Schedule, x: Buffer, batch: int, n: int, lower: bool) -> None:
    values, vectors = schedule.outputs
    width = min(each for each in _WIDTHS if each >= n)
    blocks, workspace = min(ceil_div(batch * min(width, WARP), WARP), MAX_BLOCKS), None
    if width * (width + 1) * x.dtype.itemsize > _SHARED_MEMORY_BYTES:
        blocks = min(blocks, _WORKSPACES_PER_MULTIPROCESSOR * schedule.multiprocessors)
        workspace = schedule.scratch(blocks * width * (width + 1), x.dtype)
    schedule.launch(
        _source("eigvalsh", x.dtype, WIDTH=width, IN_SHARED_MEMORY="0" if workspace else "1"),
        "solve",
        blocks,
        WARP,
        x=x,
        values=values,
        vectors=vectors,
        workspace=workspace,
        batch=batch,
        n=n,
        lower=lower,
    )


def _solve_large(schedule: Schedule, x: Buffer, batch: int, n: int, lower: bool) -> None:
    values, vectors = schedule.outputs
    source, real = _source("eigvalsh_large", x.dtype), real_dtype(x.dtype)
    values = values or schedule.scratch(batch * n, real)
    matrices, info = schedule.scratch(x.size, x.dtype), schedule.scratch(batch, "int32")
    shared = {"matrices": matrices, "peaks": schedule.scratch(batch, real), "info": info, "n": n}
    schedule.launch(source, "prepare", batch, _LARGE_THREADS, x=x, lower=lower, **shared)
    schedule.steps.append(SyevBatched(matrices, values, info, n, vectors is not None))
    schedule.launch(
        source, "finish", batch, _LARGE_THREADS, values=values, vectors=vectors, **shared
    )


@Scheduled
def eigvalsh(schedule: Schedule, x: Buffer, *, uplo: str, is_test: bool) -> None:
    if x.size:
        n = x.shape[-1]
        solve = _solve_small if n <= _WIDTHS[-1] else _solve_large
        solve(schedule, x, x.size // (n * n), n, uplo == "L")


@Scheduled
def eigvalsh_grad(schedule: Schedule, vectors: Buffer, values_grad: Buffer, **_: Any) -> None:
    if vectors.size == 0:
        return
    (x_grad,), n = schedule.outputs, vectors.shape[-1]
    batch, per_block = vectors.size // (n * n), _GRADIENT_TILE // (n * (n | 1))

    def launch(kernel: str, blocks: int, out: Buffer) -> None:
        schedule.launch(
            _source("eigvalsh_grad", vectors.dtype),
            kernel,
            blocks,
            _GRADIENT_THREADS,
            vectors=vectors,
            values_grad=values_grad,
            out=out,
            batch=batch,
            n=n,
            per_block=per_block,
        )

    if per_block:
        launch("gradient", ceil_div(batch, per_block), x_grad)
        return
    weighted = replace(schedule.scratch(vectors.size, vectors.dtype), shape=vectors.shape)
    launch("scale_columns", ceil_div(vectors.size, _GRADIENT_THREADS), weighted)
    gemm(schedule, weighted, vectors, x_grad, op_b="C")
