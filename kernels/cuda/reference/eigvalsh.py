from typing import Any

from placeops.registry import Array

from ..solver import eigh
from .common import plain


@plain
def eigvalsh(x: Array, *, uplo: str, is_test: bool) -> Any:
    return eigh(x, uplo, with_vectors=not is_test)


@plain
def eigvalsh_grad(eigenvectors: Array, eigenvalues_grad: Array, **_: Any) -> Array:
    return (eigenvectors * eigenvalues_grad[..., None, :]) @ eigenvectors.conj().swapaxes(-1, -2)
