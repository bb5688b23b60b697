from typing import Any

from placeops.opdefs.common.ranges import one_for_zero
from placeops.program import Tensor

from .common import rescaled, total


def _rows(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row divided by its largest magnitude, the scaled row's norm, and that magnitude."""
    rows, peak = rescaled(x.reshape(x.shape[0], -1), 1)
    return rows, total(rows * rows, 1).sqrt(), peak


def cos_sim(ctx: Any, x: Tensor, y: Tensor) -> Tensor | None:
    if 0 in x.shape:
        return None
    (x, x_norm, _), (y, y_norm, _) = _rows(x), _rows(y)
    return total(x * y, 1).div_no_nan(x_norm * y_norm).maximum(-1).minimum(1)


def cos_sim_grad(ctx: Any, x: Tensor, y: Tensor, out: Tensor, out_grad: Tensor) -> Any:
    if 0 in x.shape:
        return None, None
    (x, x_norm, x_peak), (y, y_norm, y_peak) = _rows(x), _rows(y)
    x, y = x.div_no_nan(x_norm), y.div_no_nan(y_norm)
    cosine = total(x * y, 1)  # a 16-bit `out` is too coarse to use
    root = one_for_zero(abs(out_grad)).sqrt().detach()

    def gradient(own: Tensor, other: Tensor, norm: Tensor, peak: Tensor) -> Tensor:
        # out_grad / peak may be out of range where the gradient is not, so it goes in by its roots.
        first = out_grad.div_no_nan(root).div_no_nan(peak.sqrt()).div_no_nan(norm)
        return (other - cosine * own) * first * root.div_no_nan(peak.sqrt())

    terms = gradient(y, x, y_norm, y_peak)
    return gradient(x, y, x_norm, x_peak), terms if y.shape == x.shape else total(terms, 0)
