"""eigvalsh: eigenvalues and eigenvectors of a batch of Hermitian matrices."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from placeops.program import Tensor
from placeops.registry import (
    COMPLEX_DTYPES,
    REAL,
    UNKNOWN,
    Accuracy,
    Array,
    BoolAttr,
    ChoiceAttr,
    DType,
    Gradient,
    Input,
    Output,
    Recipe,
    Shape,
    Split,
    TensorMeta,
    Trait,
    register_op,
    require,
    require_rank,
    require_shape,
    sizes_agree,
)

from ..casekit import (
    empty,
    full,
    hard,
    invalid,
    normal,
    one_of,
    ordinary,
    planted,
    ragged,
    random_shape,
    random_size,
    toward_limit,
)


def _square_shape(name: str, matrices: TensorMeta) -> Shape:
    require_rank(name, matrices, at_least=2)
    *batch, rows, columns = matrices.shape
    require(sizes_agree(rows, columns), f"{name} must be [..., n, n], got {matrices.shape}.")
    size = columns if rows == UNKNOWN else rows
    return (*batch, size, size)


def infer_shape(x: TensorMeta, *, uplo: str, is_test: bool) -> tuple[Shape, Shape | None]:
    shape = _square_shape("x", x)
    return shape[:-1], None if is_test else shape


def infer_grad_shape(eigenvectors: TensorMeta, eigenvalues_grad: TensorMeta, **_: Any) -> Shape:
    values = _square_shape("eigenvectors", eigenvectors)[:-1]
    shape = require_shape("eigenvalues_grad", eigenvalues_grad, values, "one per eigenvector")
    return (*shape, shape[-1])


def split(x: TensorMeta, **_: Any) -> Split:
    return Split(dict.fromkeys(["x", "eigenvalues", "eigenvectors"], range(x.ndim - 2)))


def split_grad(eigenvectors: TensorMeta, eigenvalues_grad: TensorMeta, **_: Any) -> Split:
    batch = range(eigenvectors.ndim - 2)
    return Split(dict.fromkeys(["eigenvectors", "eigenvalues_grad", "x_grad"], batch))


def _adjoint(matrices: Array) -> Array:
    return matrices.conj().swapaxes(-1, -2)


def _hermitian_part(matrices: Array) -> Array:
    return (matrices + _adjoint(matrices)) / 2


def _spectral_radius(call: SimpleNamespace) -> Array:
    return np.abs(call.eigenvalues).max(-1, keepdims=True, initial=0.0)


def _residual_and_overlap(call: SimpleNamespace, vectors: Array) -> Array:
    """(A V - V diag(w)) / ‖A‖ and Vᴴ V - I, both 0 whatever the phases and eigenspace bases."""
    lower = call.x if call.uplo == "L" else _adjoint(call.x)
    identity = np.eye(lower.shape[-1], dtype=bool)
    strict = np.tril(lower, -1)
    matrices = strict + _adjoint(strict) + np.where(identity, lower.real, 0)
    radius = _spectral_radius(call)[..., None]
    radius = np.where(radius == 0, 1, radius)
    residual = (matrices / radius) @ vectors - vectors * (call.eigenvalues[..., None, :] / radius)
    return np.stack([residual, _adjoint(vectors) @ vectors - identity], axis=-3)


def _error_scale(call: SimpleNamespace) -> dict[str, Array]:
    # A backward-stable solver is exact for a matrix within a small multiple of n eps ‖A‖.
    growth = 1 + call.x.shape[-1] / 4
    radius = np.minimum(
        _spectral_radius(call), np.finfo(float).max / (2 * growth)
    )  # if it overflows
    return {"eigenvalues": growth * radius, "eigenvectors": growth}


def _grad_error_scale(call: SimpleNamespace) -> dict[str, Array]:
    sizes = np.abs(call.eigenvectors)
    return {"x_grad": (sizes * np.abs(call.eigenvalues_grad)[..., None, :]) @ _adjoint(sizes)}


def _hermitian(*batch_and_size: int) -> Recipe:
    square = normal(*batch_and_size, batch_and_size[-1])
    return lambda rng, dtype: _hermitian_part(square(rng, dtype))


def _with_spectrum(*eigenvalues: float) -> Recipe:
    """Three matrices with these eigenvalues and random eigenvectors."""

    def recipe(rng: Any, dtype: DType) -> Array:
        basis = np.linalg.qr(normal(3, len(eigenvalues), len(eigenvalues))(rng, dtype)).Q
        return _hermitian_part((basis * eigenvalues) @ _adjoint(basis))

    return recipe


def _graded(rng: Any, dtype: DType) -> Array:
    weights = np.logspace(0, -14, 8)
    return _hermitian(3, 8)(rng, dtype) * weights * weights[:, None]


def _wilkinson(rng: Any, dtype: DType) -> Array:
    return np.diag(np.abs(np.arange(-10.0, 11))) + np.eye(21, k=1) + np.eye(21, k=-1)


def _mixed_scales(rng: Any, dtype: DType) -> Array:
    return _hermitian(5, 4)(rng, dtype) * np.logspace(-30, 30, 5)[:, None, None]


# fmt: off
_CASES = [
    ordinary("one_matrix", x=_hermitian(8)),
    ordinary("batch", x=_hermitian(16, 4), uplo="U"),
    ordinary("values_only", x=_hermitian(16, 8), is_test=True).forward_only(),
    ragged("size1", x=_hermitian(3, 1)),
    ragged("size2", x=_hermitian(5, 2)),
    ragged("size3", x=_hermitian(3, 23, 3)),
    ragged("size17", x=_hermitian(19, 17), uplo="U"),
    ragged("size32", x=_hermitian(3, 32)),
    ragged("size67", x=_hermitian(2, 67)),
    hard("reads_lower", x=normal(9, 5, 5), uplo="l"),
    hard("reads_upper", x=normal(9, 5, 5), uplo="u"),
    hard("nan_in_unread_triangle", x=planted(_hermitian(2, 3), (0, 0, 2), np.nan)),
    hard("nan", x=planted(_hermitian(3, 2), (1, 0, 0), np.nan)),
    hard("infinity", x=planted(_hermitian(9, 5), (2, 1, 3), np.inf), uplo="U"),
    hard("zero", x=full(2, 4, 4, value=0)),
    hard("diagonal", x=[[3, 0, 0], [0, -1, 0], [0, 0, 2]]),
    hard("repeated", x=_with_spectrum(1, 1, 1, 2, 2, -3)),
    hard("clustered", x=_with_spectrum(1, 1 + 1e-7, 1 + 2e-7, 1 + 1e-14, 1 - 1e-4, 5)),
    hard("rank_one", x=_with_spectrum(0, 0, 0, 0, 0, 0, 7)),
    hard("all_ones", x=full(2, 24, 24, value=1)),
    hard("graded", x=_graded),
    hard("wilkinson", x=_wilkinson),
    hard("mixed_scales", x=_mixed_scales),
    hard("huge", x=toward_limit(_hermitian(3, 5), 0.95)),
    hard("huge_size33", x=toward_limit(planted(full(33, 33, value=0), (1, 0), 0.5), 1)).forward_only(),
    # Any element small enough for a device to flush to zero is below eps times the norm.
    hard("tiny", x=toward_limit(_hermitian(3, 5), -0.75)),
    empty("no_matrices", x=normal(0, 3, 3)),
    empty("size0", x=normal(2, 0, 0)),
    invalid("rank1", "rank 2", x=normal(3)),
    invalid("not_square", "[..., n, n]", x=normal(2, 3)),
    invalid("uplo_unknown", "uplo must be", x=normal(2, 2), uplo="X"),
    invalid("is_test_integer", "is_test must be", x=normal(2, 2), is_test=1),
    invalid("float16", "dtype float16", x=np.ones((2, 2), np.float16)),
]

_GRAD_CASES = [
    hard("cotangent_per_matrix", x=[[[1, 0], [0, 2]]] * 2, eigenvalues_grad=[[1, 1], [0, 0]]),
    invalid("cotangent_shape", "eigenvalues_grad must have shape", x=_hermitian(2, 3), eigenvalues_grad=normal(3)),
]
# fmt: on


def _fuzz(rng: Any) -> dict[str, Any]:
    batch, size = random_shape(rng, rng.integers(3), 40), random_size(rng, 48)
    return {"x": normal(*batch, size, size, mean=one_of(rng, 0, 3)), "uplo": one_of(rng, "L", "U")}


def _eigenvectors_rule(
    eigenvalues: Tensor, eigenvectors: Tensor, eigenvectors_grad: Tensor
) -> Tensor:
    """x's gradient through the eigenvectors.

    To first order dV = V (Vᴴ dx V / (w_j - w_i)), off the diagonal. Where two eigenvalues are
    equal their vectors have no derivative, so a cotangent for either gives NaN, as in torch.
    """
    gaps = eigenvalues[..., None, :] - eigenvalues[..., :, None]
    used = (eigenvectors_grad * eigenvectors_grad.conj()).real.sum(-2, keepdims=True)
    off_diagonal = gaps.constant(~np.eye(gaps.shape[-1], dtype=bool))
    is_tied = (gaps == 0) & off_diagonal & (used + used.mT > 0)
    inverse = gaps.constant(np.nan).where(is_tied, gaps.constant(1).div_no_nan(gaps))
    inverse = inverse.astype(eigenvectors.dtype)
    conjugate = eigenvectors.conj()
    inner = conjugate.matmul(eigenvectors_grad, transpose_x=True) * inverse
    x_grad = eigenvectors.matmul(inner).matmul(conjugate, transpose_y=True)
    return (x_grad + x_grad.mT.conj()) * 0.5


register_op(
    "eigvalsh",
    traits=Trait.PURE,
    doc="The eigenvalues and eigenvectors of Hermitian matrices, given by one triangle.",
    inputs=[Input("x", "[..., n, n]; of the diagonal only the real part is read.", aliases=["X"])],
    attrs=[
        ChoiceAttr(
            "uplo", "The triangle that is read.", default="L", choices=["L", "U"], aliases=["UPLO"]
        ),
        BoolAttr("is_test", "Skip the eigenvectors, which the gradient needs.", default=False),
    ],
    outputs=[
        Output("eigenvalues", "[..., n], ascending.", dtype=REAL, aliases=["Eigenvalues"]),
        Output("eigenvectors", "Like x, one per column.", optional=True, aliases=["Eigenvectors"]),
    ],
    dtypes=("float32", "float64", *COMPLEX_DTYPES),
    infer_shape=infer_shape,
    split=split,
    cases=_CASES,
    fuzz=_fuzz,
    accuracy=Accuracy(
        _error_scale,
        unique_form={"eigenvectors": _residual_and_overlap},
        residuals=("eigenvectors",),
    ),
    gradient=Gradient(
        doc="x_grad = V diag(eigenvalues_grad) Vᴴ, the full Hermitian matrix whatever uplo is.",
        of=["eigenvalues"],
        wrt=["x"],
        reads=["eigenvectors"],
        infer_shape=infer_grad_shape,
        split=split_grad,
        saved_rule=_eigenvectors_rule,
        project={"x": _hermitian_part},
        cases=_GRAD_CASES,
        accuracy=Accuracy(_grad_error_scale),
    ),
)
