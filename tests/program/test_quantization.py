"""The passes on quantized Programs: QDQ patterns, and weights that stay in their codes."""

import numpy as np
import pytest

import placeops
from placeops import TensorMeta, capture, run_op
from placeops.models.graph import Graph, Node
from placeops.program.lowering import lowered
from placeops.registry import Place, is_inexact
from placeops.testing import check_backend
from tests.program.fusion_checks import assert_same_on, fitted, fitted_with_symbols, names
from tests.support import randn

Q, DQ = "quantize_linear", "dequantize_linear"


def codes(*shape, dtype="int8"):
    return np.random.default_rng(shape).integers(256, size=shape).astype(dtype)


def scales(*shape):
    return np.asarray(0.002 + 0.001 * np.abs(randn(*shape)))


def quantized(x, scale=0.03, zero_point=121, **attrs):
    given = np.array(scale, x.dtype), np.uint8(zero_point)
    return run_op(Q, x, *given, dtype="uint8", **attrs)


def qdq(x, scale=0.03, zero_point=121, **attrs):
    given = np.array(scale, x.dtype), np.uint8(zero_point)
    return run_op(DQ, quantized(x, scale, zero_point, **attrs), *given)


def weight(x, *shape, axis=0, **attrs):
    scale = scales(shape[axis]).astype(x.dtype)
    return run_op(DQ, x.constant(codes(*shape)), scale, codes(shape[axis]) // 8, quant_axis=axis)


def packed(x, rows, columns, axis, dtype="uint8", block_size=16):
    """A dequantized matrix of 4-bit codes, in blocks along an axis."""
    stored = x.constant(codes(rows, (columns + 1) // 2, dtype="uint8"))
    blocks = [-(-n // block_size) if k == axis else n for k, n in enumerate((rows, columns))]
    unpacked = run_op("unpack_int4", stored, size=columns, dtype=dtype)
    given = scales(*blocks), codes(*blocks, dtype=dtype) % 8
    return run_op(DQ, unpacked, *given, quant_axis=axis, block_size=block_size)


def bias(x, size, factor=0.03):
    return run_op(
        DQ, x.constant(codes(size).astype(np.int32) * 50), scales(size) * np.float32(factor)
    )


def conv(x, **attrs):
    return run_op("conv2d", qdq(x), weight(x, 6, 4, 3, 3), paddings=(1, 1), **attrs)


def linear(x):
    return qdq(x) @ weight(x, 16, 6, axis=1)


def conv_block(x):
    return qdq(run_op("relu", conv(x) + bias(x, 6).reshape(6, 1, 1)))


def conv1d(x):
    filters = weight(x, 6, 4, 3).reshape(6, 4, 1, 3)
    return quantized(run_op("conv2d", qdq(x)[:, :, None], filters)[:, :, 0] + randn(6, 1))


def shared_sums(x):
    y = linear(x)
    return quantized(y), y


IMAGES, ROWS, LONG = randn(2, 4, 5, 5), randn(3, 16), randn(3, 101)
IDS = np.array([[4, 0, 90], [4, 7, 1]])
# ruff: noqa: E501
# fmt: off
PATTERNS = {
    "conv, bias, relu": (conv_block, IMAGES, [Q, "quantized_conv2d", DQ]),
    "conv1d, float bias": (conv1d, randn(2, 4, 9), [Q, "quantized_conv2d"]),
    "conv with a float result": (conv, IMAGES, [Q, "conv2d_integer", DQ]),
    "matmul": (lambda x: quantized(bias(x, 6) + linear(x)), ROWS, [Q, "quantized_matmul"]),
    "transposed weight": (lambda x: quantized(qdq(x) @ weight(x, 6, 16).T), ROWS, [Q, "quantized_matmul"]),
    "two activations": (lambda x: quantized(qdq(x).matmul(qdq(x, 0.02), transpose_y=True), 0.2), ROWS, [Q, Q, "quantized_matmul"]),
    "bias at another scale": (lambda x: quantized(linear(x) + bias(x, 6, 0.031)), ROWS, [Q, DQ, "quantized_matmul"]),
    "bias along the rows": (lambda x: quantized(linear(x) + randn(3, 1)), ROWS, [Q, "matmul_integer", DQ, "add", Q]),
    "sums with another reader": (shared_sums, ROWS, [Q, "matmul_integer", DQ, Q]),
    "a 4-bit result": (lambda x: quantized(linear(x), 0.3, 8, qmax=15), ROWS, [Q, "matmul_integer", DQ, Q]),
    "scales along the sum": (lambda x: qdq(x) @ weight(x, 16, 6), ROWS, [Q, DQ, DQ, "matmul"]),
    "int8 weight": (lambda x: x @ weight(x, 101, 70, axis=1) + randn(70), LONG, ["weight_only_linear"]),
    "4-bit columns": (lambda x: x @ packed(x, 101, 91, 0), LONG, ["weight_only_linear"]),
    "4-bit rows": (lambda x: x @ packed(x, 91, 101, 1, "int8").T, LONG, ["weight_only_linear"]),
    "int8 table": (lambda x: weight(x.astype("float32"), 91, 70).take(x, 0), IDS, ["gather"] * 3 + [DQ]),
    "4-bit table": (lambda x: run_op("embedding", x, packed(x, 91, 101, 1)), IDS, ["gather"] * 3 + ["unpack_int4", DQ]),
    "blocks along the ids": (lambda x: packed(x, 91, 101, 0).take(x, 0), IDS, ["unpack_int4", DQ, "gather"]),
}
# fmt: on


def without_transposes(program):
    return [x for x in names(program) if x != "transpose"]


@pytest.mark.parametrize("name", PATTERNS)
def test_a_pattern_keeps_its_meaning(name):
    function, x, expected = PATTERNS[name]
    assert sorted(without_transposes(fitted(function, x))) == sorted(expected)


@pytest.mark.parametrize("name", ["conv, bias, relu", "matmul", "4-bit columns", "4-bit table"])
def test_a_pattern_fixes_no_size(name):
    function, x, expected = PATTERNS[name]
    program = fitted_with_symbols(function, [("batch", *x.shape[1:])], x, others=[{"batch": 7}])
    assert sorted(without_transposes(program)) == sorted(expected)


@pytest.mark.slow_on("npu-opencl")
@pytest.mark.parametrize(
    "name",
    [
        "matmul",
        "4-bit columns",
        pytest.param("conv, bias, relu", marks=pytest.mark.slow),
        pytest.param("4-bit table", marks=pytest.mark.slow),
    ],
)
def test_on_each_place(place, name):
    function, x, expected = PATTERNS[name]
    assert sorted(without_transposes(assert_same_on(place, function, x))) == sorted(expected)


@pytest.mark.places("npu")
@pytest.mark.slow_on("npu-opencl")
def test_a_float32_model_needs_no_float32_product(place, edge):
    with pytest.raises(placeops.NotFoundError, match="matmul"):
        capture(conv_block, place=place, optimize=False)(IMAGES)
    assert_same_on(place, conv_block, IMAGES)


def test_a_bias_at_the_scale_of_the_sums_stays_in_int32():
    program = capture(conv_block).program_on("npu", IMAGES)
    (call,) = (x for x in program.instructions if x.op.name == "quantized_conv2d")
    assert program.metas[call.inputs[-1]].dtype == np.int32


def test_channels_stay_last_between_quantized_convolutions():
    def network(x):
        y = run_op("pool2d", conv_block(x), kernel_size=(2, 2), pooling_type="max")
        return run_op("conv2d", qdq(y), weight(x, 5, 6, 1, 1))

    assert names(fitted(network, IMAGES)).count("transpose") == 2


def test_a_sum_that_could_leave_int32_is_not_taken_in_integers():
    def product(x):
        column = x.constant(np.full((33_026, 1), 255, np.uint8))
        return qdq(x, 1, 0) @ run_op(DQ, column, np.float32(1))

    assert "matmul_integer" not in names(
        fitted(product, np.full((1, 33_026), 255, np.float32), tolerance=1e-3)
    )


def test_the_product_of_two_float16_scales_does_not_underflow():
    def product(x):
        return qdq(x, 1e-4) @ run_op(DQ, x.constant(codes(16, 6)), np.float16(1e-4))

    assert "matmul_integer" in names(fitted(product, np.float16(ROWS / 200), tolerance=2e-3))


def model_of(function, x):
    node = Node("layer", "layer", (0,), (1,), {})
    inputs = {"x": (0, TensorMeta.of(x))}
    return Graph(inputs, {"y": 1}, {}, [node], lambda tracer, node, given: [function(*given)])


STORED = {
    "int8 weight": PATTERNS["int8 weight"][:2],
    "4-bit columns": PATTERNS["4-bit columns"][:2],
    "int8 table": PATTERNS["int8 table"][:2],
    "4-bit table": PATTERNS["4-bit table"][:2],
    "no rule applies": (lambda x: x[:, None] + packed(x, 91, 101, 1), LONG),
    "a float convolution": (lambda x: run_op("conv2d", x, weight(x, 200, 4, 3, 3)), IMAGES),
    "a cast and a scale": (lambda x: x @ (x.constant(codes(101, 70)).astype(x.dtype) * 0.1), LONG),
}


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("name", STORED)
def test_no_weight_is_stored_in_floats(name, optimize):
    function, x = STORED[name]
    model = placeops.Model(model_of(function, x), optimize)
    for place in ("cpu", "npu"):
        program = model.program([x], place=place)
        for each in (program, lowered(program, Place(place), [False])):
            largest = max(each.constants.values(), key=lambda constant: constant.nbytes)
            assert not is_inexact(largest.dtype)
            assert largest.nbytes <= (101 * 46 + 91 if "4-bit" in name else 7200)


def deep(x):
    """From codes to floats, with no float in between whose rounding could flip a step."""
    x = run_op(DQ, x, np.float32(0.03))
    for scale in (0.13, 0.29, 0.71):
        x = qdq(x @ weight(x, 64, 64, axis=1), scale)
    return x


@pytest.mark.parametrize(
    ("gain", "is_sound"), [(1 + 4e-7, True), pytest.param(1.003, False, marks=pytest.mark.slow)]
)
def test_the_verdict_on_a_model_allows_a_flipped_step(
    scratch_registry, monkeypatch, gain, is_sound
):
    x = codes(2000, 64)
    graph = model_of(deep, x)
    expected = placeops.Model(graph).run([x])["y"]

    @placeops.register_kernel("quantized_matmul", device="cpu", dtypes=["uint8"], priority=1)
    def kernel(ctx, *inputs, **attrs):
        inputs = *inputs[:4], inputs[4] * np.float32(gain), *inputs[5:]
        return run_op("quantized_matmul", *inputs, **attrs, variant="reference")

    assert (placeops.Model(graph).run([x])["y"] != expected).any()
    monkeypatch.setattr("placeops.testing.check.load", lambda _, **k: placeops.Model(graph, **k))
    report = check_backend("cpu", model="net", inputs={"x": x})
    assert {each.op for each in report.failures} == (
        set() if is_sound else {"model", "quantized_matmul"}
    )


@pytest.mark.parametrize("variant", ["reference", "composite"])
def test_the_highest_rank_leaves_room_for_blocks_and_nibbles(variant):
    x = np.uint8([0x21, 0x43]).reshape(*[1] * 31, 2)
    unpacked = run_op("unpack_int4", x, variant=variant)
    attrs = {"quant_axis": -1, "block_size": 2, "variant": variant}
    assert run_op(DQ, unpacked, np.float32(x), **attrs).ravel().tolist() == [33, 66, 201, 268]
