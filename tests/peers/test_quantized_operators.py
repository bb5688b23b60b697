"""The readers' quantized operators against onnxruntime and Paddle."""

import numpy as np
import pytest

from placeops import InvalidArgumentError, NotFoundError, load
from tests.peers.onnx_files import model_of, outputs_of, saved
from tests.peers.quantized_models import session
from tests.support import randn

pytestmark = pytest.mark.peers


@pytest.fixture
def onnx(peer):
    peer("onnxruntime")
    return peer("onnx")


def codes(*shape, dtype="uint8"):
    return np.random.default_rng(shape).integers(256, size=shape).astype(dtype)


def scales(*shape):
    return np.asarray(0.01 + 0.01 * np.abs(randn(*shape)))


def file_of(folder, nodes, x, result, **weights):
    """A model from x to y, whose `result` is a type and a rank."""
    kind = {"float32": "float"}.get(x.dtype.name, x.dtype.name)
    sizes = [",".join(["?"] * rank) for rank in (x.ndim, result[1])]
    header = f"g ({kind}[{sizes[0]}] x) => ({result[0]}[{sizes[1]}] y)".replace("[]", "")
    model = model_of(f"{header} {{ {nodes} }}", opset=21, **weights)
    model.opset_import.add(domain="com.microsoft", version=1)
    return saved(folder, model)


def assert_matches_onnxruntime(path, x, tolerance=0):
    (expected,), (found,) = session(path, fuses=False).run(None, {"x": x}), outputs_of(path, x)
    atol = tolerance * np.abs(expected).max(initial=0)
    np.testing.assert_allclose(found, expected, rtol=0, atol=atol, strict=True)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("kind", ["ConvInteger", "QLinearConv"])
def test_a_convolution_pads_with_the_zero_point(onnx, tmp_path, kind, rank):
    x, attrs = codes(2, 4, *[5] * rank), f"group=2, pads={[1, 2] * rank}, strides={[2] * rank}"
    weights = {"w": codes(6, 2, *[3] * rank), "xz": np.uint8(120), "wz": np.uint8(131)}
    inputs, result = "x, w, xz, wz", "int32"
    if kind == "QLinearConv":
        inputs, result = "x, s, xz, w, ws, wz, ys, wz, b", "uint8"
        bias = codes(6, dtype="int32") * 40
        weights |= {"s": scales(), "ws": scales(6), "ys": scales() * 10, "b": bias}
    path = file_of(tmp_path, f"y = {kind}<{attrs}>({inputs})", x, (result, x.ndim), **weights)
    assert_matches_onnxruntime(path, x)
    assert outputs_of(path, x[:0])[0].shape[:2] == (0, 6)


@pytest.mark.parametrize(
    ("left", "right", "rank"), [((2, 3, 5), (5, 4), 3), ((5,), (5, 4), 1), ((0, 5), (5, 4), 2)]
)
def test_an_integer_product_with_a_zero_point_for_each_column(onnx, tmp_path, left, right, rank):
    x, weights = codes(*left), {"w": codes(*right), "xz": np.uint8(7), "wz": codes(4)}
    path = file_of(tmp_path, "y = MatMulInteger(x, w, xz, wz)", x, ("int32", rank), **weights)
    assert_matches_onnxruntime(path, x)


def test_a_product_with_a_scale_for_each_row(onnx, tmp_path):
    """onnxruntime does not take these."""
    x, given = codes(3, 5), {"xs": scales(3), "xz": codes(3), "w": codes(5, 3), "s": scales()}
    nodes = "y = QLinearMatMul(x, xs, xz, w, s, z, ys, z)"
    path = file_of(tmp_path, nodes, x, ("uint8", 2), **given, z=np.uint8(128), ys=np.float32(0.1))
    rows = (1.0 * x - given["xz"][:, None]) * given["xs"][:, None]
    expected = np.rint(rows @ (given["w"] - 128.0) * given["s"] / 0.1) + 128
    np.testing.assert_array_equal(outputs_of(path, x)[0], expected.clip(0, 255))


@pytest.mark.parametrize("x", [randn(), randn(3, 5), -np.abs(randn(7)), randn(0, 3)], ids=np.shape)
def test_dynamic_quantization(onnx, tmp_path, x):
    nodes = "q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)"
    x = np.asarray(x)
    assert_matches_onnxruntime(file_of(tmp_path, nodes, x, ("float", x.ndim)), x, 1e-6)


@pytest.mark.parametrize("dtype", ["int4", "uint4"])
@pytest.mark.parametrize("columns", [6, 7])
def test_initializers_and_zero_points_of_4_bits(onnx, tmp_path, dtype, columns):
    nodes = """q = QuantizeLinear(x, s, z)
        a = DequantizeLinear(q, s, z)
        b = DequantizeLinear<axis=0, block_size=2>(w, ws, wz)
        y = MatMul(a, b)"""
    weights = {"w": codes(5, columns, dtype=dtype), "wz": codes(3, columns, dtype=dtype)}
    weights |= {"ws": scales(3, columns), "s": np.float32(0.11), "z": np.array(3).astype(dtype)}
    x = randn(9, 5)
    assert_matches_onnxruntime(file_of(tmp_path, nodes, x, ("float", 2), **weights), x, 1e-6)


def test_a_4_bit_zero_point_keeps_its_range_after_a_size_that_depends_on_data(onnx, tmp_path):
    nodes = """p = QuantizeLinear(x, s, z)
        a = DequantizeLinear(p, s, z)
        kept = Cast<to=9>(a)
        b = Compress(x, kept)
        q = QuantizeLinear(b, s, z)
        y = DequantizeLinear(q, s, z)"""
    x, weights = randn(40), {"s": np.float32(0.11), "z": np.array(3).astype("int4")}
    assert_matches_onnxruntime(file_of(tmp_path, nodes, x, ("float", 1), **weights), x)


def test_packed_weights_with_float_zero_points_and_a_bias(onnx, tmp_path):
    nodes = 'y = com.microsoft.MatMulNBits<K=37, N=5, block_size=16>(x, w, s, z, "", b)'
    weights = {"w": codes(5, 3, 8), "s": scales(15), "z": 8 + randn(15), "b": randn(5)}
    x = randn(2, 37)
    assert_matches_onnxruntime(file_of(tmp_path, nodes, x, ("float", 2), **weights), x, 1e-6)


@pytest.mark.parametrize("inputs", ["w, x, s", "w, x, s, z"])
def test_a_table_of_bytes_with_two_codes_each(onnx, tmp_path, inputs):
    nodes = f"y = com.microsoft.GatherBlockQuantized<block_size=16>({inputs})"
    x, weights = np.array([3, -1, 0]), {"w": codes(5, 24), "s": scales(5, 3), "z": codes(5, 2)}
    assert_matches_onnxruntime(file_of(tmp_path, nodes, x, ("float", 2), **weights), x, 1e-6)


NBITS = "y = com.microsoft.MatMulNBits<N=2, block_size=16, {}>(x, w, s)".format
QDQ = "q = QuantizeLinear<{}>(x, s) y = DequantizeLinear(q, s)".format


@pytest.mark.parametrize(
    ("nodes", "error", "words"),
    [
        (NBITS("K=16, bits=2"), NotFoundError, "bits=2"),
        (NBITS("K=32"), InvalidArgumentError, "32 terms"),
        (QDQ("saturate=0"), NotFoundError, "saturate=0"),
        (QDQ("axis=1"), InvalidArgumentError, "one for each index"),
        ("q = CastLike(x, z) y = Cast<to=1>(q)", NotFoundError, "int4"),
    ],
)
def test_what_is_refused(onnx, tmp_path, nodes, error, words):
    x, weights = randn(3, 16), {"w": codes(2, 1, 8), "s": scales(2), "z": codes(2, dtype="int4")}
    with pytest.raises(error, match=words):
        outputs_of(file_of(tmp_path, nodes, x, ("float", 2), **weights), x)


@pytest.mark.parametrize("bits", [8, 4])
def test_paddle_s_quantizers(paddle, tmp_path, bits):
    from paddle.nn.quant.format import LinearDequanter, LinearQuanter

    def both(scale, **attrs):
        given = {"zero_point": np.full_like(scale, 3).tolist(), "bit_length": bits, **attrs}
        return LinearQuanter(scale, **given), LinearDequanter(scale, **given)

    class Layer(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.first, self.last = (paddle.nn.Sequential(*both([x])) for x in (2.1, 9.7))
            quantize, self.dequantize = both([2.0, 3.1, 2.7], quant_axis=1)
            self.codes = self.create_parameter([8, 3])
            self.codes.set_value(quantize(paddle.to_tensor(randn(8, 3))))

        def forward(self, x):
            return self.last(self.first(x) @ self.dequantize(self.codes))

    layer, x = Layer(), randn(20, 8)
    layer.eval()
    expected = layer(paddle.to_tensor(x)).numpy()
    paddle.jit.save(layer, str(tmp_path / "m"), [paddle.static.InputSpec([20, 8], "float32")])
    np.testing.assert_allclose(outputs_of(tmp_path / "m.json", x)[0], expected, rtol=1e-6)
    made = {
        each.op.name for each in load(tmp_path / "m.json").program([x], place="npu").instructions
    }
    assert ("quantized_matmul" if bits == 8 else "matmul_integer") in made
