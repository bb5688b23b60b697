from collections.abc import Callable
from typing import Any

import cupy as cp

from placeops.kernels.common import all_zeros, ceil_div
from placeops.registry import Array, Context, TensorMeta

from ..blas import gemm
from ..solver import eigh
from .launch import WARP, Launch, new, staged_on_device
from .sources import MATRIX_WIDTHS, Instance


def _for_small(name: str, matrices: TensorMeta, **scalars: Any) -> Launch | None:
    """A kernel over a batch of matrices, or None if they are too large for one."""
    n = matrices.shape[-1]
    if n > MATRIX_WIDTHS[-1]:
        return None
    width, batch = min(each for each in MATRIX_WIDTHS if each >= n), matrices.size // (n * n)
    code = Instance("eigvalsh.cu", matrices.dtype.name, width)
    return Launch(code, name, ceil_div(batch * width, WARP), WARP, batch=batch, n=n, **scalars)


@staged_on_device
def eigvalsh(ctx: Context, x: TensorMeta, *, uplo: str, is_test: bool) -> Callable[..., Any]:
    if x.size == 0:
        return all_zeros(ctx, cp)
    solve = _for_small("solve", x, lower=uplo == "L")
    if solve is None:
        return lambda x: eigh(x, uplo, with_vectors=ctx.outputs.eigenvectors is not None)

    def run(x: Array) -> Any:
        outputs = tuple(map(new, ctx.outputs))
        solve(x, *outputs)
        return outputs

    return run


@staged_on_device
def eigvalsh_grad(
    ctx: Context, eigenvectors: TensorMeta, *_: TensorMeta, **attrs: Any
) -> Callable[..., Any]:
    if eigenvectors.size == 0:
        return all_zeros(ctx, cp)
    gradient = _for_small("gradient", eigenvectors)
    if gradient is None:
        return lambda vectors, grad: gemm(vectors * grad[..., None, :], vectors, adjoint_b=True)

    def run(vectors: Array, values_grad: Array) -> Array:
        x_grad = new(ctx.outputs)
        gradient(vectors, values_grad, x_grad)
        return x_grad

    return run
