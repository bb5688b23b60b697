from placeops.registry import Context

from .term import Term, composite


@composite("divide exp reduce_max reduce_sum subtract")
def softmax(ctx: Context, x: Term, *, axis: int) -> Term:
    powers = (x - x.max(axis)).exp()
    return powers / powers.sum(axis)


@composite("multiply reduce_sum subtract")
def softmax_grad(ctx: Context, out: Term, out_grad: Term, *, axis: int) -> Term:
    return out * (out_grad - (out_grad * out).sum(axis))
