"""The error scale of an op that declares none, from how its reference responds to its inputs.

Rounding an input moves each output element by eps times this, so no kernel can be asked for much
less. It stands in for the size of the terms that form the element.
"""

from collections.abc import Callable, Mapping

import numpy as np

from placeops.registry import Array, is_inexact

_TRIALS = 5
_STEP = 2.0**-26
"""The relative step: far above float64's rounding, and small enough to cross few jumps."""
_JUMP = 2.0**13
"""A response this many times the largest value is a jump, as of floor, and is left out."""
_REACH = 8


def sensitivity(
    evaluate: Callable[[Mapping[str, Array]], Mapping[str, Array]],
    inputs: Mapping[str, Array],
    exact: Mapping[str, Array],
) -> dict[str, Array]:
    """For each output, its magnitude plus its largest response to random relative steps."""
    rng = np.random.default_rng(0)
    inexact = {name: x for name, x in exact.items() if x is not None and is_inexact(x.dtype)}
    scales = {name: np.abs(x) for name, x in inexact.items()}
    wide = {name: x for name, x in inputs.items() if x.dtype in (np.float64, np.complex128)}
    tensors = (*wide.values(), *inexact.values())
    peak = max((np.abs(x[np.isfinite(x)]).max(initial=0) for x in tensors), default=0)
    # One input at a time, so that a jump in one hides no other's response.
    for moved, x in wide.items():
        steps = (1 + _STEP * rng.standard_normal(x.shape) for _ in range(_TRIALS))
        trials = [evaluate({**inputs, moved: np.asarray(x * step)}) for step in steps]
        for name, value in inexact.items():
            responses = np.abs([outputs[name] - value for outputs in trials]) / _STEP
            scales[name] = scales[name] + np.where(responses < _JUMP * peak, responses, 0).max(0)
    return scales


def integer_steps(
    evaluate: Callable[[Mapping[str, Array]], Mapping[str, Array]],
    inputs: Mapping[str, Array],
    exact: Mapping[str, Array],
    eps: float,
) -> dict[str, Array]:
    """For each integer output: 1 where a few roundings of the inputs can move it, and else 0.

    A quantizer's x / s and x * (1 / s) fall on either side of a half. Each random step is taken
    both ways, so that one of the two crosses it.
    """
    rng = np.random.default_rng(0)
    wide = {name: x for name, x in inputs.items() if x.dtype == np.float64}
    integers = {name: x for name, x in exact.items() if x is not None and x.dtype.kind in "iu"}
    moved = {name: np.zeros(x.shape, bool) for name, x in integers.items()}
    for _ in range(_TRIALS if wide else 0):
        steps = {name: _REACH * eps * rng.standard_normal(x.shape) for name, x in wide.items()}
        for sign in (1, -1):
            shifted = {name: np.asarray(x * (1 + sign * steps[name])) for name, x in wide.items()}
            outputs = evaluate({**inputs, **shifted})
            moved = {name: each | (outputs[name] != exact[name]) for name, each in moved.items()}
    return {name: np.asarray(each, np.float64) for name, each in moved.items()}
