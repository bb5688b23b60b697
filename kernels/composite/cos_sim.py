from typing import Any

from placeops.registry import Context

from .term import RESCALING, Term, composite

_NORMS = f"{RESCALING} multiply reduce_sum sqrt"


def _rows(x: Term) -> tuple[Term, Term, Term]:
    """Each row over its largest magnitude, the norm of that, and that magnitude."""
    rows, peak = x.reshape(x.shape[0], -1).rescaled(1)
    return rows, (rows * rows).sum(1).sqrt(), peak


@composite(f"{_NORMS} maximum minimum")
def cos_sim(ctx: Context, x: Term, y: Term) -> Term | None:
    if 0 in x.shape:
        return None
    (x, x_norm, _), (y, y_norm, _) = _rows(x), _rows(y)
    return (x * y).sum(1).over(x_norm * y_norm).at_least(-1).at_most(1)


@composite(f"{_NORMS} subtract")
def cos_sim_grad(ctx: Context, x: Term, y: Term, out: Term, out_grad: Term) -> Any:
    if 0 in x.shape:
        return None, None
    (x, x_norm, x_peak), (y, y_norm, y_peak) = _rows(x), _rows(y)
    x, y = x.over(x_norm), y.over(y_norm)
    cosine = (x * y).sum(1)  # a 16-bit `out` is too coarse to use
    x_grad = y_grad = None
    if ctx.outputs.x_grad:
        x_grad = ((y - cosine * x) * out_grad.over(x_norm)).over(x_peak)
    if ctx.outputs.y_grad:
        terms = (x - cosine * y) * out_grad.over(y_norm)
        y_grad = (terms if y.shape == x.shape else terms.sum(0)).over(y_peak)
    return x_grad, y_grad
