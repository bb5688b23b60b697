import numpy as np

from placeops.registry import Array, Context

from .common import formula


def _adjoint(matrices: Array) -> Array:
    return matrices.conj().swapaxes(-1, -2)


@formula
def eigvalsh(ctx: Context, x: Array, *, uplo: str, is_test: bool) -> tuple[Array, Array]:
    lower = np.tril(x if uplo == "L" else _adjoint(x))
    diagonal = np.arange(x.shape[-1])
    lower[..., diagonal, diagonal] = lower[..., diagonal, diagonal].real
    # LAPACK would fail the whole batch, or return numbers, for one matrix that is not finite.
    spoiled = ~np.isfinite(lower).all((-2, -1))
    lower[spoiled] = 0
    if ctx.outputs.eigenvectors is None:
        values, vectors = np.linalg.eigvalsh(lower), None
    else:
        values, vectors = np.linalg.eigh(lower)
        vectors[spoiled] = np.nan
    values[spoiled] = np.nan
    return values, vectors


@formula
def eigvalsh_grad(
    ctx: Context, eigenvectors: Array, eigenvalues_grad: Array, *, uplo: str, is_test: bool
) -> Array:
    return (eigenvectors * eigenvalues_grad[..., None, :]) @ _adjoint(eigenvectors)
