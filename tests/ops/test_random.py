"""uniform and gaussian: their bits, their bounds and their distributions."""

import math

import numpy as np
import pytest

from placeops import InvalidArgumentError, capture, run_op, to_numpy
from tests.loops.conftest import device  # noqa: F401

SEED, KEY, SHAPE = -(2**40) - 5, np.int32([3, -1]), (3, 37)


def draw(op="uniform", key=None, shape=SHAPE, **attrs):
    return to_numpy(run_op(op, key, shape=shape, **attrs))


@pytest.mark.peers
@pytest.mark.parametrize("key", [None, KEY])
def test_the_bits_are_those_of_jaxs_threefry(peer, key):
    threefry = peer("jax.extend.random").threefry_2x32
    (added, stream), count = (0, 0) if key is None else key.tolist(), math.prod(SHAPE)
    words = np.array([(SEED >> 32) + added, SEED]).astype(np.uint32)
    counters = np.array([np.full(count, stream), np.arange(count)]).astype(np.uint32)
    a, b = np.array(threefry(words, counters), np.uint64).reshape(2, *SHAPE)
    options = {"min": 0, "max": 1, "seed": SEED}
    np.testing.assert_array_equal(draw(key=key, **options) * 2**24, a >> 8)
    found = draw(key=key, dtype="float64", **options)
    np.testing.assert_array_equal(found * 2**53, (a >> 8 << 29) + (b >> 3))


@pytest.mark.parametrize(
    "device",
    [
        pytest.param("npu", marks=pytest.mark.thorough),
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("c", "cl", "emulated_cuda")),
        "gpu",
    ],
    indirect=True,
)
def test_every_device_draws_the_same_bits(device, edge):  # noqa: F811
    options = {"key": KEY, "min": -0.3, "max": 1.7, "seed": SEED}
    np.testing.assert_array_equal(draw(place=device, **options), draw(**options), strict=True)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_rounding_does_not_reach_the_upper_bound(dtype):
    step = {"float16": 2**-10, "bfloat16": 2**-7, "float32": 2**-23}[dtype]
    assert set(draw(min=1, max=1 + 2 * step, dtype=dtype).ravel().tolist()) == {1, 1 + step}


def test_bounds_that_are_far_apart_or_equal():
    wide = draw(min=-3e38, max=3e38)
    assert -3e38 <= wide.min() < -1e38 < 1e38 < wide.max() < 3e38
    assert (draw(min=2, max=2) == 2).all()
    assert draw(shape=()).shape == ()


def test_gaussian_passes_kolmogorov_and_smirnovs_test():
    x = draw("gaussian", shape=(200, 500), mean=3, std=2).astype(float).ravel() - 3
    levels = (1 + np.vectorize(math.erf)(np.sort(x) / 8**0.5)) / 2
    assert abs(levels - np.linspace(0, 1, x.size)).max() * x.size**0.5 < 1.63  # at 1%
    assert abs(np.corrcoef(x[1:], x[:-1])[0, 1]) * x.size**0.5 < 3


def test_one_program_draws_anew_for_each_key_and_size():
    traces = []

    @capture
    def noise(key, like):
        traces.append(like.shape)
        return run_op("uniform", key, shape=like.shape)

    drawn = [noise(np.int32([0, k]), np.empty((3, 5 + k))) for k in range(6)]
    assert len(traces) <= 2
    assert len({x[0, 0] for x in drawn}) == 6
    np.testing.assert_array_equal(drawn[5], draw(key=np.int32(5), shape=(3, 10)))


@pytest.mark.parametrize(
    ("attrs", "words"),
    [
        ({"min": 2, "max": 1}, "not be above"),
        ({"max": 1e5, "dtype": "float16"}, "cannot hold"),
        ({"shape": (2**16, 2**15)}, "fewer than"),
    ],
)
def test_refusals(attrs, words):
    with pytest.raises(InvalidArgumentError, match=words):
        draw(**attrs)
