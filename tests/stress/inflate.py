"""Calls of every kernel on broadcast inputs that take no memory, and are far beyond any machine."""

import itertools

import numpy as np

import placeops
from placeops import InvalidArgumentError, NotFoundError, OutOfMemoryError, run_op
from placeops.testing.samples import build_sample, cases_for

_FAR_BEYOND = 2**42


def _inflations(sample):
    """Each size in turn made huge, wherever it occurs; also with another size made 0."""
    sizes = sorted({size for array in sample.inputs.values() for size in array.shape} - {0})
    for huge, none in itertools.permutations([*sizes, None], 2):
        if huge is None:
            continue
        changes = {huge: _FAR_BEYOND, none: 0}
        try:
            yield {
                name: np.broadcast_to(
                    np.zeros((), x.dtype), [changes.get(size, size) for size in x.shape]
                )
                for name, x in sample.inputs.items()
            }
        except ValueError:  # not even NumPy can describe it
            continue


def check_inflated_calls(place):
    """Each must end in a result or a PlaceopsError. Returns how many ran out of memory."""
    refused = 0
    for kernel in placeops.list_kernels(device=place):
        if kernel.dtype not in ("float16", "float32"):
            continue
        op = placeops.get_op(kernel.op)
        sample = build_sample(op, next(cases_for(op, kernel.dtype)), kernel.dtype)
        for inputs in _inflations(sample):
            try:
                run_op(sample.op, **inputs, **sample.attrs, place=place, variant=kernel.name)
                placeops.synchronize(place)
            except OutOfMemoryError:
                refused += 1
            except (InvalidArgumentError, NotFoundError):
                pass
    return refused
