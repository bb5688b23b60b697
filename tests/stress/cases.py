"""Draws a numbered property case from the registry: a kernel, and a call that may be spoiled."""

import math
from dataclasses import dataclass, replace

import numpy as np

import placeops
from placeops.opdefs.casekit import normal, one_of
from placeops.registry import Case, rounded
from placeops.registry.ops import grad_op_of
from placeops.testing import Sample
from placeops.testing.cases.fuzz import random_case
from placeops.testing.samples import build_sample, gradient_sample
from tests.support import OPS

from . import spoil

_USUAL_ELEMENTS, _MOST_ELEMENTS = 1500, 200_000


@dataclass
class Draw:
    sample: Sample
    variant: str
    change: str = ""
    """What was done to a valid call."""
    culprit: str = ""
    must_refuse: bool = False
    consistent: bool = True
    """False if a grad op's saved tensors may no longer come from one forward call."""
    repeats: bool = False
    """Whether some inputs repeat along an axis, so that they can be broadcast."""


def pick_kernel(place, rng):
    """Fused ops have the more intricate kernels, and get six times the cases."""
    ops = [placeops.get_op(name) for name in placeops.list_ops()]
    ops += 5 * [op for op in ops if op.name in OPS]
    while True:
        op = one_of(rng, *ops)
        if kernels := placeops.list_kernels(op.name, place):
            return op, one_of(rng, *kernels)


def forward_call(op, dtype, rng, most_elements=_USUAL_ELEMENTS):
    """A valid call of the op or, for a grad op, of its forward op."""
    while True:
        seed = int(rng.integers(2**31))
        case = random_case(op, dtype, 0, seed)
        sample = build_sample(op.forward or op, Case("stress", "hard", case.arguments), dtype, seed)
        if max((array.size for array in sample.inputs.values()), default=0) <= most_elements:
            return sample


def call_of(op, forward, rng):
    """`forward` itself or, for a grad op, the call that follows it."""
    if op.forward is None:
        return forward
    op = grad_op_of(forward.op)
    cotangents = {
        f"{name}_grad": rounded(normal(*meta.shape)(rng, meta.dtype), meta.dtype)
        for name, meta in forward.infer().items()
        if meta and f"{name}_grad" in op.input_names
    }
    return gradient_sample(op, forward, cotangents)


def _repeated(array, rng):
    if array.size == 0 or array.ndim == 0 or rng.random() < 0.3:
        return array
    return np.broadcast_to(array.take([0], rng.integers(array.ndim)), array.shape).copy()


def _has_gradient_call(op, forward):
    try:
        metas = forward.infer()
        if any(meta and math.prod(meta.shape) > _MOST_ELEMENTS for meta in metas.values()):
            return False
        forward.exact()
    except placeops.PlaceopsError:
        return False
    return all(metas[name] for name in op.input_names if name in metas)


def draw(place, rng):
    op, kernel = pick_kernel(place, rng)
    most = _MOST_ELEMENTS if rng.random() < 0.03 else _USUAL_ELEMENTS
    forward = forward_call(op, kernel.dtype, rng, most)
    repeats = rng.random() < 0.12
    if repeats:
        inputs = {name: _repeated(array, rng) for name, array in forward.inputs.items()}
        forward = replace(forward, inputs=inputs)
    if rng.random() < 0.55 or not forward.inputs:
        return Draw(call_of(op, forward, rng), kernel.name, repeats=repeats)

    change = one_of(rng, *spoil.MAY_STAY_VALID, *spoil.MUST_BE_REFUSED)
    must_refuse = change in spoil.MUST_BE_REFUSED
    if op.forward and not must_refuse:
        changed, culprit = change(forward, rng)
        if _has_gradient_call(op, changed):
            return Draw(call_of(op, changed, rng), kernel.name, change.__name__, culprit)
    sample, culprit = change(call_of(op, forward, rng), rng)
    return Draw(sample, kernel.name, change.__name__, culprit, must_refuse, op.forward is None)
