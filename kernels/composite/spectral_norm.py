import math
from typing import Any

from placeops.registry import Context

from .term import RESCALING, Term, composite

_ITERATING = f"{RESCALING} add divide equal matmul multiply reduce_sum sqrt transpose where"


class _Iteration:
    """The power iteration, with the weight and each vector divided by its largest magnitude."""

    def __init__(
        self, weight: Term, u: Term, v: Term, dim: int, power_iters: int, eps: float
    ) -> None:
        shape = weight.shape
        outer, height, inner = math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])
        self.weight, peak = weight.reshape(outer, height, inner).rescaled(0, 1, 2)
        self.peak, self.eps = peak.reshape(1, 1), eps
        moved = self.weight if outer == 1 else self.weight.apply("transpose", perm=(1, 0, 2))
        self.matrix = moved.reshape(height, outer * inner)
        self.u, self.v = u.reshape(1, height), v.reshape(1, outer * inner)
        if power_iters == 0:  # the outputs may not be views of the inputs
            self.u, self.v = self.u * 1, self.v * 1
        right, self.v_peak = self.v.rescaled(1)
        product = None
        for _ in range(power_iters):
            left, u_peak = self.u.rescaled(1)
            self.v = self._normalised(left.matmul(self.matrix), u_peak, self.v)
            right, self.v_peak = self.v.rescaled(1)
            product = self._times(right)
            self.u = self._normalised(product, self.v_peak, self.u)
        left, self.u_peak = self.u.rescaled(1)
        # sigma = this * the three peaks
        self.sigma = (left * (product or self._times(right))).sum(1)
        self.left, self.right = left.reshape(1, height, 1), right.reshape(outer, 1, inner)

    def _times(self, right: Term) -> Term:
        return self.matrix.matmul(right, transpose_y=True).reshape(1, self.matrix.shape[0])

    def _normalised(self, product: Term, vector_peak: Term, old: Term) -> Term:
        product, product_peak = product.rescaled(1)
        norm = (product * product).sum(1).sqrt()
        new = product / (norm + self.eps / self.peak / vector_peak / product_peak)
        return norm.equals(0).apply("where", old, new)


@composite(_ITERATING)
def spectral_norm(
    ctx: Context, weight: Term, u: Term, v: Term, *, dim: int, power_iters: int, eps: float
) -> Any:
    if 0 in weight.shape:
        return None, u * 1, v * 1
    found = _Iteration(weight, u, v, dim, power_iters, eps)
    factor = u.constant(1).over(found.sigma).over(found.u_peak).over(found.v_peak)
    return ctx.outputs.out and found.weight * factor, found.u, found.v


@composite(f"{_ITERATING} subtract")
def spectral_norm_grad(
    ctx: Context,
    weight: Term,
    u: Term,
    v: Term,
    out_grad: Term,
    *,
    dim: int,
    power_iters: int,
    eps: float,
) -> Term | None:
    if 0 in weight.shape:
        return None
    found = _Iteration(weight, u, v, dim, power_iters, eps)
    out_grad = out_grad.reshape(*found.weight.shape)
    projection = (out_grad * found.weight).sum(0, 1, 2).over(found.sigma)
    # 1 / sigma may be out of range where the gradient is not, so the peaks go in by their roots.
    root = u.constant(1).over(found.peak.sqrt()).over(found.u_peak.sqrt()).over(found.v_peak.sqrt())
    return (out_grad - projection * found.left * found.right) * root.over(found.sigma) * root
