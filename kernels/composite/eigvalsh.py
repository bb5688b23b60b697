"""eigvalsh's gradient. The forward op has no composite: a device brings its own eigensolver."""

from typing import Any

from placeops.program import Tensor


def eigvalsh_grad(ctx: Any, eigenvectors: Tensor, eigenvalues_grad: Tensor, **_: Any) -> Tensor:
    weighted = eigenvectors * eigenvalues_grad.astype(eigenvectors.dtype)[..., None, :]
    return weighted.matmul(eigenvectors.conj(), transpose_y=True)
