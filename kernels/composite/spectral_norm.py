import math
from typing import Any

from placeops.program import Tensor

from .common import rescaled, total


class _Iteration:
    """The power iteration, with the weight and each vector divided by its largest magnitude."""

    def __init__(
        self, weight: Tensor, u: Tensor, v: Tensor, dim: int, power_iters: int, eps: float
    ) -> None:
        shape = weight.shape
        outer, height, inner = math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])
        self.weight, peak = rescaled(weight.reshape(outer, height, inner), 0, 1, 2)
        self.peak, self.eps = peak.reshape(1, 1), eps
        moved = self.weight.transpose(1, 0, 2)
        self.matrix = moved.reshape(height, outer * inner)
        self.u, self.v = u.reshape(1, height), v.reshape(1, outer * inner)
        right, self.v_peak = rescaled(self.v, 1)
        for _ in range(power_iters):
            left, u_peak = rescaled(self.u, 1)
            self.v = self._normalized(left.matmul(self.matrix), u_peak, self.v)
            right, self.v_peak = rescaled(self.v, 1)
            self.u = self._normalized(self._times(right), self.v_peak, self.u)
        left, self.u_peak = rescaled(self.u, 1)
        # sigma = this * the three peaks
        self.sigma = total(left * self._times(right), 1)
        self.left, self.right = left.reshape(1, height, 1), right.reshape(outer, 1, inner)

    def _times(self, right: Tensor) -> Tensor:
        return self.matrix.matmul(right, transpose_y=True).reshape(1, self.matrix.shape[0])

    def _normalized(self, product: Tensor, vector_peak: Tensor, old: Tensor) -> Tensor:
        product, product_peak = rescaled(product, 1)
        norm = total(product * product, 1).sqrt()
        new = product / (norm + self.eps / self.peak / vector_peak / product_peak)
        return old.where(norm == 0, new)


def spectral_norm(
    ctx: Any, weight: Tensor, u: Tensor, v: Tensor, *, dim: int, power_iters: int, eps: float
) -> Any:
    if 0 in weight.shape:
        return None, u, v
    found = _Iteration(weight, u, v, dim, power_iters, eps)
    factor = u.constant(1).div_no_nan(found.sigma).div_no_nan(found.u_peak).div_no_nan(found.v_peak)
    return found.weight * factor, found.u, found.v


def spectral_norm_grad(
    ctx: Any,
    weight: Tensor,
    u: Tensor,
    v: Tensor,
    out_grad: Tensor,
    *,
    dim: int,
    power_iters: int,
    eps: float,
) -> Tensor | None:
    if 0 in weight.shape:
        return None
    found = _Iteration(weight, u, v, dim, power_iters, eps)
    out_grad = out_grad.reshape(*found.weight.shape)
    projection = total(out_grad * found.weight, 0, 1, 2).div_no_nan(found.sigma)
    # 1 / sigma may be out of range where the gradient is not, so the peaks go in by their roots.
    root = (
        u.constant(1)
        .div_no_nan(found.peak.sqrt())
        .div_no_nan(found.u_peak.sqrt())
        .div_no_nan(found.v_peak.sqrt())
    )
    return (out_grad - projection * found.left * found.right) * root.div_no_nan(found.sigma) * root
