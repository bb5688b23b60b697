"""Checks of attention and its gradient on each of their paths. They need no pytest."""

import numpy as np

import placeops
from placeops import capture, run_op, to_numpy, value_and_grad
from placeops.registry import as_dtype, is_half
from placeops.testing import Sample, assert_matches
from tests.support import randn

from .tiles import small_tiles

OP = "scaled_dot_product_attention"
# Batch, queries, keys, heads, kv_heads, dim and value_dim.
BLOCKS = [
    (2, 19, 19, 4, 4, 8, 16),
    (2, 21, 30, 6, 2, 8, 8),
    (3, 30, 11, 3, 1, 5, 3),
    (1, 9, 17, 2, 2, 1, 1),
]
DECODES = [
    (2, 1, 300, 2, 2, 32, 32),
    (1, 1, 77, 9, 3, 24, 64),
    (2, 1, 5, 8, 1, 8, 8),
]


def inputs_of(sizes, dtype):
    batch, queries, keys, heads, kv_heads, dim, value_dim = sizes
    shapes = (queries, heads, dim), (keys, kv_heads, dim), (keys, kv_heads, value_dim)
    return [randn(batch, *shape, dtype=dtype, seed=k) for k, shape in enumerate(shapes)]


def masks_of(sizes, dtype):
    """Each hides some keys, and all keys from some queries."""
    batch, queries, keys, heads, *_ = sizes
    shown = randn(batch, heads, queries, keys) > -0.5
    shown[0, 0, 0] = False
    bias = np.where(shown, randn(*shown.shape, seed=1), -np.inf).astype(as_dtype(dtype))
    return [None, shown, bias, bias[:, :1, :1], bias[0, 0, :, :1]]


def checked(op, place, *inputs, **attrs):
    sample = Sample.of(op, *inputs, **attrs)
    assert_matches(sample, sample.run(place=place), rounds_intermediates=is_half(sample.dtype))


def both_ways(place, query, key, value, mask=None, **attrs):
    checked(OP, place, query, key, value, mask, **attrs)
    out_grad = randn(*query.shape[:3], value.shape[3], dtype=query.dtype, seed=4)
    checked(f"{OP}_grad", place, query, key, value, mask, out_grad, **attrs)


def blocks_of_every_size(place, dtypes=("float16",)):
    """From one query of one head at a time to several samples."""
    for dtype in dtypes:
        for tile_bytes in (2**10, 2**14, 2**20):
            with small_tiles(place, tile_bytes):
                for k, sizes in enumerate(BLOCKS):
                    for n, mask in enumerate(masks_of(sizes, dtype)):
                        both_ways(place, *inputs_of(sizes, dtype), mask, is_causal=(k + n) % 2 == 0)


def one_query_against_a_cache(place, dtypes=("float16",)):
    for dtype in dtypes:
        for sizes in DECODES:
            for mask in masks_of(sizes, dtype)[:2]:
                checked(OP, place, *inputs_of(sizes, dtype), mask, scale=0.3)
        query, key, value = inputs_of(DECODES[0], dtype)
        query[0, 0, 0], key[0, :, 0] = -np.inf, 1  # scores of -inf that no mask made
        value[1, 290, 1, 3] = np.nan
        checked(OP, place, query, key, value, np.arange(300) < 200)


def rows_longer_than_the_registers(place, dtypes=("float16",)):
    for dtype in dtypes:
        for keys in (7000, 70_000):
            query, key, value = inputs_of((1, 2, keys, 1, 1, 8, 8), dtype)
            both_ways(place, query, key, value, np.arange(keys) > 2000)


def weights_below_the_normal_numbers_of_float16(place):
    query, key, value = inputs_of((1, 2, 298_000, 1, 1, 8, 8), "float16")
    out = run_op(OP, 0 * query, key, np.ones_like(value), place=place)
    np.testing.assert_allclose(to_numpy(out), 1, rtol=1e-3)


def a_skipped_value_that_is_not_finite_gives_nan(place):
    query, key, value = inputs_of(BLOCKS[1], "float16")
    value[0, 20, 1, 2], value[1, 29, 0, 0] = np.inf, np.nan
    with small_tiles(place, 2**20):
        checked(OP, place, query, key, value, is_causal=True)


def gradients_outside_the_range_of_float16_scores(place):
    """The gradient of a score is below 1e-7 in the first call, and above 1e5 in the second."""
    query, key, value = inputs_of((1, 16, 64, 1, 1, 8, 8), "float16")
    for of_key, of_value in ((2**10, 2**-10), (2**-10, 2**11)):
        inputs = query / of_key, key * of_key, value * of_value, None
        checked(f"{OP}_grad", place, *inputs, randn(*query.shape, dtype="float16") * of_value)


def products_that_overflow_before_they_are_scaled(place):
    query, key, value = inputs_of((1, 2, 3, 1, 1, 64, 8), "float32")
    query[:], key[:] = 2.0**61, 2.0**61
    key[0, 1] = 0
    for queries in (query, query[:, :1]):
        out = to_numpy(run_op(OP, queries, key, value, place=place))
        np.testing.assert_allclose(out[0, 0], (value[0, 0] + value[0, 2]) / 2, rtol=1e-6)


def only_the_wanted_gradients(place):
    inputs = [*inputs_of(BLOCKS[1], "float16"), randn(21, 30, dtype="float16")]
    out, pullback = placeops.vjp(OP, *inputs, is_causal=True, place=place)
    every = pullback(placeops.to_place(np.ones(out.shape, "float16"), place))
    for k, expected in enumerate(every):
        step = value_and_grad(lambda *xs: run_op(OP, *xs, is_causal=True).sum(), wrt=k)
        _, found = capture(step, place=place)(*inputs)
        np.testing.assert_array_equal(to_numpy(found), to_numpy(expected))


def attention_in_the_other_dtypes(place):
    for check in PATHS:
        check(place, ["bfloat16", "float32", "float64"])


def attention_of_a_language_model(place):
    for dtype in ("bfloat16", "float16"):
        both_ways(place, *inputs_of((2, 1100, 1100, 4, 2, 128, 128), dtype), is_causal=True)
        checked(OP, place, *inputs_of((2, 1, 30_000, 32, 8, 128, 128), dtype))


PATHS = [blocks_of_every_size, one_query_against_a_cache, rows_longer_than_the_registers]
ANYWHERE = [
    *PATHS,
    weights_below_the_normal_numbers_of_float16,
    a_skipped_value_that_is_not_finite_gives_nan,
    gradients_outside_the_range_of_float16_scores,
    products_that_overflow_before_they_are_scaled,
    only_the_wanted_gradients,
]
ON_A_GPU = [attention_in_the_other_dtypes, attention_of_a_language_model]
