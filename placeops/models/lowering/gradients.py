"""A backward operator as the derivative of its forward one, so that our grad ops stay whole."""

from collections.abc import Callable, Sequence
from contextlib import closing

from placeops.program import Tensor
from placeops.program.autodiff import pull_back

from ..tracer import ModelTracer
from .common import tracer_of


def gradients(
    forward: Callable[..., Tensor],
    primals: Sequence[Tensor | None],
    cotangent: Tensor,
    fixed: Sequence[Tensor | None] = (),
) -> tuple[Tensor | None, ...]:
    """Those of `forward(*primals, *fixed)` in the primals. What no grad op reads is dead code."""
    tracer, arguments = tracer_of(cotangent), [*primals, *fixed]
    given = [x for x in arguments if x is not None]
    with closing(ModelTracer([x.meta for x in given], tracer.mode)) as inner:
        inputs = iter(inner.inputs)
        stand_ins = [x if x is None else next(inputs) for x in arguments]
        program = inner.finish(inner.inputs, [out := forward(*stand_ins)])
    values = [x if x is None else x.value for x in stand_ins[: len(primals)]]
    seeds = [(program.outputs[0], cotangent.astype(out.dtype).reshape(out.shape))]
    wrt = [value for value in values if value is not None]
    found = pull_back(tracer, program, tracer.evaluate(program, given), wrt, seeds)
    pairs = zip(primals, values, strict=True)
    return tuple(x if x is None or k is None else found.get(k, x.full(0)) for x, k in pairs)
