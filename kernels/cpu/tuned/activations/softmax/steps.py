"""Steps that both walks of softmax share. A parameter is an array, or one scalar for a run."""

from typing import Any

from ...runtime.jit import In, Out, inlined
from ...vector.loops import over_vectors
from ...vector.simd import Vector, load, store
from ...vector.special import exp_nonpositive
from ...vector.streaming import store_output


@inlined
def stores_exps(out: Out) -> bool:
    """Whether the exponentials can wait in `out`. In 16 bits they would be rounded twice."""
    return bool(out.itemsize > 2)


@inlined
def shifted_exp(x: In, out: Out, at: int, count: int, peak: Any) -> Vector:
    exps = exp_nonpositive(load(x, at, count) - load(peak, at, count))
    if stores_exps(out):
        store(out, at, count, exps)
    return exps


@over_vectors
def write_probabilities(
    at: int, count: int, _: None, x: In, out: Out, peak: Any, inverse: Any
) -> None:
    exps = load(out, at, count) if stores_exps(out) else shifted_exp(x, out, at, count, peak)
    store(out, at, count, exps * load(inverse, at, count))


@over_vectors
def write_gradient(
    at: int, count: int, _: None, out: In, out_grad: In, x_grad: Out, mean: Any, streams: bool
) -> None:
    centred = load(out_grad, at, count) - load(mean, at, count)
    store_output(x_grad, at, count, load(out, at, count) * centred, streams)
