"""Each rule of the passes: what it makes, that the result stays, and what it must leave alone."""

# ruff: noqa: E501 - the tables read best with a case to a line
import math

import numpy as np
import pytest

from placeops import capture, run_op
from tests.program.fusion_checks import (
    ATTENTION,
    CONV,
    GEMM,
    assert_same_on,
    batch_norm,
    conv,
    fitted,
    fitted_with_symbols,
    linear,
    names,
    op,
)
from tests.support import randn

ROWS, IMAGES = randn(2, 5, 8), randn(2, 4, 6, 5)
COLUMNS, CHANNELS = randn(8), randn(4, 1, 1)
ROOT = math.sqrt(2 / math.pi)


def mean(x, axis=-1):
    return x.mean(axis, keepdims=True)


def normalized(x, axis=-1, epsilon=1e-5):
    return x / (mean(x * x, axis) + epsilon).sqrt()


def softmax(x, axis=-1, other_axis=None):
    powers = (x - x.max(axis, keepdims=True)).exp()
    return powers / powers.sum(axis if other_axis is None else other_axis, keepdims=True)


def layer_norm(x):
    return op("layer_norm", x, COLUMNS, COLUMNS[::-1], begin_norm_axis=-1)


def grouped(x, scale=1):
    """group_norm, as torch exports it."""
    affine = np.full(2, scale, "f"), np.zeros(2, "f")
    return op("instance_norm", x.reshape(x.shape[0], 2, -1), *affine).reshape(x.shape)


def squeeze_excite(x):
    means = op("pool2d", x, kernel_size=[1, 1], pooling_type="avg", adaptive=True)
    hidden = op("relu", conv(means, 2, 1) + randn(2, 1, 1))
    return x * op("hardsigmoid", conv(hidden, 4, 1) + CHANNELS)


def both(make, *readers):
    """A function that returns what each reader makes of one value."""
    return lambda x: [reader(y) for y in [make(x)] for reader in readers]


def nhwc(*ops):
    return ["transpose", *ops, "transpose"]


# fmt: off
FUSED = {
    "silu": (ROWS, lambda x: x * op("sigmoid", x), ["silu"]),
    "silu as a quotient": (ROWS, lambda x: x / (1 + (-x).exp()), ["silu"]),
    "gelu": (ROWS, lambda x: x * ((x / 2**0.5).erf() + 1) * 0.5, ["gelu"]),
    "gelu regrouped": (ROWS, lambda x: (1 + (x * 0.5**0.5).erf()) * (x / 2), ["gelu"]),
    "tanh gelu": (ROWS, lambda x: 0.5 * x * (1 + (ROOT * (x + 0.044715 * x**3)).tanh()), ["gelu"]),
    "tanh gelu factored": (ROWS, lambda x: 0.5 * x * (1 + (x * ROOT * (1 + 0.044715 * x * x)).tanh()), ["gelu"]),
    "hardswish": (ROWS * 3, lambda x: x * op("clip", x + 3, min=0, max=6) / 6, ["hardswish"]),
    "hardswish by hardsigmoid": (ROWS * 3, lambda x: x * op("hardsigmoid", x, slope=0.1666667), ["hardswish"]),
    "softmax": (ROWS, softmax, ["softmax"]),
    "inner softmax": (ROWS, lambda x: softmax(x, 1), ["softmax"]),
    "layer_norm": (ROWS, lambda x: normalized(x - mean(x), epsilon=0.3) * COLUMNS + randn(1, 8), ["layer_norm"]),
    "layer_norm of two axes": (ROWS, lambda x: normalized(x - mean(x, (1, 2)), (1, 2)) * randn(5, 8), ["layer_norm"]),
    "rms_norm": (ROWS, lambda x: COLUMNS * (x * op("rsqrt", mean(x**2) + 0.1)), ["rms_norm"]),
    "rms_norm has no bias": (ROWS, lambda x: normalized(x) + COLUMNS, ["rms_norm", "add"]),
    "a scale after a bias": (ROWS, lambda x: (normalized(x - mean(x)) + COLUMNS) * COLUMNS, ["layer_norm", "multiply"]),
    "a scale for each row": (ROWS, lambda x: normalized(x) * randn(5, 1), ["rms_norm", "multiply"]),
    "group_norm": (IMAGES, lambda x: grouped(x) * CHANNELS + CHANNELS[::-1], ["group_norm"]),
    "group_norm and silu": (IMAGES, lambda x: (y := grouped(x) * CHANNELS) * op("sigmoid", y), ["group_norm_silu"]),
    "add and layer_norm": (ROWS, lambda x: layer_norm(x + x.sin()), ["sin", "skip_layernorm"]),
    "a sum that is read later": (ROWS, lambda x: layer_norm(y := x + x.sin()) * y, ["sin", "skip_layernorm", "multiply"]),
    "a sum that is returned": (ROWS, both(lambda x: x + x.sin(), layer_norm, lambda y: y), ["sin", "skip_layernorm"]),
    "linear": (ROWS, lambda x: COLUMNS + linear(x), [GEMM]),
    "linear, residual and gelu": (ROWS, lambda x: op("gelu", linear(x) + COLUMNS + x, approximate=True), [GEMM]),
    "residual before bias": (ROWS, lambda x: op("silu", x + linear(x) + COLUMNS + randn(8, seed=1)), [GEMM]),
    "linear on flat rows": (ROWS, lambda x: op("relu", (linear(x.reshape(-1, x.shape[2])) + COLUMNS).reshape(x.shape) + x), [GEMM]),
    "transposed weight": (ROWS, lambda x: x @ x.constant(randn(3, 8)).T + randn(3), [GEMM]),
    "scaled linear": (ROWS, lambda x: ((linear(x) + COLUMNS) * COLUMNS - 1) / 3, [GEMM]),
    "scaled transposed weight": (ROWS, lambda x: x.matmul(randn(8, 8), transpose_y=True) * COLUMNS + 1, [GEMM]),
    "linear and batch_norm": (ROWS[0], lambda x: batch_norm(linear(x)), [GEMM]),
    "two products": (ROWS, lambda x: linear(x) + linear(x, seed=1), ["matmul", GEMM]),
    "a bias for each row": (ROWS, lambda x: op("relu", linear(x) + COLUMNS + randn(5, 1)), [GEMM, "add", "relu"]),
    "one activation": (ROWS, lambda x: op("relu", linear(x)) + x, [GEMM, "add"]),
    "batch_norm": (IMAGES, lambda x: batch_norm(conv(x) + CHANNELS, epsilon=0.2), nhwc(CONV)),
    "residual block": (IMAGES, lambda x: op("relu", batch_norm(conv(op("relu", batch_norm(conv(x))), seed=1)) + x), nhwc(CONV, CONV)),
    "depthwise and clip": (IMAGES * 4, lambda x: op("clip", batch_norm(conv(x, groups=4)), min=0, max=6), nhwc(CONV)),
    "relu6 as ONNX has it": (IMAGES * 4, lambda x: conv(x).maximum(0).minimum(6), nhwc(CONV)),
    "a relu that is read": (IMAGES * 4, both(lambda x: linear(x).maximum(0), lambda y: y.minimum(6), lambda y: y), [GEMM, "minimum"]),
    "hardswish as ONNX has it": (ROWS * 3, lambda x: x * (x + 3).maximum(0).minimum(6) / 6, ["hardswish"]),
    "strided and hardswish": (IMAGES, lambda x: op("hardswish", conv(x, 3, strides=[2, 1])), nhwc(CONV)),
    "squeeze and excite": (IMAGES, lambda x: conv(squeeze_excite(conv(x))), nhwc("conv2d", "pool2d", CONV, CONV, "hardsigmoid", "multiply", "conv2d")),
    "concat and upsample": (IMAGES, lambda x: conv(op("nearest_interp", op("concat", [conv(x), conv(x, 3)], axis=1), scale=[2, 2])), nhwc("conv2d", "conv2d", "concat", "nearest_interp", "conv2d")),
    "pad and slice": (IMAGES, lambda x: conv(op("pad", conv(x), paddings=[0, 0, 1, 0, 2, 0, 0, 3])[:, 1:, ::2]), nhwc("conv2d", "pad", "slice", "conv2d")),
    "instance_norm": (IMAGES, lambda x: conv(op("instance_norm", conv(x), randn(4))), nhwc("conv2d", "group_norm", "conv2d")),
    "batch_norm before conv": (IMAGES, lambda x: conv(batch_norm(conv(x).sin())), nhwc("conv2d", "sin", "subtract", "multiply", "add", "conv2d")),
    "channel shuffle": (IMAGES, lambda x: conv(conv(x, 6).reshape(-1, 2, 3, *x.shape[2:]).transpose(0, 2, 1, 3, 4).reshape(-1, 6, *x.shape[2:])), nhwc("conv2d", "transpose", "conv2d")),
    "pixel shuffle": (IMAGES, lambda x: conv(conv(x, 8).reshape(-1, 2, 2, 2, *x.shape[2:]).transpose(0, 1, 4, 2, 5, 3).reshape(-1, 2, 2 * x.shape[2], 2 * x.shape[3])), nhwc("conv2d", "transpose", "conv2d")),
    "a mean over pixels": (IMAGES, lambda x: conv(x).mean((2, 3)), ["transpose", "conv2d", "reduce_mean"]),
    "pixels as tokens": (IMAGES, lambda x: conv(x).reshape(x.shape[0], 4, -1).mT.sin(), ["transpose", "conv2d", "sin"]),
    "channels that were last": (IMAGES, lambda x: conv(x.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1), ["conv2d"]),
    "transposes cancel": (ROWS, lambda x: x.sin().transpose(1, 2, 0).transpose(2, 0, 1), ["sin"]),
    "transposes merge": (IMAGES, lambda x: x.transpose(0, 2, 1, 3).reshape(-1, x.shape[1], x.shape[3]).mT, ["transpose"]),
    "a transpose of ones": (ROWS[:1], lambda x: x.sin().transpose(1, 0, 2), ["sin"]),
    "a transpose into matmul": (ROWS, lambda x: x.mT @ x, ["matmul"]),
    "a broadcast operand": (ROWS, lambda x: x.sin() * x.max(1, keepdims=True).broadcast_to(x.shape), ["sin", "reduce_max", "multiply"]),
    "a broadcast bias": (ROWS, lambda x: linear(x) + x.constant(COLUMNS).broadcast_to(x.shape), [GEMM]),
    "a broadcast comes last": (ROWS, lambda x: x.max(1, keepdims=True).broadcast_to(x.shape).sin() * 2, ["reduce_max", "sin", "multiply", "expand"]),
    "constants": (ROWS, lambda x: x * (x.constant(COLUMNS).exp() + 1).sqrt(), ["multiply"]),
}
NEAR_MISSES = {
    "silu of another": (ROWS, lambda x: x * op("sigmoid", 1.702 * x), "silu"),
    "gelu with a rough root": (ROWS, lambda x: 0.5 * x * (1 + (x / 1.4142).erf()), "gelu"),
    "gelu with another cubic": (ROWS, lambda x: 0.5 * x * (1 + (ROOT * (x + 0.04 * x**3)).tanh()), "gelu"),
    "gelu whose gate is read": (ROWS, lambda x: [0.5 * x * (y := 1 + (x / 2**0.5).erf()), y], "gelu"),
    "hardswish with another slope": (ROWS, lambda x: x * op("hardsigmoid", x, slope=0.2), "hardswish"),
    "softmax over two axes": (ROWS, lambda x: softmax(x, 1, 2), "softmax"),
    "a norm of an inner axis": (ROWS, lambda x: normalized(x, 1), "rms_norm"),
    "a mean of another axis": (ROWS, lambda x: normalized(x - mean(x, 1)), "layer_norm"),
    "epsilon outside the root": (ROWS, lambda x: x / (mean(x * x).sqrt() + 0.1), "rms_norm"),
    "a negative epsilon": (ROWS, lambda x: normalized(x, epsilon=-0.01), "rms_norm"),
    "a scale for each group": (IMAGES, lambda x: grouped(x, 2), "group_norm"),
    "a group_norm that is read": (IMAGES, both(grouped, lambda y: op("silu", y), lambda y: y), "group_norm_silu"),
    "a broadcast sum": (ROWS, lambda x: layer_norm(x + x[:1]), "skip_layernorm"),
    "a sum that is read earlier": (ROWS, lambda x: (y := x + x.sin()).cos() * layer_norm(y), "skip_layernorm"),
    "statistics that are read": (ROWS, lambda x: list(run_op("layer_norm", x + x.sin())), "skip_layernorm"),
    "a product that is read": (ROWS, both(linear, lambda y: op("relu", y), lambda y: y.sin()), GEMM),
    "a product added to itself": (ROWS, lambda x: (y := linear(x)) + y, GEMM),
    "a batched weight": (ROWS, lambda x: x @ randn(2, 8, 8) + COLUMNS, GEMM),
    "a term that widens the product": (ROWS, lambda x: linear(x[:1]) + x, GEMM),
    "another clip": (IMAGES, lambda x: op("clip", conv(x), min=0, max=1), CONV),
    "a bias for each column": (IMAGES[:, :, :, :4], lambda x: conv(x) + randn(4), CONV),
    "a training batch_norm": (IMAGES, lambda x: batch_norm(conv(x), is_test=False, use_global_stats=False), CONV),
    "a convolution that is read": (IMAGES, both(conv, batch_norm, lambda y: y), CONV),
    "a pinned call": (ROWS, lambda x: op("gelu", linear(x), variant="reference"), GEMM),
}
# fmt: on


@pytest.mark.parametrize("case", FUSED)
def test_what_is_fused(case):
    x, function, expected = FUSED[case]
    assert names(fitted(function, x)) == expected


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_near_misses(case):
    x, function, absent = NEAR_MISSES[case]
    assert absent not in names(fitted(function, np.ascontiguousarray(x)))


@pytest.mark.parametrize("case", FUSED)
def test_a_symbolic_batch_is_fused_alike(case):
    x, function, expected = FUSED[case]
    axis = int(len(x) == 1)
    pattern = [(*x.shape[:axis], "n", *x.shape[axis + 1 :])]
    assert names(fitted_with_symbols(function, pattern, x, others=[{"n": 4}])) == expected


@pytest.mark.parametrize("case", FUSED)
def test_so_is_every_size_that_no_weight_fixes(case):
    x, function, expected = FUSED[case]
    pattern = [[1 if size == 1 else f"s{axis}" for axis, size in enumerate(x.shape)]]
    assert names(fitted_with_symbols(function, pattern, x)) == expected


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_near_misses_with_a_symbolic_batch(case):
    x, function, absent = NEAR_MISSES[case]
    assert absent not in names(fitted_with_symbols(function, [("n", *x.shape[1:])], x))


@pytest.mark.slow
@pytest.mark.parametrize("case", FUSED)
def test_each_rule_with_a_place_s_own_kernels(place, case):
    assert_same_on(place, FUSED[case][1], FUSED[case][0])


@pytest.mark.parametrize("scale", [0, 1e-30, 1e30, math.inf, math.nan])
def test_a_scale_that_would_take_weights_out_of_range(scale):
    weight, scales = randn(8, 8) * 1e-15, np.float32([scale, *[1] * 7])
    fitted(lambda x: ((x @ weight) * scales)[..., 0], ROWS * 1e15)
    fitted(lambda x: ((x @ (1 / weight)) * scales)[..., 0], ROWS * 1e-15)


def test_a_lone_batch_norm_keeps_its_digits_under_a_large_mean():
    mean, variance = np.full(4, 1e6, "f"), np.full(4, 0.7, "f")
    program = fitted(lambda x: op("batch_norm", x, mean, variance, is_test=True), IMAGES + 1e6)
    assert names(program) == ["subtract", "multiply"]


def test_16_bit_weights_are_not_scaled():
    program = fitted(lambda x: linear(x) * 1e-4, ROWS.astype("float16"), tolerance=0)
    assert names(program) == ["matmul", "multiply"]


def test_a_shared_weight_is_not_held_twice():
    weight = randn(8, 8)
    assert names(fitted(lambda x: ((x @ weight) * 2) @ weight, ROWS)).count("multiply") == 1


def test_a_small_constant_is_not_blown_up():
    program = fitted(lambda x: x * (x.constant(randn(99, 1)) + randn(99)), randn(99, 99))
    assert max(x.size for x in program.constants.values()) == 99


# Attention

TOKENS = randn(2, 5, 12)
SEEN = np.array([[1, 1, 0, 1, 0], [0, 0, 0, 0, 0]], bool).reshape(2, 1, 1, 5)
"""No query of the second sequence sees any key."""
CAUSAL, LOWEST = np.tri(5, dtype=bool), float(np.finfo("f").min)


def heads(x, width=4):
    return x.reshape(*x.shape[:2], -1, width).transpose(0, 2, 1, 3)


def attention_in(program):
    (call,) = (x for x in program.instructions if x.op.name == ATTENTION)
    return call


def attention(x, masked=lambda scores: scores, *, guard=False, axis=-1):
    q, k, v = map(heads, (x, x.sin(), x.cos()))
    weights = op("softmax", masked(q @ k.mT / 2), axis=axis)
    if guard:
        weights = x.constant(0).where(op("isnan", weights), weights)
    return (weights @ v).transpose(0, 2, 1, 3).reshape(x.shape)


def bias(mask, fill):
    return np.where(mask, 0, fill).astype("f")


# fmt: off
MASKS = {
    "-inf": (bias(SEEN, -math.inf), lambda scores, mask: scores + mask),
    "lowest": (bias(SEEN, LOWEST), lambda scores, mask: mask + scores),
    "relative": (randn(3, 5, 5), lambda scores, mask: scores + mask),
    "padding": (SEEN.astype("int64"), lambda scores, mask: scores + (1 - mask.astype("float32")) * LOWEST),
    "two paddings overflow": (SEEN.astype("int64"), lambda scores, mask: scores + ((y := (1 - mask.astype("float32")) * LOWEST) + y.mT)),
    "where -inf": (SEEN, lambda scores, mask: scores.where(mask, -math.inf)),
    "masked_fill -inf": (~SEEN, lambda scores, mask: scores.constant(-math.inf).where(mask, scores)),
}
# fmt: on


def masked_attention(kind, guard, is_constant):
    mask, masked = MASKS[kind]

    def function(x, given):
        given = x.constant(mask) if is_constant else given
        return attention(x, lambda scores: masked(scores, given), guard=guard)

    return function, TOKENS, mask


@pytest.mark.parametrize("is_constant", [False, True], ids=["input", "constant"])
@pytest.mark.parametrize("guard", [False, True], ids=["bare", "guarded"])
@pytest.mark.parametrize("kind", MASKS)
def test_attention_keeps_the_rows_that_see_no_key(kind, guard, is_constant):
    program = fitted(*masked_attention(kind, guard, is_constant))
    found = names(program)
    assert ATTENTION in found
    assert not {"softmax", "matmul"} & set(found)
    transposed = (x.inputs[0] for x in program.instructions if x.op.name == "transpose")
    assert all(program.metas[x].shape[-1] == 1 for x in transposed)  # a flag for each query
    if MASKS[kind][0].dtype != bool and not guard:  # a bias needs no pass over the result
        assert found[-1] == ATTENTION


def test_a_weight_that_is_split_is_folded_and_a_cropped_mask_is_still_known():
    weight, triangle = randn(128, 3 * 256), np.tri(400, dtype=bool)

    def function(x):
        q, k, v = (x @ x.constant(weight)[:, start : start + 256] for start in (0, 256, 512))
        mask = x.recorder.lift(triangle)[:200, :200]
        return op("softmax", (q @ k.mT).where(mask, -math.inf)) @ v

    program = fitted(function, randn(1, 200, 128) / 16)
    assert "slice" not in names(program)
    assert [x.attrs["is_causal"] for x in program.instructions if x.op.name == ATTENTION] == [True]


def test_layers_share_a_mended_bias():
    def function(x, mask):
        return attention(attention(x, lambda scores: scores + mask), lambda scores: scores + mask)

    found = names(fitted(function, TOKENS, MASKS["-inf"][0]))
    assert (found.count(ATTENTION), found.count("reduce_max")) == (2, 1)


@pytest.mark.parametrize("kind", MASKS)
@pytest.mark.places("cpu")
@pytest.mark.slow
def test_those_rows_with_the_tuned_kernel(place, kind):
    for guard in (False, True):
        assert_same_on(place, *masked_attention(kind, guard, is_constant=False))


@pytest.mark.parametrize(
    ("masked", "is_causal"),
    [
        (lambda scores: scores, False),
        (lambda scores: scores + np.zeros(5, "f"), False),
        (lambda scores: scores.where(CAUSAL, -math.inf), True),
        (lambda scores: scores.constant(-math.inf).where(~CAUSAL, scores), True),
    ],
)
def test_a_plain_or_causal_mask_is_dropped(masked, is_causal):
    program = fitted(lambda x: attention(x, masked), TOKENS)
    assert names(program) == ["sin", "cos", ATTENTION]
    (call,) = (x for x in program.instructions if x.op.name == ATTENTION)
    assert (call.inputs[3], call.attrs["is_causal"]) == (None, is_causal)


@pytest.mark.parametrize(
    "mask", [CAUSAL.T, np.tri(5, k=1, dtype=bool), np.tri(5, k=-1, dtype=bool)]
)
def test_another_triangle_is_not_causal(mask):
    program = fitted(lambda x: attention(x, lambda scores: scores.where(mask, -math.inf)), TOKENS)
    assert [x.attrs["is_causal"] for x in program.instructions if x.op.name == ATTENTION] == [False]


@pytest.mark.parametrize("heads_first", [False, True])
def test_attention_on_three_axes(heads_first):
    def function(x):
        q, k, v = (y.transpose(1, 0, 2) if heads_first else y for y in (x, x.sin(), x.cos()))
        y = op("softmax", (q * 0.3) @ k.mT + randn(len(q), 1, q.shape[1])) @ v
        return y.transpose(1, 0, 2) if heads_first else y

    assert names(fitted(function, TOKENS)) == ["sin", "cos", ATTENTION]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: attention(x, axis=2),
        lambda x: attention(x, lambda scores: scores.tanh()),
        lambda x: attention(x, lambda scores: scores.where(CAUSAL, -3)),
        lambda x: attention(x, lambda scores: scores.where(SEEN, LOWEST)),
        lambda x: attention(x, lambda scores: scores.constant(LOWEST).where(~SEEN, scores)),
        lambda x: [(weights := op("softmax", x @ x.mT)) @ x, weights],
        lambda x: op("softmax", x @ x[:1].mT) @ x[:1],
    ],
    ids=[
        "over queries",
        "capped",
        "a mild fill",
        "where lowest",
        "masked_fill lowest",
        "weights returned",
        "shared keys",
    ],
)
def test_near_misses_of_attention(function):
    assert ATTENTION not in names(fitted(function, TOKENS))


def test_a_fused_op_needs_a_kernel_that_is_more_than_a_reference():
    x = TOKENS.astype("float64")
    assert ATTENTION not in names(capture(attention).program_on("cpu", x))


@pytest.mark.parametrize("guard", [False, True], ids=["bare", "guarded"])
@pytest.mark.parametrize("kind", [kind for kind in MASKS if kind != "relative"])
def test_a_length_that_equals_the_number_of_heads_changes_nothing(kind, guard):
    function, x, mask = masked_attention(kind, guard, is_constant=False)
    pattern, others = [("b", "n", 12), ("b", 1, 1, "n")], [{"b": 3, "n": 4}, {"n": 12}]
    program = fitted_with_symbols(function, pattern, x[:, :3], mask[..., :3], others=others)
    assert names(program) == names(fitted(function, x, mask))


def positions(scores, start=0):
    length = scores.shape[-1]
    return scores.recorder.call("arange", (), {"start": start, "end": start + length}, {})


def ones(scores, dtype="bool"):
    return scores.constant(np.ones((), dtype)).full(1, scores.shape[-2:])


def cropped(scores, array, start=0):
    end = start + scores.shape[-1]
    return scores.constant(array[None, None])[:, :, start:end][..., : scores.shape[-1]]


# fmt: off
TRIANGLES = {
    "tril": (lambda s: op("tril", ones(s)), True),
    "not triu": (lambda s: op("logical_not", op("triu", ones(s), diagonal=1)), True),
    "triu == 0": (lambda s: op("triu", ones(s, "f"), diagonal=1) == 0, True),
    "tril for each head": (lambda s: op("tril", ones(s, "f")).astype(bool)[None].broadcast_to(s.shape), True),
    "columns <= rows": (lambda s: positions(s) <= positions(s)[:, None], True),
    "rows >= columns": (lambda s: positions(s)[:, None] >= positions(s)[None], True),
    "greater_equal": (lambda s: op("greater_equal", positions(s)[:, None], positions(s)), True),
    "not rows < columns": (lambda s: ~(positions(s)[:, None] < positions(s)), True),
    "columns < rows + 1": (lambda s: positions(s) < (positions(s) + 1)[:, None], True),
    "a crop": (lambda s: cropped(s, np.tri(200, dtype=bool)), True),
    "a crop != 0": (lambda s: ~(cropped(s, np.tri(200, dtype="f")) == 0), True),
    "a wider tril": (lambda s: op("tril", ones(s), diagonal=1), False),
    "triu": (lambda s: op("triu", ones(s)), False),
    "a transposed tril": (lambda s: op("tril", ones(s)).mT, False),
    "columns < rows": (lambda s: positions(s) < positions(s)[:, None], False),
    "rows <= columns": (lambda s: positions(s)[:, None] <= positions(s), False),
    "later rows": (lambda s: positions(s) < positions(s, 2)[:, None], False),
    "the diagonal": (lambda s: positions(s) == positions(s)[:, None], False),
    "the first row for all": (lambda s: op("tril", ones(s))[:1], False),
    "a later crop": (lambda s: cropped(s, np.tri(200, dtype=bool), 1), False),
    "a crop of a window": (lambda s: cropped(s, np.tri(200, dtype=bool) & ~np.tri(200, k=-7, dtype=bool)), False),
}
# fmt: on


@pytest.mark.parametrize("case", TRIANGLES)
def test_a_triangle_that_is_built_from_sizes(case):
    make, is_causal = TRIANGLES[case]

    def function(x):
        return attention(x, lambda scores: scores.where(make(scores), -math.inf))

    program = fitted_with_symbols(function, [("b", "n", 12)], TOKENS, others=[{"n": 9}])
    assert attention_in(program).attrs["is_causal"] == is_causal
    assert (names(program) == ["sin", "cos", ATTENTION]) == is_causal


def test_a_causal_bias_is_known_to_hide_no_row():
    def function(x):
        return attention(x, lambda s: s + op("triu", s.full(-math.inf, s.shape[2:]), diagonal=1))

    program = fitted_with_symbols(function, [("b", "n", 12)], TOKENS, others=[{"n": 9}])
    assert names(program) == ["sin", "cos", "full_like", "triu", ATTENTION]


def repeated(x, axis=2, count=6):
    """Llama's repeat_kv. With axis 1, the whole list of heads is repeated instead."""
    shape = [*x.shape[:axis], count // x.shape[1], *x.shape[axis:]]
    wide = op("unsqueeze", x, axis=[axis]).broadcast_to(shape)
    return wide.reshape(x.shape[0], count, *x.shape[2:])


@pytest.mark.parametrize("form", ["bare", "guarded", "the op"])
@pytest.mark.parametrize(
    ("shared", "axes", "kept"), [(2, (2, 2), 2), (1, (2, 2), 1), (2, (1, 1), 6), (2, (2, 1), 6)]
)
def test_attention_shares_heads_and_broadcasts_its_mask(form, shared, axes, kept):
    def function(x, mask):
        q, few = heads(x, 2), x[..., : 2 * shared]
        k, v = map(repeated, (heads(few.sin(), 2), heads(few.cos(), 2)), axes)
        mask = mask.broadcast_to((*q.shape[:3], q.shape[2]))
        if form == "the op":
            return op(ATTENTION, *(y.transpose(0, 2, 1, 3) for y in (q, k, v)), mask)
        weights = op("softmax", q @ k.mT + mask)
        guarded = x.constant(0).where(op("isnan", weights), weights)
        return (weights if form == "bare" else guarded) @ v

    inputs, pattern = (TOKENS, MASKS["-inf"][0]), [("b", "n", 12), ("b", 1, 1, "n")]
    symbolic = fitted_with_symbols(function, pattern, *inputs, others=[{"b": 3, "n": 6}])
    for program in (fitted(function, *inputs), symbolic):
        _, k, v, mask = program.metas_of(attention_in(program).inputs)
        assert (k.shape[2], v.shape[2], mask.shape[1:3]) == (kept, kept, (1, 1))
