"""How far `rtol` and `atol` under a composite may move its results: interval arithmetic.

A table's error is a function of its input, so errors may line up in a sum, and only the worst case
is safe. Each value gets a radius, which no sound device can leave.
"""

import contextlib
import itertools
from collections.abc import Iterable

import numpy as np

from placeops.registry import Array, Trait, is_inexact
from placeops.registry.internal import HOST, Inferred, composite_of, select

from .limits import finite_or
from .unfolding import Arrays, Unfolded, evaluate

_MONOTONIC = ("concat", "gather", "reduce_max", "reduce_mean", "reduce_sum", "scatter_add")
_PRODUCTS = ("matmul", "widening_matmul")
_MAX_CORNER_INPUTS, _TRIALS, _HEADROOM = 4, 12, 8


def radii(unfolded: Unfolded, given: Arrays) -> Arrays:
    """The radius of each output that has one. `given` has those of the inputs."""
    found = {unfolded.inputs[name]: x for name, x in given.items()}
    for leaf, inputs, outputs in unfolded.nodes:
        centres, results = (
            {name: unfolded.values[x] for name, x in each.items()} for each in (inputs, outputs)
        )
        unsure = {
            name: found[x]
            for name, x in inputs.items()
            if x in found and name not in leaf.call.op.shape_only
        }
        carried = _carried(leaf.call, centres, unsure, results) if unsure else {}
        rtol, atol = leaf.tolerance.rtol or 0, leaf.tolerance.atol or 0
        for name, x in outputs.items():
            radius = carried.get(name, 0)
            if rtol or atol:
                radius = (
                    radius * (1 + rtol) + rtol * finite_or(np.abs(1.0 * results[name]), 0) + atol
                )
            if np.any(radius):
                found[x] = np.broadcast_to(radius, results[name].shape)
    return {name: found[x] for name, x in unfolded.outputs.items() if x in found}


def _carried(call: Inferred, centres: Arrays, unsure: Arrays, results: Arrays) -> Arrays:
    """The radii of a call's results, from those of its `unsure` inputs."""
    op = call.op.generic or call.op
    name = op.name if op.builtin else ""

    def furthest(corners: Iterable[Iterable[Array]]) -> Arrays:
        found = dict.fromkeys(results, np.zeros(()))
        for signs in corners:
            pairs = zip(unsure.items(), signs, strict=False)
            moved = {key: _moved(centres[key], sign * radius) for (key, radius), sign in pairs}
            with contextlib.suppress(Exception):  # the corner is outside the op's domain
                for key, x in evaluate(call, centres | moved).items():
                    found[key] = np.fmax(found[key], np.abs(1.0 * x - results[key]))
        return found

    if name == "equal":  # which may hold inside the intervals, and at none of their corners
        room = sum(unsure.values())
        return {"out": 1.0 * ((room > 0) & (np.abs(1.0 * centres["x"] - centres["y"]) <= room))}
    if name in _PRODUCTS and is_inexact(call.dtype):  # |x| dy + dx (|y| + dy)
        x, y = (finite_or(np.abs(centres[key]), 0) for key in "xy")
        terms = {"x": (unsure.get("x"), y + unsure.get("y", 0)), "y": (x, unsure.get("y"))}
        products = (evaluate(call, dict(zip("xy", terms[k], strict=True)))["out"] for k in unsure)
        return {"out": finite_or(np.asarray(sum(products)), np.inf)}
    if name in _MONOTONIC or Trait.VIEW in op.traits:
        return furthest(map(itertools.repeat, (-1, 1)))
    if Trait.ELEMENTWISE in op.traits and len(unsure) <= _MAX_CORNER_INPUTS:
        return furthest(itertools.product((-1, 1), repeat=len(unsure)))
    if composite_of(call.op, call.dtype.name) and select(call, HOST.device, "composite").kernel:
        # The device's own kernel computes what the op's composite does.
        inner = Unfolded(call, centres, HOST, "composite")
        if all(node.leaf.call.op is not call.op for node in inner.nodes):
            return radii(inner, unsure)
    # Nothing is known of this op, so its worst corner is estimated from a few.
    rng = np.random.default_rng(0)
    drawn = ([rng.choice((-1, 1), x.shape) for x in unsure.values()] for _ in range(_TRIALS))
    corners = itertools.chain(map(itertools.repeat, (-1, 1)), drawn)
    return {key: _HEADROOM * x for key, x in furthest(corners).items()}


def _moved(centre: Array, step: Array) -> Array:
    if centre.dtype == bool:
        return np.where(step == 0, centre, step > 0)
    if not is_inexact(centre.dtype):
        return centre + np.trunc(finite_or(step, 0)).astype(centre.dtype)
    return centre + step
