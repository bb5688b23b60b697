"""A float32 sum taken one term at a time passes on any data, and a lost term does not."""

import numpy as np
import pytest

from placeops.opdefs.casekit import sum_growth, summation_growth
from placeops.testing import Sample, assert_matches
from tests.support import randn


def background(rng, n):
    return np.where(np.arange(n) < 0.7 * n, rng.uniform(0.1, 1), rng.uniform(0, 1, n))


def saturated(rng, n):
    return np.minimum(rng.normal(8, 3, n).clip(0), 6) * rng.uniform(0.1, 1)


def nearly_equal(rng, n):
    return rng.uniform(0.1, 1) * (1 + 1e-5 * rng.standard_normal(n))


def two_levels(rng, n):
    return rng.choice(rng.uniform(0.1, 1, 2), n) * (1 + 1e-5 * rng.standard_normal(n))


def below_half_an_ulp(rng, n):
    return np.concatenate([[1], rng.uniform(0, 5e-8, n - 2), [1e-3]])


def heavy_tail(rng, n):
    return np.exp(4 * rng.standard_normal(n))


KINDS = [background, saturated, nearly_equal, two_levels, below_half_an_ulp, heavy_tail]


def rows_of(kind, n, count=16):
    """The first, middle and last rows are ordinary, so that no sample of rows stands for all."""
    rng = np.random.default_rng(0)
    rows = np.array([kind(rng, n) for _ in range(count)], np.float32)
    rows[[0, count // 2, -1]] = rng.uniform(0.5, 1, (3, n))
    return rows


def forward(terms):
    return np.cumsum(terms, -1)[..., -1:]


def backward(terms):
    return forward(terms[..., ::-1])


def reduce_sum(x, total):
    return Sample.of("reduce_sum", x, axes=(1,), keep_dims=True), {"out": total(x)}


def reduce_mean(x, total):
    return Sample.of("reduce_mean", x, axes=(1,), keep_dims=True), {"out": total(x / x.shape[1])}


def cumsum(x, total):
    return Sample.of("cumsum", x, axis=1), {"out": np.cumsum(x, 1)}


def scatter_add(x, total):
    zeros, indices = np.zeros_like(x[:, :1]), np.zeros(x.shape[1], np.int64)
    return Sample.of("scatter_add", zeros, indices, x, axis=1), {"out": total(x)}


def softmax(x, total):
    x = np.log(x + np.float32(1e-30))
    powers = np.exp(x - x.max(1, keepdims=True))
    return Sample.of("softmax", x, axis=1), {"out": powers / total(powers)}


def log_softmax(x, total):
    x = np.log(x + np.float32(1e-30))
    shifted = x - x.max(1, keepdims=True)
    return Sample.of("log_softmax", x, axis=1), {"out": shifted - np.log(total(np.exp(shifted)))}


def rms_norm(x, total):
    x = np.sqrt(x)
    y = x / np.sqrt(total(x * x) / x.shape[1] + 1e-12)
    return Sample.of("rms_norm", x, epsilon=1e-12), {"y": y}


def layer_norm(x, total):
    deviations = x - total(x) / x.shape[1]
    deviations -= total(deviations) / x.shape[1]
    variance = total(deviations * deviations) / x.shape[1]
    y = deviations / np.sqrt(variance + 1e-5)
    return Sample.of("layer_norm", x, epsilon=1e-5), {"y": y, "variance": variance[:, 0]}


def cos_sim(x, total):
    x, y = np.sqrt(x), np.full_like(x, 0.3)
    cosine = total(x * y) / np.sqrt(total(x * x) * total(y * y))
    return Sample.of("cos_sim", x, y), {"out": cosine.clip(-1, 1)}


def matmul(x, total):
    y = np.full((x.shape[1], 1), 0.3, x.dtype)
    return Sample.of("matmul", x, y), {"out": total(x * y.T)}


def conv2d(x, total):
    image, weight = x.reshape(len(x), -1, 2, 2), np.full_like(x[:1], 0.3)
    out = total(x * weight)[..., None, None]
    return Sample.of("conv2d", image, weight.reshape(1, -1, 2, 2)), {"out": out}


def pool2d(x, total):
    sample = Sample.of(
        "pool2d", x.reshape(1, len(x), 4, -1), pooling_type="avg", global_pooling=True
    )
    return sample, {"out": (total(x) / x.shape[1]).reshape(1, -1, 1, 1)}


def attention(x, total):
    mask, value = np.log(x + np.float32(1e-30)), np.full_like(x[0], 0.3)
    powers = np.exp(mask - mask.max(1, keepdims=True))
    query, key = (np.zeros((1, size, 1, 1), x.dtype) for size in x.shape)
    sample = Sample.of("scaled_dot_product_attention", query, key, value.reshape(key.shape), mask)
    return sample, {"out": (total(powers * value) / total(powers)).reshape(query.shape)}


OPS = [
    *(reduce_sum, reduce_mean, cumsum, scatter_add, softmax, log_softmax, rms_norm, layer_norm),
    *(cos_sim, matmul, conv2d, pool2d, attention),
]


@pytest.mark.parametrize("length", [1500, pytest.param(100_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("op", OPS)
def test_a_sum_whose_roundings_line_up_passes(op, kind, length):
    for total in (forward, backward):
        assert_matches(*op(rows_of(kind, length), total))


@pytest.mark.parametrize("kind", [background, saturated, nearly_equal])
def test_a_lost_term_fails_among_terms_that_are_alike(kind):
    x = rows_of(kind, 1500)[1:2]
    with pytest.raises(AssertionError, match="expected"):
        assert_matches(*reduce_sum(x, lambda terms: forward(terms[:, 1:])))


def test_a_sum_that_climbs_and_then_cancels_passes():
    x = rows_of(nearly_equal, 3000)
    x[:, 2000:] *= -2
    assert_matches(*reduce_sum(x, forward))


def test_float64_drops_smaller_terms():
    x = np.append(1, np.random.default_rng(0).uniform(0, 1e-16, 1500))[None]
    assert_matches(*reduce_sum(x, forward))


@pytest.mark.parametrize("length", [64, 1500, 12_301])
@pytest.mark.parametrize("low", [-1, 0, 0.5])
def test_random_terms_keep_the_growth_of_a_random_walk(length, low):
    terms = np.random.default_rng(0).uniform(low, 1, (100, length))
    excess = sum_growth(terms, 1) / summation_growth(length)
    assert np.median(excess) < 1.01
    assert excess.mean() < 1.03


def test_one_bad_sum_loosens_no_other():
    growth = sum_growth(rows_of(nearly_equal, 1500).T, 0)
    assert growth.shape == (1, 16)
    assert growth[0, 0] < 3 < 80 < growth[0, 1]


@pytest.mark.parametrize("value", [0, np.nan, np.inf, 1e308, 5e-324, 1j])
@pytest.mark.parametrize("shape", [(0, 40), (3, 0), (3, 40), ()])
def test_the_growth_is_finite_for_any_terms(value, shape):
    terms = np.full(shape, value)
    for axis in (None, (), *range(-len(shape), 0)):
        growth = sum_growth(terms, axis)
        assert np.shape(growth) == np.zeros(shape).sum(axis, keepdims=True).shape
        assert np.isfinite(growth).all()


def test_a_jump_in_one_input_does_not_hide_the_terms_of_a_sum():
    x, terms = np.float32([5]), np.float32([1000, 0.2, -999.9])
    sample = Sample.of("maximum_grad", x, np.float32([1, 2, 3]), x.repeat(3), terms)
    y_grad = np.zeros(3, np.float32)
    assert_matches(sample, {"x_grad": terms.cumsum()[-1:], "y_grad": y_grad})
    with pytest.raises(AssertionError, match="x_grad"):
        assert_matches(sample, {"x_grad": terms[::2].cumsum()[-1:], "y_grad": y_grad})


@pytest.mark.parametrize("seed", range(12))
def test_attention_whose_long_scores_are_added_one_by_one(seed):
    """As cuBLAS adds them. The repeated values line their roundings up."""
    query, key = (np.tile(randn(1, n, 1, 4, seed=n + seed), 500) for n in (5, 3))
    sample = Sample.of("scaled_dot_product_attention", query, key, value := randn(1, 3, 1, 4))
    terms = query[0] * np.float32(2000**-0.5) * key[0, :, 0]
    scores = np.cumsum(terms, -1)[..., -1]
    weights = np.exp(scores - scores.max(1, keepdims=True))
    out = weights / weights.sum(1, keepdims=True) @ value[0, :, 0]
    assert_matches(sample, {"out": out[None, :, None]})


def test_an_eigenvalue_beside_one_that_overflows_keeps_its_limit():
    sample = Sample.of("eigvalsh", np.full((4, 4), 1e308), is_test=True)
    assert_matches(
        sample, {"eigenvalues": np.array([-4e292, 0, 4e292, np.inf]), "eigenvectors": None}
    )
    with pytest.raises(AssertionError):
        assert_matches(
            sample, {"eigenvalues": np.array([-1e296, 0, 0, np.inf]), "eigenvectors": None}
        )
