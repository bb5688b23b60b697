import itertools

import numpy as np


def views_of(x):
    """Arrays of x's shape that are transposed, padded, stepped, reversed or broadcast."""
    for perm in itertools.permutations(range(x.ndim)):
        yield x.transpose(perm).copy().transpose(np.argsort(perm))
    yield np.asfortranarray(x)[:, ::-1, ::-1]
    for axis, size in enumerate(x.shape):
        before, doubled = (slice(None),) * axis, np.concatenate([x, x], axis)
        for taken in (slice(size), slice(None, None, 2), slice(size, 0, -1)):
            yield doubled[(*before, taken)]
        yield np.broadcast_to(x[(*before, slice(1))], x.shape)
