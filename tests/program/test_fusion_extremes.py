"""The passes keep a Program's meaning where inputs and constants are NaN, infinite, huge or tiny.

Seeded graphs are run with the passes and without, and compared with their float64 evaluation.
"""

# ruff: noqa: E501 - a step of a graph is one line
import math
import random
from types import SimpleNamespace

import numpy as np
import pytest

from placeops import capture, to_numpy
from tests.program.fusion_checks import ATTENTION, CONV, GEMM, names, op, without_numba

INF, NAN, F32 = math.inf, math.nan, np.finfo("f")
LOWEST = float(F32.min)
SPECIALS = [NAN, INF, -INF, INF, -INF, 0, 0, 3e38, -3e38, 1e30, -1e30, 1e20, 1e-20, 1e-30, 2e-38, 1e-42]  # fmt: skip
SHAPE = 2, 4, 3, 3
ROOT = math.sqrt(2 / math.pi)


def extreme(rng, *shape):
    """Normal numbers, often with a few special ones among them, or all far from 1."""
    values = np.array([rng.gauss(0, 1) for _ in range(math.prod(shape))])
    values *= rng.choice([1] * 14 + [1e-30, 1e-36, 1e-12, 1e20, 1e30, 1e38])
    for _ in range(rng.choice([0, 0, 0, 1, 2]) if values.size < 32 else rng.choice([0, 1, 3, 6])):
        values[rng.randrange(values.size)] = rng.choice(SPECIALS)
    return values.clip(LOWEST, -LOWEST, where=np.isfinite(values), out=values).astype("f").reshape(shape)  # fmt: skip


def activation(g, y):
    name, attrs, pieces = g.pick([
        ("silu", {}, lambda: y * op("sigmoid", y)),
        ("silu", {}, lambda: y / (1 + (-y).exp())),
        ("gelu", {}, lambda: y * ((y / 2**0.5).erf() + 1) * 0.5),
        ("gelu", {"approximate": True}, lambda: 0.5 * y * (1 + (ROOT * (y + 0.044715 * y * y * y)).tanh())),
        ("hardswish", {}, lambda: y * op("relu6", y + 3) / 6),
        ("relu", {}, lambda: y.maximum(0)),
        ("relu6", {}, lambda: y.maximum(0).minimum(6)),
    ])  # fmt: skip
    return op(name, y, **attrs) if g.is_exact else pieces()  # at -inf, the limit is the exact value


def row_norm(g, y):
    axes, epsilon = g.pick([3, (2, 3)]), g.pick([1e-6, 1e-6, 1e-30, 0, 1e30])
    y = g.pick([y, y - y.mean(axes, keepdims=True)])
    square = (y * y).mean(axes, keepdims=True) + epsilon
    y = g.pick([y / square.sqrt(), y * op("rsqrt", square)])
    row = SHAPE[3:] if axes == 3 else SHAPE[2:]
    return g.pick([y, y * g.term(*row), y * g.term(*row) + g.term(*row)])


def group_norm(g, y):
    y = op("instance_norm", y.reshape(2, 2, -1)).reshape(SHAPE)
    y = g.pick([y, y * g.term(4, 1, 1), y * g.term(4, 1, 1) + g.term(4, 1, 1)])
    return g.pick([y, op("silu", y)])


def skip_layernorm(g, y):
    return op("layer_norm", y + g.term(*SHAPE), g.term(3), g.term(3), begin_norm_axis=3)


def softmax(g, y):
    axis = g.pick([1, 3])
    powers = (y - y.max(axis, keepdims=True)).exp()
    return powers / powers.sum(axis, keepdims=True)


def attention(g, q):
    k, v = g.term(*SHAPE), g.term(*SHAPE)
    scale = g.pick([0.5, 0.5, 1, 8, 1e-20, 1e20])
    scores = g.pick([q @ k.mT * scale, (q * scale) @ k.mT, (q * scale**0.5) @ (k * scale**0.5).mT])
    seen = g.pick([np.tri(3, dtype=bool), np.reshape([g.pick([True, False]) for _ in range(6)], (2, 1, 1, 3))])  # fmt: skip
    fill = g.pick([-INF, -INF, LOWEST, -1e30])
    flags = g.given(seen.astype("int32") * g.pick([1, 1, -1]) - g.pick([0, 0, 1]))
    scores = g.pick([
        scores,
        scores + g.given(np.where(seen, 0, fill).astype("f")),
        scores + g.term(3, 3),
        scores + (1 - flags.astype("float32")) * LOWEST,
        scores.where(g.given(seen), fill),
        scores.constant(fill).where(g.given(~seen), scores),
    ])  # fmt: skip
    weights = op("softmax", scores)
    return g.pick([weights, weights.constant(0).where(op("isnan", weights), weights)]) @ v


def batch_norm(g, y):
    mean, variance, scale, bias = (g.array(4) for _ in range(4))
    return op("batch_norm", y, mean, abs(variance), scale, bias, is_test=True, epsilon=g.pick([1e-5, 0]))  # fmt: skip


def product(g, y):
    """A product, with what may be folded into it or fused after it."""
    x, is_conv = y, g.pick([True, False])
    channels = (4, 1, 1) if is_conv else (3,)
    y = op("conv2d", y, g.array(4, 4, 3, 3), paddings=[1, 1]) if is_conv else y @ g.array(3, 3)
    for _ in range(g.pick([1, 2, 3])):
        y = g.pick([
            lambda y: y * g.array(*channels),
            lambda y: y * g.pick([0, 3, 1e-3, 1e-10, 1e10]),
            lambda y: y / g.array(*channels),
            lambda y: y - g.array(*channels),
            lambda y: y + g.term(*channels),
            lambda y: y + x,
            lambda y: batch_norm(g, y) if is_conv else y + g.term(*channels),
        ])(y)  # fmt: skip
    return g.pick([y, activation(g, y)])


def channels_last(g, y):
    y = op("conv2d", y, np.eye(4, dtype="f").reshape(4, 4, 1, 1))
    return g.pick([
        lambda: op("instance_norm", y, g.term(4)),
        lambda: op("pool2d", y, kernel_size=[3, 3], paddings=[1, 1], pooling_type=g.pick(["max", "avg"])),
        lambda: op(g.pick(["mean", "max", "prod"]), y, axis=[1, 2], keepdim=True) + y,
        lambda: op("softmax", y, axis=1),
    ])()  # fmt: skip


PATTERNS = [activation, row_norm, group_norm, skip_layernorm, softmax, attention, batch_norm, product, channels_last]  # fmt: skip


def seeded_graph(seed, patterns, *, is_exact=False):
    """The function, and its inputs. Each term is either a constant or an input."""
    inputs = []

    def function(*tensors):
        rng, pending = random.Random(seed), list(tensors)

        def given(array, may_be_constant=True):
            if may_be_constant and rng.random() < 0.5:
                return y.recorder.lift(array)
            if pending:
                return pending.pop(0)
            inputs.append(array)  # the first trace only finds the inputs
            return tensors[0].recorder.lift(array)

        g = SimpleNamespace(pick=rng.choice, given=given, is_exact=is_exact)
        g.array = lambda *shape: extreme(rng, *shape)
        g.term = lambda *shape: given(g.array(*shape))
        y = given(g.array(*SHAPE), may_be_constant=False)
        for pattern in patterns:
            y = pattern(g, y)
        return y

    first = extreme(random.Random(seed), *SHAPE)
    capture(function).program(first)
    return function, [first, *inputs]


def in_float64(program, inputs, run):
    """Evaluate a Program in float64. `run(instruction, operands)` gives each first output."""
    given = {**program.constants, **dict(zip(program.inputs, inputs, strict=True))}
    values = {k: x.astype(float) if x.dtype.kind == "f" else x for k, x in given.items()}
    for each in program.instructions:
        values[each.outputs[0]] = run(each, [values.get(k) for k in each.inputs])
    return values[program.outputs[0]]


def exactly(instruction, operands):
    attrs = {k: "float64" if x == "float32" else x for k, x in instruction.attrs.items()}
    return op(instruction.op, *operands, **attrs)


def with_rounding(rng):
    """Each operand gets float32's relative error, and each result its error from underflow."""

    def off(x, relative, absolute):
        if x is None or x.dtype.kind != "f":
            return x
        noise = rng.uniform(-1, 1, x.shape)
        return np.asarray(x * (1 + relative * noise) + absolute * np.sign(x) * abs(noise))

    return lambda each, operands: off(
        exactly(each, [off(x, F32.eps, 0) for x in operands]), 0, F32.smallest_subnormal
    )


def with_overflow():
    """NaN where the magnitudes of a product's terms, times the factors after it, pass the range.

    Whether such a sum overflows before it cancels is a matter of its order.
    """
    sizes = {}

    def run(each, operands):
        name, result, size = each.op.name, exactly(each, operands), sizes.get(each.inputs[0])
        if name in ("matmul", "conv2d"):
            size = exactly(each, [np.nan_to_num(abs(x), posinf=0) for x in operands])
        elif size is None or name not in ("add", "subtract", "multiply", "divide", "batch_norm"):
            return result
        elif name not in ("add", "subtract") and each.inputs[1] not in sizes:
            size = abs(
                exactly(each, [size, *operands[1:]]) - exactly(each, [0 * size, *operands[1:]])
            )
        sizes[each.outputs[0]] = size
        return np.where((size > F32.max) & np.isfinite(size), NAN, result)

    return run


def spoiled(seed, patterns, place):
    """A mask of the elements that the passes made worse, the three results, and the ops."""
    function, inputs = seeded_graph(seed, patterns)
    captured = capture(function, place=place), capture(function, place=place, optimize=False)
    found, plain = (to_numpy(each(*inputs)).astype(float) for each in captured)
    program = capture(seeded_graph(seed, patterns, is_exact=True)[0]).program(*inputs)
    with np.errstate(all="ignore"):
        with without_numba():
            runs = exactly, with_overflow(), *[with_rounding(np.random.default_rng(seed))] * 6
            exact, overflowed, *rounded = (in_float64(program, inputs, run) for run in runs)
        limit = 32 * abs(rounded - exact).max(0) + F32.tiny
        is_beyond = ~(abs(exact) + np.nan_to_num(limit) < F32.max)
        found_is_right, plain_is_right = (
            np.where(np.isfinite(y), abs(y - exact) <= limit, is_beyond) for y in (found, plain)
        )
        is_no_worse = np.where(
            np.isfinite(plain),
            abs(found - exact) <= abs(plain - exact) + limit,
            ~np.isfinite(found),
        )
        is_no_worse |= np.isclose(found, plain, rtol=1e-5, atol=F32.tiny)
    # Once a pattern has overflowed without the passes, the next has other inputs with them.
    is_judged = (plain_is_right | (len(patterns) == 1)) & np.isclose(
        overflowed, exact, 0, 0, equal_nan=True
    )
    worse = is_judged & ~found_is_right & ~is_no_worse
    return worse, (found, plain, exact), names(captured[0].program_on(place, *inputs))


def assert_not_spoiled(place, graphs):
    seen = set()
    for seed, patterns in graphs:
        worse, results, ops = spoiled(seed, patterns, place)
        found, plain, exact = (each[worse][:4] for each in results)
        assert not worse.any(), (
            f"seed {seed}, {ops}: {found} for {exact}; {plain} without the passes"
        )
        seen.update(ops)
    return seen


def compositions(seeds):
    return [(seed, random.Random(seed).choices(PATTERNS, k=2 + seed % 2)) for seed in seeds]


@pytest.mark.parametrize("seeds", [range(10), pytest.param(range(10, 200), marks=pytest.mark.thorough), pytest.param(range(200, 400), marks=pytest.mark.slow)], ids=["few", "many", "more"])  # fmt: skip
@pytest.mark.parametrize(
    ("pattern", "fused"),
    [
        (activation, "gelu"),
        (row_norm, "rms_norm"),
        (group_norm, "group_norm_silu"),
        (skip_layernorm, "skip_layernorm"),
        (softmax, "softmax"),
        (attention, ATTENTION),
        (batch_norm, "subtract"),
        (product, GEMM),
        (channels_last, "transpose"),
    ],
)
def test_each_pattern(pattern, fused, seeds):
    assert fused in assert_not_spoiled("cpu", [(seed, [pattern]) for seed in seeds])


@pytest.mark.parametrize("seeds", [range(15), pytest.param(range(15, 300), marks=pytest.mark.thorough), pytest.param(range(300, 600), marks=pytest.mark.slow)], ids=["few", "many", "more"])  # fmt: skip
def test_compositions(seeds):
    assert {ATTENTION, CONV} <= assert_not_spoiled("cpu", compositions(seeds))


@pytest.mark.thorough
def test_each_place(place):
    alone = [(seed, [pattern]) for pattern in PATTERNS for seed in range(12)]
    assert_not_spoiled(place, alone + compositions(range(20)))


def attend(q, k, v, masked=lambda scores: scores, *, guard=False, scale=1):
    """One head of width 1, so that a score is a query times a key."""
    weights = op(
        "softmax", masked(q.reshape(1, -1, 1) @ q.constant(k).reshape(1, -1, 1).mT * scale)
    )
    weights = weights.constant(0).where(op("isnan", weights), weights) if guard else weights
    return weights @ q.constant(v).reshape(1, -1, 1)


def column(*values):
    return np.float32(values)[:, None]


TRIANGLE = np.tri(2, dtype=bool)

# fmt: off
KNOWN = {
    "rms_norm of inf": ([1, 2, INF, 3], lambda x: x * op("rsqrt", (x * x).mean(keepdims=True) + 1e-6), [0, 0, NAN, 0], "rms_norm"),
    "the guard": ([0, NAN, INF, -INF], lambda q: attend(q, [1, 2], [2, 4], guard=True), [3, 0, 0, 0], ATTENTION),
    "the guard keeps a value's NaN": ([0, NAN], lambda q: attend(q, [1, 2], [2, INF], guard=True), [INF, NAN], ATTENTION),
    "a bias keeps a key's NaN": ([1, 1], lambda q: attend(q, [1, NAN], [2, 4], lambda s: s + np.where(TRIANGLE, 0, -INF).astype("f")), [NAN, NAN], ATTENTION),
    "a score outweighs a bias": ([1, 1], lambda q: attend(q, [1, 1e31], [2, 4], lambda s: s + np.where(TRIANGLE, 0, -1e30).astype("f")), [4, 4], ATTENTION),
    "a fill outweighs a score": ([-1e31, -INF], lambda q: attend(q, [1, 1], [2, 4], lambda s: s.where(np.array([True, False]), -1e30)), [4, 4], "softmax"),
    "scores of -inf are no mask": ([0, -INF], lambda q: attend(q, [1, 2], [2, 4], lambda s: s + np.float32([1, 1])), [3, NAN], ATTENTION),
    "flags that are not 0 or 1": ([1, -1], lambda q: attend(q, [0, 0], [2, 4], lambda s: s + (1 - q.astype("int32").astype("float32")[:, None]) * LOWEST), [3, NAN], ATTENTION),
    "values whose sum overflows": ([0], lambda q: attend(q, [1, 2], [3e38, 3e38]), [3e38], ATTENTION),
    "a scale that would overflow the query": ([3e38], lambda q: attend(q, [1e-30, 0], [2, 4], scale=8), [2], ATTENTION),
    "a weight that would underflow": ([1e30], lambda x: x[None] @ column(1e-35) * 1e-10, [1e-15], "multiply"),
    "a weight that would vanish": ([INF], lambda x: x[None] @ column(1e-38) * 1e-10, [INF], "multiply"),
    "a weight that would overflow beside a NaN": ([1e-30], lambda x: x[None] @ column(3e38, NAN).T * 2, [6e8, NAN], "multiply"),
    "a shift that would overflow": ([2e38], lambda x: (x[None] @ column(1) - 2e38) * 4, [0], "multiply"),
    "terms that would overflow": ([1e30, 1e30], lambda x: x[None] @ column(1, -1) * 1e10, [0], "multiply"),
    "biases whose sum overflows": ([-3e38], lambda x: x[None] @ column(1, 1).T + np.float32([3e38, 0]) + np.float32([3e38, 0]), [3e38, -3e38], GEMM),
    "a bias after a residual": ([3e38, 1], lambda x: x[:, None] @ column(1, 1).T + x.constant([[-3e38, 0], [0, 0]]) + x, [3e38, 3e38, 3e38, 2], GEMM),
}
# fmt: on


@pytest.mark.parametrize("case", KNOWN)
def test_known_results(case):
    x, function, expected, kept = KNOWN[case]
    x, captured = np.float32(x), capture(function)
    for each in (capture(function, optimize=False), captured, captured):
        np.testing.assert_allclose(each(x).ravel(), expected, rtol=1e-6)
    assert kept in names(captured.program_on("cpu", x))


def test_a_norm_is_right_where_its_squares_overflow():
    def normalized(x):
        return x / ((x * x).mean(keepdims=True) + 1e-5).sqrt()

    for function in (normalized, lambda x: normalized(x - x.mean(keepdims=True))):
        np.testing.assert_allclose(capture(function)(np.float32([1e38, -1e38])), [1, -1], 1e-6)


def test_float64_factors_whose_product_underflows():
    x, weight = np.array([[1e300]]), np.ones((1, 1))
    np.testing.assert_allclose(capture(lambda x: x @ weight * 1e-200 * 1e-200)(x), 1e-100)


def test_a_scale_op_s_number_that_16_bits_cannot_hold():
    x, weight = np.float16([[-6e4]]), np.ones((1, 1), "float16")
    assert capture(lambda x: op("scale", x @ weight, bias=1e5))(x) == np.float16(4e4)
