"""One call of every op that has a gradient, and of every grad op, for tests that repeat them."""

import placeops
from placeops.testing import assert_matches
from placeops.testing.samples import build_sample


def layer_ops():
    ops = map(placeops.get_op, placeops.list_ops())
    return [op for op in ops if op.gradient or op.forward]


def samples(seed):
    """Every seed gives the same shapes, and so shares its plans with the others."""
    return [build_sample(op, op.cases[0], "float32", seed) for op in layer_ops()]


def check_all(place, seed):
    """Returns how many ops were right."""
    calls = samples(seed)
    for sample in calls:
        assert_matches(sample, sample.run(place=place))
    return len(calls)
