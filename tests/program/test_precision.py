"""Mixed precision: what runs narrow, what stays wide, and how close the results are."""

import functools
import pickle

import numpy as np
import pytest

import placeops
from placeops import (
    InvalidArgumentError,
    NotFoundError,
    Trait,
    capture,
    run_op,
    to_numpy,
    to_place,
    value_and_grad,
)
from placeops.opdefs.primitives import PRIMITIVES
from placeops.program.replay import Replay
from placeops.registry import as_dtype, float_info
from placeops.registry.backends import HOST
from tests.limited_device import STORED, LimitedBackend, register_device
from tests.program.fusion_checks import (
    ATTENTION,
    CONV,
    GEMM,
    assert_same,
    batch_norm,
    conv,
    linear,
    names,
    op,
    without_numba,
)
from tests.program.random_programs import random_arguments, random_function
from tests.support import CONVNET, BoxBackend, randn

X, W, B = randn(5, 8), randn(8, 8, seed=1), randn(8, seed=2)
LOWEST = float(np.finfo(np.float32).min)
each_precision = pytest.mark.parametrize("precision", ["float16", "bfloat16"])


@pytest.fixture(autouse=True)
def _reference_kernels():
    with without_numba():
        yield


def narrowed(x, precision="float16"):
    return x.astype(as_dtype(precision)).astype(np.float64)


def dtypes(program, trait=Trait.PRODUCT):
    calls = map(program.call_of, program.instructions)
    return [x.dtype.name for x in calls if trait in x.op.traits]


def typed(program):
    calls = map(program.call_of, program.instructions)
    return [(x.op.name, x.dtype.name) for x in calls if x.op.name not in ("cast", "reshape")]


def fused_program(function, *inputs):
    """The fused kernels are Numba's, so this asks for the Program and runs nothing."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("placeops.kernels.cpu.tuned.registration.numba_problem", lambda: None)
        placeops.registry.state.forget_plans()
        program = capture(function, precision="float16").program_on("cpu", *inputs)
    placeops.registry.state.forget_plans()
    return program


def attention(x, keep):
    scores = linear(x) @ linear(x, seed=1).mT * 0.35 + (1 - keep) * LOWEST
    return op("softmax", scores, axis=-1) @ linear(x, seed=2)


@each_precision
@pytest.mark.parametrize("optimize", [True, False])
def test_a_product_rounds_its_operands_and_not_its_sums(precision, optimize):
    found = capture(lambda x: x @ W, precision=precision, optimize=optimize)(X)
    assert_same(found, (narrowed(X, precision) @ narrowed(W, precision)).astype("f"), 1e-6)


def test_sums_and_squares_beyond_float16_stay_finite():
    def norm(x):
        y = x @ np.full((8, 8), 300, "f")
        return (y * y).sum().sqrt()

    assert capture(norm, precision="float16")(np.full((2, 8), 300, "f")) == 8 * 300 * 300 * 4


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_other_dtypes_are_left_alone(dtype):
    x = X.astype(as_dtype(dtype))
    program = capture(lambda x: x @ x.mT, precision="float16").program_on("cpu", x)
    assert typed(program) == [("matmul", dtype)]


def test_convolutions_fuse_with_batch_norm_and_pass_narrow_values_on():
    def net(x):
        x = op("relu", batch_norm(conv(x)))
        x = op("pool2d", x, kernel_size=[2, 2], strides=[2, 2], pooling_type="max")
        return op("relu", conv(x) + x)

    program = fused_program(net, randn(2, 4, 6, 6))
    assert [x for x in names(program) if x != "transpose"] == ["cast", CONV, "pool2d", CONV, "cast"]
    kinds = {(x.ndim, x.dtype.name) for x in program.constants.values()}
    assert kinds == {(4, "float16"), (1, "float32")}


def test_a_bias_that_cancels_its_product_is_not_rounded():
    weight, bias = np.full((8, 8), 32, "f"), np.full(8, -256.1, "f")
    program = fused_program(lambda x: x @ weight + bias, x := np.ones((2, 8), "f"))
    assert typed(program) == [(GEMM, "float16")]
    assert_same(Replay(program, HOST, once=True)([x]), [x @ weight + bias], 1e-3)


def test_a_transformer_fuses_and_keeps_its_residual_and_mask_wide():
    def layer(x, keep):
        x = op("layer_norm", x + (attention(x, keep) @ W + B), B, B, begin_norm_axis=-1)
        return op("gelu", x @ W + B)

    program = fused_program(layer, randn(2, 5, 8), np.ones((2, 1, 5), "f"))
    assert typed(program)[-4:] == [
        (ATTENTION, "float16"),
        (GEMM, "float16"),
        ("skip_layernorm", "float32"),
        (GEMM, "float16"),
    ]
    (call,) = (program.call_of(x) for x in program.instructions if x.op.name == ATTENTION)
    assert call.inputs[3].dtype == "float32"


@each_precision
@pytest.mark.parametrize("optimize", [True, False])
def test_a_fully_masked_row_is_no_nan(precision, optimize):
    x, keep = randn(2, 5, 8), np.float32([[[1, 1, 1, 0, 0]], [[0] * 5]])
    found = capture(attention, precision=precision, optimize=optimize)(x, keep)
    eps = float(float_info(as_dtype(precision)).eps)
    assert_same(found, capture(attention)(x, keep), 4 * eps)


@pytest.mark.parametrize("is_constant", [True, False])
def test_a_mask_is_not_rounded_as_a_bias(is_constant):
    mask = np.full(8, LOWEST, "f")
    program = fused_program(lambda x, y: x @ W + (mask if is_constant else y), X, mask)
    assert typed(program) == [("widening_matmul", "float16"), ("add", "float32")]


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("scale", [1e6, 1e12, 1e-7])
def test_a_weight_out_of_range_keeps_its_product_wide(scale, optimize):
    weight = (W * scale).reshape(-1)

    def two(x):
        return x @ W, x @ x.recorder.lift(weight).reshape(8, 8)

    mixed = capture(two, precision="float16", optimize=optimize)
    assert dtypes(mixed.program_on("cpu", X)) == ["float16", "float32"]
    assert_same(mixed(X)[1], X @ (W * scale), 1e-6)


@pytest.mark.thorough
def test_each_place_s_own_kernels(place):
    def step(w, x, keep):
        return value_and_grad(lambda w: attention(x @ w, keep).tanh().sum())(w)

    inputs = W / 3, randn(2, 5, 8), np.float32([[[1, 1, 1, 0, 0]], [[1] * 5]])
    mixed, expected = capture(step, precision="float16", place=place), capture(step)(*inputs)
    for _ in range(3):
        assert_same(mixed(*inputs), expected, 1e-2)
    assert set(dtypes(mixed.program_on(place, *inputs))) == {"float16"}


def test_one_trace_serves_all_sizes():
    mixed = capture(attention, precision="float16")
    for length in (3, 4, 6, 9):
        inputs = randn(2, length, 8), np.ones((2, 1, length), "f")
        assert_same(mixed(*inputs), capture(attention)(*inputs), 4e-3)
    assert len(mixed.why_traced()) == 2
    assert set(dtypes(mixed.program_on("cpu", *inputs))) == {"float16"}


def test_a_tied_weight_is_held_once_for_all_signatures():
    table = randn(600, 8)
    mixed = capture(
        lambda ids: op("embedding", ids, table).tanh().matmul(table, transpose_y=True),
        precision="float16",
    )
    ids = np.array([[1, 5, 599]])
    (held,), (other,) = (mixed.program_on("cpu", x).constants.values() for x in (ids, ids[None]))
    assert held is other
    assert held.dtype == "float16"
    assert_same(mixed(ids), np.tanh(table[ids]) @ table.T, 2e-3)


def test_a_weight_on_a_device_gets_no_second_copy():
    weight = to_place(W, "npu")
    mixed = capture(lambda x: x @ weight, precision="float16", place="npu")
    assert [x.dtype for x in mixed.program_on("npu", X).constants.values()] == ["float32"]
    assert_same(mixed(X), (narrowed(X) @ narrowed(W)).astype("f"), 1e-3)


def loss(w, x):
    return (x @ w).tanh().sum()


@pytest.mark.parametrize(
    "gradient",
    [
        capture(value_and_grad(loss), precision="float16"),
        capture(value_and_grad(capture(loss, precision="float16"))),
        value_and_grad(capture(loss, precision="float16")),
    ],
)
def test_gradients_run_narrow_and_come_wide(gradient):
    with placeops.trace() as trace:
        _, found = gradient(W, X)
    assert [x.inputs[0].dtype for x in trace.events if "matmul" in x.name] == ["float16"] * 2
    slope = 1 - np.tanh(narrowed(X) @ narrowed(W)) ** 2
    assert_same(found, (X.T @ slope).astype("f"), 2e-3)
    np.testing.assert_array_equal(found, narrowed(found))


@pytest.mark.parametrize(
    ("outer", "inner", "expected"),
    [
        (None, "float16", ["float32", "float16"]),
        ("float16", None, ["float16", "float16"]),
        ("float16", "float32", ["float16", "float32"]),
        ("float16", "bfloat16", ["float16", "bfloat16"]),
    ],
)
def test_the_innermost_precision_decides(outer, inner, expected):
    inside = capture(lambda x: x @ W, precision=inner)
    whole = capture(lambda x: inside(x @ W), precision=outer)
    assert dtypes(whole.program_on("cpu", X)) == expected
    assert_same(whole(X), X @ W @ W, 2e-2)


def test_a_wide_call_is_neither_merged_nor_folded_into_a_narrow_one():
    inside = capture(lambda x: x @ W, precision="float16")
    narrow, wide = capture(lambda x: (inside(x) * 1000.1, x @ W))(X)
    assert_same(wide, X @ W, 1e-6)
    assert_same(narrow, (narrowed(X) @ narrowed(W) * 1000.1).astype("f"), 1e-6)


def test_a_model_keeps_its_precision_in_a_capture_and_a_pickle():
    model = pickle.loads(pickle.dumps(placeops.load(CONVNET, precision="float16")))
    with np.load(CONVNET.with_suffix(".npz")) as stored:
        x, expected = stored["x"], stored["y"]
    inside = capture(lambda x: model.run([x]))
    for program in model.program([x], place="cpu"), inside.program_on("cpu", x):
        assert set(dtypes(program)) == {"float16"}
    for found in model.run([x]), inside(x):
        assert_same(*found.values(), expected, 2e-3)


@pytest.mark.usefixtures("edge", "scratch_registry")
def test_a_place_with_no_float32_product():
    x, keep = randn(2, 5, 8), np.float32([[[1, 1, 1, 0, 0]], [[0] * 5]])
    mixed = capture(attention, precision="float16", place="npu")
    assert_same(mixed(x, keep), capture(attention)(x, keep), 4e-3)

    def huge(x):
        return x @ (W * 1e6)

    with pytest.raises(InvalidArgumentError, match=r"matmul reads a constant .* overflows float16"):
        capture(huge, precision="float16", place="npu")(X)
    with pytest.warns(placeops.FallbackWarning, match="matmul: no kernel for float32"):
        assert_same(capture(huge, precision="float16", place="npu", fallback="cpu")(X), huge(X))


@pytest.fixture
def narrow_device(scratch_registry):
    """It casts from float32, and computes only in float16. Its linear layer is fused."""
    from examples.toy_device import toy_device as toy

    class Narrow(toy.ToyBackend):
        def register_kernels(self):
            kernels = toy.PRIMITIVES | {GEMM: lambda x, y, bias, *_, **attrs: x @ y + bias}
            for name, primitive in kernels.items():
                kernel = toy.as_kernel(primitive)
                if name == GEMM:
                    kernel = functools.partial(without_residual, kernel)
                wanted = ["float16", "bool", *["float32"] * (name == "cast")]
                dtypes = [x for x in wanted if x in placeops.get_op(name).dtypes]
                if dtypes:
                    placeops.register_kernel(name, device="toy", dtypes=dtypes)(kernel)

    def without_residual(kernel, ctx, x, y, bias, residual, **attrs):
        return kernel(ctx, x, y, bias, **attrs)

    placeops.register_backend(Narrow())
    return "toy"


def test_fusion_asks_for_the_narrow_kernel(narrow_device):
    mixed = capture(lambda x: x @ W + B, precision="float16", place=narrow_device)
    assert typed(mixed.program_on(narrow_device, X)) == [(GEMM, "float16")]
    assert_same(mixed(X), X @ W + B, 2e-3)


@pytest.mark.parametrize(
    "masked",
    [
        lambda x, keep: x + (1 - keep.astype("float32")) * LOWEST,
        lambda x, keep: x.where(keep, LOWEST),
        lambda x, keep: x.where(keep, x.full(-1e9)),
    ],
)
def test_a_fill_stays_finite_where_all_is_narrow(masked, narrow_device):
    def weights(x, keep):
        scores = masked(x, keep)
        powers = (scores - scores.max(1, keepdims=True)).exp()
        return powers / powers.sum(1, keepdims=True)

    x, keep = np.float32([[1, 2, 3], [-40, -40, -40]]), np.array([[1, 1, 0], [0, 0, 0]], bool)
    mixed = capture(weights, precision="float16", place=narrow_device, optimize=False)
    assert_same(mixed(x, keep), capture(weights)(x, keep), 2e-3)


def test_other_constants_where_all_is_narrow(narrow_device):
    mixed = functools.partial(capture, precision="float16", place=narrow_device)
    assert_same(mixed(lambda x: x / (x + 1e-12))(np.float32([0, 1])), np.float32([0, 1]))
    with pytest.raises(InvalidArgumentError, match=r"divide reads a constant of magnitude 1e\+06"):
        mixed(lambda x: x / 1e6)(X)


def test_a_rounded_maximum_is_found_among_its_terms(scratch_registry):
    placeops.register_backend(device := LimitedBackend(STORED))
    for name in PRIMITIVES:
        dtypes = ["float16"] if name == "reduce_max" else placeops.get_op(name).dtypes
        kernel = functools.partial(device.run, name)
        placeops.register_kernel(name, device="box", dtypes=dtypes)(kernel)

    def top(x):
        return run_op("reduce_max", x, axes=[1], keep_dims=True)

    def both(x):
        return x == top(x), value_and_grad(lambda x: top(x).sum())(x)[1]

    for found in capture(both, precision="float16", place="box")(X):
        np.testing.assert_array_equal(to_numpy(found), X.max(1, keepdims=True) == X)


def test_a_place_whose_products_are_all_wide(scratch_registry):
    placeops.register_backend(BoxBackend())
    placeops.register_kernel("abs", device="box", dtypes=["float16"])(lambda ctx, x: x)
    placeops.register_kernel("matmul", device="box", dtypes=["float32"])(lambda ctx, x, y, **_: x)
    with pytest.raises(NotFoundError, match="box has no kernel for matmul in float16"):
        capture(lambda x: x @ W, precision="float16", place="box")(X)


@pytest.mark.thorough
@pytest.mark.parametrize("widening", [(), ("float16",)])
def test_random_programs_where_products_take_only_float16(widening, scratch_registry):
    device = register_device(widening=widening)
    for seed in range(20):
        function = random_function(seed)
        mixed = capture(function, precision="float16", place="box", optimize=seed % 2 == 0)
        for arguments in random_arguments(seed, 3):
            try:
                expected = capture(function)(*arguments)
            except InvalidArgumentError:  # its shapes do not go together
                continue
            assert_same(mixed(*arguments), expected, 1e-2)
    assert device.products()


def test_a_call_on_another_place_is_cast_there():
    def on_host(x):
        return run_op("matmul", x, W, place="cpu")

    found = capture(on_host, precision="bfloat16", place="npu")(X)
    assert_same(found, (narrowed(X, "bfloat16") @ narrowed(W, "bfloat16")).astype("f"))


@pytest.mark.parametrize("bad", ["fp16", "int8", "tf32", 16, True, ["float16"], np.zeros(2)])
def test_a_bad_precision(bad):
    for make in (lambda **x: capture(abs, **x), lambda **x: placeops.load(CONVNET, **x)):
        with pytest.raises(InvalidArgumentError, match="precision must be 'float16', 'bfloat16'"):
            make(precision=bad)


@pytest.mark.parametrize("fallback", [None, "cpu"])
def test_a_place_without_the_dtype(fallback):
    with pytest.raises(NotFoundError, match="npu has no kernels in bfloat16"):
        capture(lambda x: x @ W, precision="bfloat16", place="npu", fallback=fallback)(X)


@each_precision
@pytest.mark.parametrize("transposed", [False, True])
def test_rotary_angles_keep_their_phase(precision, transposed):
    rates = (1e4 ** -(np.arange(16) / 16)).astype(np.float32)[None]

    def table(positions):
        x = positions.astype("float32")
        return (x[None] if transposed else x[:, None]).matmul(rates, transpose_x=transposed).sin()

    function = capture(table, precision=precision)
    for length in (4096, 3000, 1000):
        expected = np.sin(np.arange(length)[:, None] * rates.astype(float))
        np.testing.assert_allclose(function(np.arange(length)), expected, atol=1e-3)


@pytest.mark.parametrize("scale", [1e-6, 1e8])
def test_attention_rounds_its_query_after_the_scale(scale):
    def attention(q, k, v):
        return run_op("softmax", (q * scale) @ k.mT) @ v

    q, k, v = (randn(2, 3, 5, 4, seed=seed) for seed in range(3))
    q = q / np.float32(scale)
    program = fused_program(attention, q, k, v)
    assert ATTENTION in names(program)
    (found,) = Replay(program, HOST, once=True)([q, k, v])
    np.testing.assert_allclose(found, capture(attention)(q, k, v), atol=0.01)


@pytest.mark.parametrize("function", [lambda x: x / 1e9, lambda x: x * 1e9, lambda x: 1e9 / x])
def test_a_huge_factor_or_divisor_is_no_fill(scratch_registry, function):
    register_device()
    for name in ("multiply", "divide"):
        placeops.register_kernel(
            name, device="box", dtypes=["float32"], supports=lambda *_: False, replace=True
        )(print)
    masked = capture(lambda x: (x > 0).astype("float32") * -1e9, place="box", precision="float16")
    np.testing.assert_array_equal(to_numpy(masked(X)) < -1e4, X > 0)
    with pytest.raises(InvalidArgumentError, match=r"1e\+09, which overflows"):
        capture(function, place="box", precision="float16")(X)
