"""The tuned products against the NumPy references in float64, at the sizes where paths change."""

import gc
import itertools
import os
import subprocess
import sys

import numpy as np
import pytest

import placeops
from placeops import capture, run_op
from placeops.kernels.cpu import constants

EPS = np.finfo(np.float32).eps


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def wide(x):
    return x if x is None or x.dtype == bool else x.astype(np.float64)


def assert_sound(op, *inputs, **attrs):
    """Each sum is within a few roundings of the sum of its terms' sizes."""
    found = run_op(op, *inputs, variant="tuned" if op == "matmul" else "default", **attrs)
    exact = run_op(op, *map(wide, inputs), **attrs)
    attrs.pop("activation", None)
    scale = run_op(op, *(x if x is None else abs(wide(x)) for x in inputs), **attrs)
    np.testing.assert_array_less(abs(found - exact), 8 * EPS * scale + 1e-30)
    return found


def test_every_size_of_tile():
    for height, columns in itertools.product(range(1, 14), (1, 15, 16, 17, 40, 64, 65, 127)):
        x, y = normal(height, 19), normal(19, columns)
        assert_sound("fused_gemm_epilogue", x, y, normal(columns), normal(height, columns))


@pytest.mark.parametrize("transpose_x", [False, True])
@pytest.mark.parametrize("transpose_y", [False, True])
@pytest.mark.parametrize(
    ("x", "y"),
    [
        ((7, 1300), (1300, 333)),
        ((3, 1, 70, 45), (2, 45, 130)),
        ((5, 41, 600), (600, 70)),
        ((1, 1000), (1000, 1)),
        ((301, 3), (4, 3, 5)),
    ],
)
def test_matmul(x, y, transpose_x, transpose_y):
    x, y = normal(*x), normal(*y)
    x, y = (a.mT.copy() if flag else a for a, flag in ((x, transpose_x), (y, transpose_y)))
    assert_sound("matmul", x, y, transpose_x=transpose_x, transpose_y=transpose_y)


def test_mul_takes_a_tall_transposed_operand_in_bands():
    assert_sound("mul", normal(70, 1000).T, normal(500, 70).T)


@pytest.mark.parametrize("batch", [1, 3])
def test_a_pointwise_convolution_with_its_channels_first(batch):
    assert_sound("conv2d", normal(batch, 20, 7, 9), normal(33, 20, 1, 1))


@pytest.mark.parametrize("activation", ["relu", "relu6", "hardswish", "silu", "gelu"])
def test_the_activation_comes_once_after_all_blocks_of_terms(activation):
    inputs = normal(13, 1300) / 8, normal(1300, 70), normal(70), normal(13, 70)
    assert_sound("fused_gemm_epilogue", *inputs, activation=activation)


CONVOLUTIONS = {
    "pointwise": ((2, 9, 11, 24), (72, 24, 1, 1), {}),
    "strided": ((1, 23, 19, 3), (20, 3, 7, 7), {"strides": (2, 2), "paddings": (3, 3)}),
    "dilated": ((2, 12, 13, 5), (7, 5, 3, 2), {"dilations": (2, 3), "paddings": (0, 4, 1, 2)}),
    "deep": ((1, 4, 5, 300), (70, 300, 3, 3), {"paddings": (1, 1)}),
    "grouped": ((2, 8, 7, 12), (18, 4, 3, 3), {"groups": 3, "paddings": (1, 1)}),
    "multiplied": ((1, 8, 7, 6), (12, 1, 3, 3), {"groups": 6}),
    "winograd": ((2, 13, 15, 64), (80, 64, 3, 3), {"paddings": (1, 1)}),
    "winograd unpadded": ((1, 30, 22, 80), (16, 80, 3, 3), {"paddings": (0, 1, 1, 0)}),
}


def convolution(x, w, **attrs):
    x, w, attrs = normal(*x), normal(*w), attrs | {"data_format": "NHWC"}
    out = placeops.infer_shape("conv2d", x, w, **attrs)
    return (x, w, normal(len(w)), normal(*out.shape, seed=1)), attrs


@pytest.mark.parametrize("activation", ["relu6", "hardswish"])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(name, activation):
    x, w, attrs = CONVOLUTIONS[name]
    inputs, attrs = convolution(x, w, **attrs)
    assert_sound("fused_conv2d_add_act", *inputs, activation=activation, **attrs)


@pytest.mark.parametrize(
    ("kernel", "stride", "dilation", "padding"),
    [(3, 1, 1, 1), (3, 2, 1, 1), (5, 2, 1, 2), (2, 3, 1, 0), (3, 2, 3, 7), (7, 3, 1, 3)],
)
def test_depthwise(kernel, stride, dilation, padding):
    window = {"strides": (stride, stride), "dilations": (dilation,) * 2, "paddings": (padding,) * 2}
    for channels, width in ((5, 3), (16, 10), (40, 13)):
        shapes = (2, 6, width, channels), (channels, 1, kernel, kernel)
        inputs, attrs = convolution(*shapes, groups=channels, **window)
        assert_sound("fused_conv2d_add_act", *inputs, activation="relu", **attrs)


@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
@pytest.mark.parametrize("name", [*CONVOLUTIONS, 1, 2, 3])
def test_convolution_gradient(name, data_format):
    depthwise = {"groups": 21, "strides": (name, name), "paddings": (1, 2)}
    x, w, attrs = CONVOLUTIONS.get(name, ((2, 8, 150, 21), (21, 1, 3, 4), depthwise))
    (x, w, _, grad), attrs = convolution(x, w, **attrs)
    if data_format == "NCHW":
        x, grad = (each.transpose(0, 3, 1, 2) for each in (x, grad))
    attrs["data_format"] = data_format
    found = run_op("conv2d_grad", x, w, grad, variant="tuned", **attrs)
    exact = run_op("conv2d_grad", *map(wide, (x, w, grad)), **attrs)
    scales = run_op("conv2d_grad", *(abs(wide(each)) for each in (x, w, grad)), **attrs)
    for own, right, scale in zip(found, exact, scales, strict=True):
        np.testing.assert_array_less(abs(own - right), 8 * EPS * scale + 1e-30)


@pytest.mark.parametrize("spike", ["pixel", "tap"])
def test_one_large_value_does_not_spoil_its_neighbours_in_a_winograd_tile(spike):
    x, w = normal(1, 14, 14, 64), normal(16, 64, 3, 3)
    if spike == "pixel":
        x[0, 4, 4, 0], w[:, 0, 0, 0] = 1e7, 0
    else:
        x[0, 4, 4, 0], w[:, 0, 0, 0] = 0, 1e7
    found = run_op("conv2d", x, w, paddings=(1, 1), data_format="NHWC")[0, 5, 5]
    terms = wide(x)[0, 4:7, 4:7].transpose(2, 0, 1) * w  # in which the large value meets the zero
    assert (abs(found - terms.sum((1, 2, 3))) < 8 * EPS * abs(terms).sum((1, 2, 3))).all()


@pytest.mark.parametrize("bad", [np.inf, np.nan])
@pytest.mark.parametrize("where", [0, 1])
@pytest.mark.parametrize("groups", [1, 64])
def test_values_that_are_not_finite_reach_just_the_outputs_that_they_should(bad, where, groups):
    inputs = [normal(1, 14, 14, 64), normal(64, 64 // groups, 3, 3)]
    inputs[where][0, 0, 0, 2] = bad
    attrs = {"paddings": (1, 1), "data_format": "NHWC", "groups": groups}
    exact = run_op("conv2d", *map(wide, inputs), **attrs)
    np.testing.assert_allclose(run_op("conv2d", *inputs, **attrs), exact, atol=1e-3)


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_depthwise_tap_that_is_not_finite_counts_in_any_line_of_the_padding(bad):
    x, w = normal(1, 2, 5, 20), normal(20, 1, 3, 3)
    w[1, 0, 0, 1] = w[2, 0, 1, 0] = w[17, 0, 2, 2] = bad
    attrs = {"paddings": (6, 1), "dilations": (2, 1), "data_format": "NHWC", "groups": 20}
    exact = run_op("conv2d", wide(x), wide(w), **attrs)
    np.testing.assert_allclose(run_op("conv2d", x, w, **attrs), exact, atol=1e-5)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("mask", [None, (2, 1, 1, -1), (4, 1), (-2, -1), "bool"])
@pytest.mark.parametrize(
    ("queries", "keys", "dim", "value_dim"), [(7, 5, 3, 70), (300, 530, 40, 9), (1, 531, 40, 70)]
)
def test_attention(queries, keys, dim, value_dim, mask, is_causal):
    q, k, v = normal(2, queries, 4, dim), normal(2, keys, 2, dim), normal(2, keys, 2, value_dim)
    if mask == "bool":
        mask = normal(queries, keys) > -0.5
    elif mask == (4, 1):
        mask = normal(4, queries, 1)
    elif mask:
        mask = normal(*({-1: keys, -2: queries}.get(size, size) for size in mask))
    op = "scaled_dot_product_attention"
    exact = run_op(op, *map(wide, (q, k, v, mask)), is_causal=is_causal)
    found = run_op(op, q, k, v, mask, is_causal=is_causal, variant="default")
    np.testing.assert_allclose(found, exact, atol=32 * EPS)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan, 1e30])
@pytest.mark.parametrize("where", range(4))
def test_one_query_meets_extreme_values_as_the_first_of_two_does(where, bad, is_causal):
    for spoiled in (np.s_[0, 0], np.s_[0, -1], np.s_[...]):
        inputs = [normal(1, 1, 2, 8), normal(1, 300, 1, 8), normal(1, 300, 1, 5), normal(1, 300)]
        inputs[where][spoiled] = bad
        one, two = (
            run_op("scaled_dot_product_attention", q, *inputs[1:], is_causal=is_causal)[:, :1]
            for q in (inputs[0], inputs[0].repeat(2, 1))
        )
        np.testing.assert_allclose(one, two, rtol=32 * EPS, atol=32 * EPS)


def test_attention_with_very_wide_heads():
    """Each score is a long sum of equal terms, which one chain would round the same way."""
    q, k = np.full((1, 1, 1, 2500), 0.3, np.float32), np.full((1, 2, 1, 2500), 0.3, np.float32)
    k[0, 1] = np.arange(2500) == 0
    k[0, 1, 0, 0] = 750
    v = np.float32([1, 0]).reshape(1, 2, 1, 1)
    found = run_op("scaled_dot_product_attention", q, k, v)
    exact = run_op("scaled_dot_product_attention", *map(wide, (q, k, v)))
    np.testing.assert_allclose(found, exact, rtol=8 * 4.5 * EPS)  # both scores are 4.5


@pytest.mark.parametrize("name", ["pointwise", "deep", "winograd"])
def test_threads_and_packed_weights_change_no_bit(name, threads):
    x, w, attrs = CONVOLUTIONS[name]
    (x, *others), attrs = convolution((8, *x[1:]), w, **attrs)
    threads(1)
    alone = run_op("fused_conv2d_add_act", x, *others, **attrs)
    threads(5)
    replay = capture(lambda x: run_op("fused_conv2d_add_act", x, *others, **attrs))
    for _ in range(4):
        np.testing.assert_array_equal(replay(x), alone)


def test_packed_weights_go_with_their_program():
    w, before = normal(300, 70), set(constants._derived)
    replay = capture(lambda x: run_op("matmul", x, w))
    replay(normal(4, 300))
    (own,) = set(constants._derived) - before

    def copies():
        return [id(x) for x in constants._derived[own].values() if isinstance(x, np.ndarray)]

    assert not copies()  # which would delay the first result
    replay(normal(4, 300))
    (packed,) = copies()
    for rows in (4, 9, 1, 70):
        replay(normal(rows, 300))
        assert copies() == [packed]
    del replay
    gc.collect()
    assert own not in constants._derived


def test_an_argument_is_never_taken_for_a_constant():
    replay, x, w = capture(lambda x, w: run_op("matmul", x, w)), normal(4, 30), normal(30, 20)
    for _ in range(4):
        w += 1
        np.testing.assert_array_equal(replay(x, w), run_op("matmul", x, w))


@pytest.mark.slow
def test_with_the_narrow_panels_of_other_cpus():
    """A baseline x86-64 or ARM CPU has no masked moves either."""
    command = [sys.executable, "-m", "pytest", __file__, "-q", "-m", "not slow"]
    env = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    run = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout[-3000:]
