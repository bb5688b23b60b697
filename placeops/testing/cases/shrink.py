"""Cuts a failing call down to a small one that fails the same check."""

import functools
from collections.abc import Callable

from ..samples import Sample, gradient_sample
from .bisection import cropped, shorten_axes
from .resize import Lengths, Resizer


def shrink(sample: Sample, still_fails: Callable[[Sample], bool]) -> Sample:
    resizer = Resizer(sample.origin or sample)

    def try_cut(lengths: Lengths, from_end: bool) -> bool:
        nonlocal sample
        try:
            smaller = _cut(sample, resizer, lengths, from_end)
            fails = still_fails(smaller)
        except Exception:  # the reference does not take it
            return False
        sample = smaller if fails else sample
        return fails

    shorten_axes({link: link.size for link in resizer.links}, resizer.elements, try_cut)
    return sample


def _cut(sample: Sample, resizer: Resizer, lengths: Lengths, from_end: bool) -> Sample:
    """The sample cropped. A grad op's is rebuilt from its forward call, so saved outputs fit."""
    crop = functools.partial(cropped, from_end=from_end)
    forward = resizer.resized(sample.origin or sample, lengths, crop)
    if sample.origin is None:
        return forward
    cotangents = {
        f"{name}_grad": crop(sample.inputs[f"{name}_grad"], meta.shape)
        for name, meta in forward.infer().items()
        if meta is not None and f"{name}_grad" in sample.inputs
    }
    return gradient_sample(sample.op, forward, cotangents)
