"""One call of every op that has fused kernels, and of its grad op, for tests that repeat them."""

import placeops
from placeops.testing import assert_matches
from placeops.testing.samples import build_sample
from tests.support import OPS


def layer_ops():
    return [placeops.get_op(name) for name in OPS if name != "embedding"]


def samples(seed):
    """Every seed gives the same shapes, and so shares its plans with the others."""
    return [build_sample(op, op.cases[0], "float32", seed) for op in layer_ops()]


def check_all(place, seed):
    """Returns how many ops were right."""
    calls = samples(seed)
    for sample in calls:
        assert_matches(sample, sample.run(place=place))
    return len(calls)
