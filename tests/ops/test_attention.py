"""scaled_dot_product_attention where a bias hides keys, which cpu's tuned kernel then skips."""

import numpy as np
import pytest

from placeops import run_op, to_numpy
from tests.support import randn

ATTENTION, LOWEST = "scaled_dot_product_attention", np.finfo("f").min
LENGTH = 300  # two blocks of keys


def formula(query, key, value, bias):
    q, k, v = (x[0, :, 0].astype(float) for x in (query, key, value))
    with np.errstate(all="ignore"):
        scores = (q @ k.T / 2 + bias).astype("f").astype(float)
        powers = np.exp(scores - scores.max(1, keepdims=True))
        return (powers / powers.sum(1, keepdims=True) @ v)[None, :, None]


@pytest.mark.parametrize("fill", [-np.inf, LOWEST, -1e30])
@pytest.mark.parametrize(
    ("tensor", "position", "special"),
    [
        (0, 0, 1),
        *((tensor, 290, special) for tensor in (1, 2) for special in (np.nan, np.inf)),
        (1, 290, 1e33),
        (1, 0, -1e33),
        (0, 3, 1e33),
    ],
)
def test_a_hidden_key_counts_where_the_formula_says_so(fill, tensor, position, special):
    inputs = [randn(1, LENGTH, 1, 4, seed=k) for k in range(3)]
    inputs[tensor][0, position, 0, 1] = special
    bias = np.where(np.tri(LENGTH, dtype=bool), randn(LENGTH), fill).astype("f")
    np.testing.assert_allclose(run_op(ATTENTION, *inputs, bias), formula(*inputs, bias), atol=1e-5)


@pytest.mark.parametrize("shown", [slice(0), slice(17), slice(256), slice(260, 270), slice(9, 280)])
def test_padding_on_either_side(shown):
    inputs = [randn(1, LENGTH, 1, 4, seed=k) for k in range(3)]
    bias = np.full(LENGTH, LOWEST)
    bias[shown] = 0
    np.testing.assert_allclose(run_op(ATTENTION, *inputs, bias), formula(*inputs, bias), atol=1e-5)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("is_bool", [False, True])
@pytest.mark.places("cpu", "npu")
def test_only_a_mask_gives_zeros(place, is_bool, is_causal):
    query, key = np.full((1, 2, 1, 1), -np.inf, "f"), np.ones((1, 2, 1, 1), "f")
    seen = np.array([[False, is_causal], [True, False]])
    mask = seen if is_bool else np.where(seen, 0, -np.inf).astype("f")
    for variant in [None, "composite", *["reference"] * (place == "cpu")]:
        options = {"is_causal": is_causal, "place": place, "variant": variant}
        out = to_numpy(run_op(ATTENTION, query, key, key, mask, **options))
        np.testing.assert_array_equal(out.ravel(), [0, np.nan])
