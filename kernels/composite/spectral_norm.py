import math
from typing import Any

from placeops.opdefs.common.ranges import finite_or_nan, normal_or_nan, one_for_zero
from placeops.program import Tensor
from placeops.registry import float_info

from .common import rescaled, total


class _Scaled:
    """A tensor as values * peak. `spread` is the peak over the least magnitude other than 0."""

    def __init__(self, x: Tensor) -> None:
        self.values, peak = rescaled(x, *range(x.ndim))
        self.root = peak.reshape(1, 1).sqrt()
        self.spread = peak.div_no_nan(abs(x)).max().detach()


def _unless_underflowed(sums: Tensor, size: Tensor, spread: Tensor) -> Tensor:
    """NaN for sums of a very small `size`, if their terms span so much that some may be lost."""
    floor = float(float_info(sums.dtype).tiny) ** 0.25
    return (sums + spread * spread * 0).where(size + floor == floor, sums)


class _Iteration:
    """The power iteration, with the weight and each vector divided by its largest magnitude.

    The peaks go in by their roots, since a product of two may be out of range.
    """

    def __init__(
        self, weight: Tensor, u: Tensor, v: Tensor, dim: int, power_iters: int, eps: float
    ) -> None:
        shape = weight.shape
        outer, height, inner = math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])
        self.weight, self.eps = _Scaled(weight.reshape(outer, height, inner)), eps
        self.matrix = self.weight.values.transpose(1, 0, 2).reshape(height, outer * inner)
        self.u, self.v = u.reshape(1, height), v.reshape(1, outer * inner)
        for _ in range(power_iters):
            left = _Scaled(self.u)
            self.v = self._normalized(left.values.matmul(self.matrix), left, self.v)
            right = _Scaled(self.v)
            self.u = self._normalized(self._times(right.values), right, self.u)
        left, right = _Scaled(self.u), _Scaled(self.v)
        sigma = total(left.values * self._times(right.values), 1)
        spread = left.spread * self.weight.spread * right.spread
        # The true sigma is this * (the weight's root * the vectors' root)².
        self.sigma, self.root = _unless_underflowed(sigma, sigma, spread), left.root * right.root
        self.left = left.values.reshape(1, height, 1)
        self.right = right.values.reshape(outer, 1, inner)

    def _times(self, right: Tensor) -> Tensor:
        return self.matrix.matmul(right, transpose_y=True).reshape(1, self.matrix.shape[0])

    def _normalized(self, product: Tensor, vector: _Scaled, old: Tensor) -> Tensor:
        """p / (‖p‖ + eps): `old` if p is zero, and NaN if it underflows."""
        product, peak = rescaled(product, 1)
        norm = total(product * product, 1).sqrt()
        root = math.sqrt(self.eps) / self.weight.root / vector.root / peak.sqrt()
        new = old.where(norm == 0, product * normal_or_nan(1 / (norm + root * root)))
        return _unless_underflowed(new, peak, self.weight.spread * vector.spread)


def spectral_norm(
    ctx: Any, weight: Tensor, u: Tensor, v: Tensor, *, dim: int, power_iters: int, eps: float
) -> Any:
    if 0 in weight.shape:
        return None, u, v
    found = _Iteration(weight, u, v, dim, power_iters, eps)
    factor = u.constant(1).div_no_nan(found.root).div_no_nan(found.sigma).div_no_nan(found.root)
    return found.weight.values * finite_or_nan(factor), found.u, found.v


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
    peak = one_for_zero(abs(out_grad).max().detach())
    out_grad = out_grad.reshape(*found.weight.values.shape) / peak
    projection = total(out_grad * found.weight.values, 0, 1, 2).div_no_nan(found.sigma)
    # peak / sigma may be out of range where the gradient is not, so it goes in by its roots.
    root = peak.sqrt() / found.weight.root / normal_or_nan(found.root)
    # A float16 u_out or v_out may have been rounded to 0. Then this is 0 / 0.
    zero = found.sigma / found.root if ctx.outputs.dtype == "float16" else found.sigma
    root = zero.where(found.sigma == 0, finite_or_nan(root)).detach()
    return (out_grad - projection * found.left * found.right) * root.div_no_nan(found.sigma) * root
