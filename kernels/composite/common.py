from placeops.opdefs.composed.common import call
from placeops.program import Tensor


def rescaled(x: Tensor, *axes: int) -> tuple[Tensor, Tensor]:
    """(x / peak, peak), where peak = max |x|. The scaled squares neither overflow nor vanish."""
    peak = abs(x).max(axes, keepdims=True).detach()
    return x.div_no_nan(peak), peak


def total(x: Tensor, *axes: int) -> Tensor:
    return x.sum(axes, keepdims=True)


def average(x: Tensor, *axes: int) -> Tensor:
    """The mean, which unlike `x.mean` is 0 of nothing."""
    return call("reduce_mean", x, axes=axes, keep_dims=True)
