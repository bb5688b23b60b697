"""Cuts a failing call down to a small one that shows the same fault."""

import functools
import math
import re
from collections.abc import Callable
from dataclasses import replace

from ..oracle.oracle import Oracle
from ..reports.report import Result
from ..runners.isolation import HUNG
from ..samples import Sample, gradient_sample
from ..trials.verdict import Verdict
from .bisection import cropped, shorten_axes
from .resize import Lengths, Resizer

_LEAST_COST = 2**16
"""The least cost of a trial, in elements. Even a small one runs the reference many times."""
_SMALLER, _LARGER = 32, 1024
"""How far an error may change and still be the same fault. Many grow as a row gets shorter."""


def is_same_fault(first: Verdict, other: Verdict) -> bool:
    if first.result.check != other.result.check:
        return False
    if first.result.check == "crash":  # by its signal, which may come at any step
        return first.result.lines[0].split(": ")[-1] == other.result.lines[0].split(": ")[-1]
    if first.worst is None or other.worst is None:  # then by its words, without the numbers
        one, two = (re.sub(r"[\d,]+", "0", x.result.lines[0]) for x in (first, other))
        return one == two
    if first.worst.output != other.worst.output:
        return False
    if math.inf in (first.worst.error, other.worst.error):
        return first.worst.error == other.worst.error
    pairs = (first.worst.error, other.worst.error), (first.worst.ratio, other.worst.ratio)
    return any(old / _SMALLER <= new <= old * _LARGER for old, new in pairs)


def shrink(
    oracle: Oracle,
    first: Verdict,
    judge: Callable[[Oracle], Verdict],
    resizer: Resizer,
    lengths: Lengths,
) -> tuple[Oracle, Result]:
    """The smallest call that fails as this one did, and its result.

    `lengths` are those that the resizer gave the call.
    """
    result, lengths = first.result, {link: lengths.get(link, link.size) for link in resizer.links}
    is_costly = HUNG in result.message

    def try_cut(shorter: Lengths, from_end: bool) -> bool:
        nonlocal oracle, result, lengths, is_costly
        if is_costly:
            return False
        try:
            smaller = replace(
                oracle, sample=_cut(oracle.sample, resizer, lengths, shorter, from_end)
            )
        except Exception:  # the reference does not take it
            return False
        if not is_same_fault(first, verdict := judge(smaller)):
            is_costly = verdict.result.check == "crash"  # each may take a new process, or a timeout
            return False
        oracle, result, lengths = smaller, verdict.result, shorter
        return True

    shorten_axes(lengths, lambda each: max(resizer.elements(each), _LEAST_COST), try_cut)
    return oracle, result


def with_inputs(result: Result, original: Oracle, shrunk: tuple[Oracle, Result]) -> Result:
    """The original failure, with a line on its inputs, and what it shrank to."""
    lines = [f"inputs: {original}"]
    if shrunk[0] is not original:
        said = shrunk[1].lines[:2]
        lines += [f"shrunk to: {shrunk[0]}", *(f"  {x}" for x in said if x not in result.lines[1:])]
    return replace(result, message="\n  ".join([result.message, *lines]))


def _cut(
    sample: Sample, resizer: Resizer, before: Lengths, lengths: Lengths, from_end: bool
) -> Sample:
    """The sample cropped. A grad op's is rebuilt from its forward call, so saved outputs fit."""
    crop = functools.partial(cropped, from_end=from_end)
    forward = resizer.resized(sample.origin or sample, lengths, crop, before)
    if sample.origin is None:
        return forward.canonical()
    cotangents = {
        f"{name}_grad": crop(sample.inputs[f"{name}_grad"], meta.shape)
        for name, meta in forward.infer().items()
        if meta is not None and f"{name}_grad" in sample.inputs
    }
    return gradient_sample(sample.op, forward, cotangents)
