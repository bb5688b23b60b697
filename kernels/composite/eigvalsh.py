"""Only the gradient: a device brings its own eigensolver."""

from typing import Any

from placeops.registry import Context

from .term import Term, composite


@composite("matmul multiply")
def eigvalsh_grad(ctx: Context, eigenvectors: Term, eigenvalues_grad: Term, **_: Any) -> Term:
    dtype, (*batch, n) = eigenvectors.array.dtype, eigenvalues_grad.shape
    weighted = eigenvectors * eigenvalues_grad.cast(dtype).reshape(*batch, 1, n)
    conjugate = eigenvectors.apply("conj") if dtype.kind == "c" else eigenvectors
    return weighted.matmul(conjugate, transpose_y=True)
