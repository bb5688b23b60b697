"""Against onnxruntime: older opsets, attributes that ONNX's cases lack, and sizes that change."""

# ruff: noqa: E501 - a case is one line

import json

import numpy as np
import pytest

from placeops import PlaceopsError, load, to_numpy
from placeops.models.model import calls_on
from placeops.registry.internal import parse_place
from tests.peers.onnx_files import model_of, saved

pytestmark = [pytest.mark.peers, pytest.mark.places("cpu", "npu")]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def floats(*values):
    return np.array(values, np.float32)


@pytest.fixture
def compare(peer, tmp_path):
    """Gives our model, and a function that runs both on the same inputs."""
    onnxruntime, _ = peer("onnxruntime"), peer("onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3

    def prepare(proto, place="cpu"):
        path = saved(tmp_path, proto)
        model, session = load(path), onnxruntime.InferenceSession(path, options)

        def check(**inputs):
            results = model.run(inputs, place=place).values()
            for ours, theirs in zip(results, session.run(None, inputs), strict=True):
                np.testing.assert_allclose(to_numpy(ours), theirs, 1e-4, 1e-5, strict=True)

        return model, check

    return prepare


def single(body, opset, x, **weights):
    """A graph from x to every value whose name starts with y."""
    kind = {"float32": "float", "int64": "int64"}[x.dtype.name]
    model = model_of(f"g ({kind}{list(x.shape)} x) => () {{ {body} }}", opset, **weights)
    for name in (name for node in model.graph.node for name in node.output if name[0] == "y"):
        model.graph.output.add(name=name)
    return model


IMAGE, VOLUME, WHOLE = normal(2, 4, 5, 6), normal(2, 4, 4, 3, 5), np.arange(-7, 8)
VECTORS = {"a": normal(4), "b": normal(4)[::-1], "c": normal(4) * 2, "d": abs(normal(4))}
NONE = floats()

# fmt: off
NODES = [
    # Attributes that later became inputs, and meanings that changed.
    (11, "y = Softmax(x)  y2 = Softmax<axis = -2>(x)  y3 = LogSoftmax<axis = 0>(x)", IMAGE, {}),
    (12, "h = Unsqueeze<axes = [-1, 1]>(x)  y = Squeeze<axes = [1]>(h)  y2 = Squeeze(h)", IMAGE, {}),
    (11, "y, y2 = Split<axis = 2, split = [1, 4]>(x)  y3, y4 = Split<axis = -1>(x)", IMAGE, {}),
    (11, "y = ReduceSum<axes = [0, -1]>(x)  y2 = ReduceSum<keepdims = 0>(x)", IMAGE, {}),
    (17, "y = ReduceMean<axes = [1]>(x)  y2 = ReduceL2<axes = [-1, 2], keepdims = 0>(x)", IMAGE, {}),
    (13, "y = ReduceMin<axes = [1]>(x)  y2 = ReduceLogSumExp<axes = [0]>(x)  y3 = ReduceMax(x)", IMAGE, {}),
    (11, "y = Dropout<ratio = 0.3>(x)  y2 = ArgMin<axis = 1>(x)  y3 = Clip(x, w)", IMAGE, {"w": np.float32(0.5)}),
    (11, "y = BatchNormalization<epsilon = 0.1>(x, a, b, c, d)", IMAGE, VECTORS),
    (15, "y = BatchNormalization(x, a, b, c, d)  y2 = InstanceNormalization(x, a, b)", VOLUME, VECTORS),
    (18, "y = GroupNormalization<num_groups = 2>(x, a, b)", IMAGE, {"a": floats(2, 3), "b": floats(1, -1)}),
    (17, "y = LayerNormalization<axis = 2>(x, a)  y2 = LayerNormalization(x, b, b)", IMAGE, {"a": normal(6), "b": normal(5, 6)}),
    (11, "y = Shrink<lambd = 0.3, bias = 0.1>(x)  y2 = ThresholdedRelu(x)  y3 = Selu(x)", IMAGE, {}),
    (13, "e = Exp(x)  s = ReduceSum(e, w)  l = Log(s)  y = Sub(x, l)  y2 = Sub(e, l)", IMAGE, {"w": [1]}),
    (11, "e = Exp(x)  s = ReduceSum<axes = [1, 2]>(e)  l = Log(s)  y = Sub(x, l)", IMAGE, {}),
    (9, "h = Relu(x)  y = MatMul(h, w)", IMAGE, {"w": normal(6)}),
    # Opsets that ONNX's converter brings to 11.
    (7, 'y = Upsample<scales = [1.0, 1.0, 2.0, 1.5]>(x)  y2 = Upsample<mode = "linear", scales = [1.0, 1.0, 2.5, 2.0]>(x)', IMAGE, {}),
    (9, 'y = Upsample(x, w)  y2 = Slice<starts = [1, -4], ends = [3, 99], axes = [1, 3]>(x)  y3 = Softmax<axis = 2>(x)', IMAGE, {"w": floats(1, 1, 3, 2)}),
    (10, 'y = Resize(x, w)  y2 = Resize<mode = "linear">(x, w)', IMAGE, {"w": floats(1, 1, 0.6, 1.7)}),
    (7, 'y = Pad<pads = [0, 0, 1, 2, 0, 1, 0, 0], value = 2.0>(x)  y2 = Clip<min = -0.5>(x)  y3 = Dropout(x)', IMAGE, {}),
    (8, "y = BatchNormalization<spatial = 1>(x, a, b, c, d)  f = Flatten<axis = 3>(x)  y2 = Gemm<transB = 1>(f, w, a)", IMAGE, VECTORS | {"w": normal(4, 6)}),
    (7, 'y = MaxPool<kernel_shape = [2, 3], strides = [2, 2]>(x)  y2 = AveragePool<kernel_shape = [3, 2], auto_pad = "SAME_UPPER">(x)  y3 = LRN<size = 3, alpha = 0.5>(x)', IMAGE, {}),
    (9, 'y = ConvTranspose<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, w)  y2 = ConvTranspose<output_shape = [10, 12], strides = [2, 2]>(x, w)', IMAGE, {"w": normal(4, 3, 3, 3)}),
    (10, "h = Cast<to = 10>(x)  c = Clip<min = -0.5, max = 6.0>(h)  p = Pad<pads = [0, 0, 1, 2, 0, 1, 0, 0], value = 2.0>(c)  y = Cast<to = 1>(p)", IMAGE.round(), {}),
    (8, "h = Cast<to = 11>(x)  y = Pad<pads = [0, 0, 1, 2, 0, 1, 0, 0], value = 2.0>(h)", IMAGE, {}),
    # Integers and indices.
    (14, "u = Cast<to = 2>(x)  y = ReduceMin(u)  i = Cast<to = 3>(x)  y2 = ReduceMax(i)", WHOLE, {}),
    (13, 'y = MatMul(x, w)  y2 = Einsum<equation = "i,ij,kj">(x, w, w)', WHOLE, {"w": np.arange(30).reshape(15, 2) ** 3}),
    (14, "u = Cast<to = 2>(x)  p = Mul(u, u)  q = Sub(u, p)  y = Div(q, w)  y2 = ArgMax(q)", WHOLE, {"w": np.uint8(3)}),
    (13, "s = Mul(x, x)  y = ReduceL2(s)  m = ReduceMax(x)  y2 = Pad(x, w, m)  y3 = Pad(x, w, v)", WHOLE, {"w": [1, 2], "v": 2**60 + 1}),
    (11, "y = OneHot<axis = 0>(x, w, v)  y2 = NonZero(x)", WHOLE, {"w": 5, "v": floats(2, 7)}),
    (12, 'y = Einsum<equation = "ijik->kji">(x)  y2 = Einsum<equation = "i...ij,j">(x, w)', normal(3, 2, 3, 4), {"w": normal(4)}),
    (12, "y = Hardmax(x)  y2 = LpNormalization<p = 1, axis = 1>(x)  y3 = GlobalLpPool<p = 3>(x)", IMAGE, {}),
    (18, "y = LpPool<p = 3, kernel_shape = [2, 1, 3], strides = [1, 2, 2], pads = [1, 0, 0, 0, 0, 2]>(x)", VOLUME, {}),
    (12, "p, i = MaxPool<kernel_shape = [2, 3], strides = [2, 3]>(x)  y = MaxUnpool<kernel_shape = [2, 3], strides = [2, 3]>(p, i)", normal(2, 3, 4, 6), {}),
    (18, "y = Col2Im<strides = [2, 1], pads = [1, 0, 0, 1], dilations = [1, 2]>(x, a, b)", normal(2, 8, 12), {"a": [5, 5], "b": [2, 2]}),
    (13, "y = Div(x, w)  y2 = Mod(x, w)  y3 = Mod<fmod = 1>(x, w)  y4 = ReduceMean<axes = [0]>(y)", WHOLE, {"w": [[3], [-4]]}),
    (13, "y = Gather<axis = 1>(w, x)", WHOLE, {"w": normal(2, 8)}),
    (13, "y = Slice(x, a, b, c, d)", IMAGE, {"a": [-99, 99], "b": [-99, -2**63], "c": [1, -1], "d": [-1, -2]}),
    (13, "y = GatherND<batch_dims = 1>(x, w)  y2 = GatherElements<axis = 1>(x, v)", IMAGE, {"w": [[[1, -1]], [[-4, 2]]], "v": [[[[-1, 2]]]]}),
    (11, 'y = Pad(x, w)  y2 = Pad<mode = "reflect">(x, w)  y3 = Pad<mode = "edge">(x, v)', IMAGE, {"w": [0, 0, 2, -1, 0, 0, -1, 3], "v": [0, 1, 9, 0, 0, 0, 0, 7]}),
    (19, 'y = Pad<mode = "wrap">(x, w, "", v)', IMAGE, {"w": [2, 1, 13, 0], "v": [-1, 1]}),
    (13, "b = Less(x, z)  p = Pad(b, w, v)  y = Cast<to = 1>(p)", WHOLE, {"z": 0, "w": [1, 2], "v": True}),
    (19, 'y = Pad<mode = "wrap">(x, w)  y2 = Pad<mode = "edge">(x, w)  y3 = Pad<mode = "reflect">(x, w)', WHOLE, {"w": [-9, 5]}),
    (13, "y = MeanVarianceNormalization(x)  y2 = MeanVarianceNormalization<axes = [-1]>(x)", IMAGE, {}),
    # An operator that runs by ONNX's definition, which depends on the type of a weight.
    (18, "h = Neg(x)  y = CenterCropPad<axes = [2, 3]>(h, w)", IMAGE, {"w": [3, 9]}),
    # Windows.
    (19, "y = MaxPool<kernel_shape = [6, 2], strides = [2, 2]>(x)  y2 = AveragePool<kernel_shape = [7, 3], strides = [3, 1], pads = [0, 1, 0, 1], count_include_pad = 1>(x)", IMAGE, {}),
    (11, "y = Conv<group = 2, strides = [2], dilations = [2], pads = [3, 0]>(x, w, a)", normal(2, 4, 9), {"w": normal(4, 2, 3), "a": normal(4)}),
    (11, 'y = Conv<auto_pad = "SAME_LOWER", strides = [2, 1]>(x, w)', IMAGE, {"w": normal(3, 4, 2, 4)}),
    (11, "y = Conv<group = 2, strides = [1, 2, 2], pads = [1, 0, 2, 0, 1, 0]>(x, w)", VOLUME, {"w": normal(6, 2, 2, 3, 2)}),
    (11, "y = ConvTranspose<group = 2, strides = [3, 2], pads = [2, 0, 1, 0], output_padding = [2, 1]>(x, w)", IMAGE, {"w": normal(4, 3, 3, 2)}),
    (11, 'y = ConvTranspose<auto_pad = "SAME_LOWER", strides = [2]>(x, w)', normal(2, 4, 5), {"w": normal(4, 3, 5)}),
    (11, "y = ConvTranspose<group = 2, strides = [2, 1, 3], dilations = [1, 2, 1], pads = [1, 0, 2, 0, 1, 0]>(x, w)", VOLUME, {"w": normal(4, 3, 2, 3, 2)}),
    (19, "y = AveragePool<kernel_shape = [3, 3], strides = [3, 2], pads = [1, 1, 1, 1], ceil_mode = 1, count_include_pad = 1>(x)", IMAGE, {}),
    (11, "y = AveragePool<kernel_shape = [2, 3], strides = [2, 2], pads = [0, 2, 0, 0], ceil_mode = 1>(x)", IMAGE, {}),
    (19, "y = AveragePool<kernel_shape = [2], strides = [2], ceil_mode = 1, count_include_pad = 1>(x)", normal(1, 2, 5), {}),
    (11, "y = AveragePool<kernel_shape = [2, 3], pads = [0, 1, 1, 2], count_include_pad = 1>(x)", IMAGE, {}),
    (13, 'y = Resize<nearest_mode = "floor">(x, "", w)', normal(1, 1, 10, 9), {"w": floats(1, 1, 0.7, 1 / 3)}),
    (12, "y, y2 = MaxPool<kernel_shape = [2, 3], strides = [2, 2], dilations = [2, 1], pads = [1, 0, 0, 1], ceil_mode = 1>(x)", IMAGE, {}),
    (12, "y, y2 = MaxPool<kernel_shape = [2, 2, 3], storage_order = 1>(x)  y3 = GlobalMaxPool(x)", VOLUME, {}),
    (11, 'y = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(x, r, w)', IMAGE, {"r": NONE, "w": floats(1, 1, 2, 3)}),
    (11, 'y = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(x, r, w)', IMAGE, {"r": NONE, "w": floats(1, 1, 41, 2)}),
    (11, 'y = Resize<coordinate_transformation_mode = "tf_half_pixel_for_nn", nearest_mode = "floor">(x, r, r, w)', IMAGE, {"r": NONE, "w": [2, 4, 8, 5]}),
    (13, 'y = Resize<mode = "linear", coordinate_transformation_mode = "align_corners">(x, "", "", w)', IMAGE, {"w": [2, 4, 9, 4]}),
    (13, 'y = Resize<mode = "linear">(x, "", w)  y2 = Resize<mode = "cubic">(x, "", w)', IMAGE, {"w": floats(1, 1, 1.5, 0.75)}),
    (13, 'y = Resize<mode = "linear">(x, "", w)', VOLUME, {"w": floats(1, 1, 2, 2, 0.5)}),
]
# fmt: on


@pytest.mark.parametrize(("opset", "body", "x", "weights"), NODES, ids=[x[1][:50] for x in NODES])
def test_nodes(compare, opset, body, x, weights):
    compare(single(body, opset, x, **weights))[1](x=x)


@pytest.mark.parametrize(
    ("product", "root", "is_gelu"),
    [
        ("p = Mul(x, g)  y = Mul(p, half)", 2, True),
        ("p = Mul(half, g)  y = Mul(x, p)", 2, True),
        ("p = Mul(x, half)  y = Mul(p, g)", 3, False),
        ("p = Mul(d, g)  y = Mul(p, half)", 2, False),
    ],
)
def test_gelu_in_pieces(compare, product, root, is_gelu):
    numbers = {"root": floats(root**0.5)[0], "one": floats(1)[0], "half": floats(0.5)[0]}
    body = f"d = Div(x, root)  e = Erf(d)  g = Add(e, one)  {product}"
    model, check = compare(single(body, 13, IMAGE, **numbers))
    check(x=IMAGE)
    names = [x.op.name for x in model.program([IMAGE], place="cpu").instructions]
    assert (names == ["gelu"]) == is_gelu


def spelled(**attrs):
    return ", ".join(f"{name} = {json.dumps(value)}" for name, value in attrs.items())


def random_window(rng):
    rank = int(rng.integers(1, 4))
    draw = lambda low, high, count=rank: rng.integers(low, high + 1, count).tolist()  # noqa: E731
    kind = rng.choice(["Conv", "ConvTranspose", "MaxPool", "AveragePool"])
    kernel, x = draw(2, 3), normal(2, 4, *draw(5, 8))
    attrs = {"kernel_shape": kernel, "strides": draw(1, 3)}
    if rng.random() < 0.3:
        attrs["auto_pad"] = str(rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"]))
        attrs["strides"] = draw(1, 2)  # onnxruntime pads by a negative amount beyond the kernel
    else:
        attrs |= {"pads": draw(0, 1, 2 * rank), "dilations": draw(1, 2)}
    if "Conv" in kind:
        return single(
            f"y = {kind}<{spelled(group=2, **attrs)}>(x, w)", 19, x, w=normal(4, 2, *kernel)
        ), x
    attrs["ceil_mode"] = int("pads" in attrs and rng.integers(2))
    if kind == "AveragePool" and rng.integers(2):
        attrs |= {"count_include_pad": 1, "dilations": [1] * rank}
    return single(f"y = {kind}<{spelled(**attrs)}>(x)", 19, x), x


def random_resize(rng):
    pick = lambda words: str(rng.choice(words.split()))  # noqa: E731
    attrs = spelled(
        mode=pick("nearest nearest linear cubic"),
        nearest_mode=pick("floor ceil round_prefer_floor round_prefer_ceil"),
        coordinate_transformation_mode=pick(
            "half_pixel pytorch_half_pixel asymmetric align_corners"
        ),
    )
    x = normal(1, 2, *rng.integers(4, 13, 2).tolist())
    if rng.integers(2):
        scales = floats(1, 1, *rng.choice([1 / 3, 0.5, 0.7, 1.5, 2, 3], 2))
        return single(f'y = Resize<{attrs}>(x, "", w)', 19, x, w=scales), x
    return single(f'y = Resize<{attrs}>(x, "", "", w)', 19, x, w=[1, 2, *rng.integers(1, 20, 2)]), x


@pytest.mark.parametrize("draw", [random_window, random_resize])
@pytest.mark.parametrize("seeds", [range(40), pytest.param(range(40, 400), marks=pytest.mark.slow)])
def test_random_attributes(compare, draw, seeds):
    for seed in seeds:
        model, x = draw(np.random.default_rng(seed))
        print(seed, model.graph.node[0])  # shown if it fails
        compare(model)[1](x=x)


DECODER = """
g (int64[batch, length] ids) => (float[batch, length, 11] y) {
    shape = Shape(ids)
    length = Gather(shape, one)
    position = Range(zero, length, one)
    words = Gather(table, ids)
    places = Gather(table, position)
    sum = Add(words, places)
    x = LayerNormalization(sum, scale)
    by_head = Concat<axis = 0>(shape, heads)
    split = Reshape(x, by_head)
    q = Transpose<perm = [0, 2, 1, 3]>(split)
    k = Transpose<perm = [0, 2, 3, 1]>(split)
    scores = MatMul(q, k)
    column = Unsqueeze(position, last)
    is_past = LessOrEqual(position, column)
    masked = Where(is_past, scores, lowest)
    weights = Softmax(masked)
    mixed = MatMul(weights, q)
    back = Transpose<perm = [0, 2, 1, 3]>(mixed)
    joined = Reshape(back, keep)
    transposed = Transpose(table)
    y = MatMul(joined, transposed)
}"""


@pytest.fixture
def decoder():
    numbers = {"zero": 0, "one": 1, "heads": [2, 4], "last": [-1], "keep": [0, 0, -1]}
    return lambda: model_of(
        DECODER, table=normal(11, 8), scale=normal(8), lowest=np.float32(-np.inf), **numbers
    )


def test_batch_and_sequence_change_from_call_to_call(place, compare, decoder):
    model, check = compare(decoder(), place)
    assert model.inputs["ids"].shape == (-1, -1)
    rng = np.random.default_rng(0)
    for shape in [(2, 5), (1, 1), (3, 9), (2, 5), (2, 5)]:
        check(ids=rng.integers(11, size=shape))


def test_shapes_leave_no_integer_arithmetic_to_the_place(compare, decoder, place):
    model, inputs = compare(decoder())[0], [np.zeros((2, 5), np.int64)]
    program, run = model.program(inputs), calls_on(model, inputs, parse_place(place))
    made = {x.dtype.name for each in run.instructions for x in run.metas_of(each.outputs) if x}
    assert made == {"float32"}
    assert {"embedding", "layer_norm", "softmax"} <= {x.op.name for x in program.instructions}


def test_a_negative_id_counts_from_the_end(compare, decoder, place):
    check = compare(decoder(), place)[1]
    for ids in ([[0, -1]], [[3, 4]], [[-11, 10, -2]]):
        check(ids=np.array(ids))


@pytest.mark.parametrize("bad", [-12, 11])
def test_an_id_outside_the_table_is_an_error(compare, decoder, bad):
    with pytest.raises(PlaceopsError, match="out of range"):
        compare(decoder())[0].run([np.array([[0, bad]])])


def test_batch_and_image_sizes_change_from_call_to_call(place, compare):
    text = """
    g (float[n, 4, h, w] x) => (float[n, 3] y) {
        c = Conv<pads = [1, 1, 1, 1]>(x, filter, a)
        b = BatchNormalization(c, a, b0, c0, d)
        r = Relu(b)
        p = MaxPool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>(r)
        size = Shape(x)
        up = Resize<mode = "linear">(p, "", "", size)
        sum = Mul(up, x)
        pooled = GlobalAveragePool(sum)
        flat = Flatten(pooled)
        y = Gemm<transB = 1>(flat, head)
    }"""
    vectors = dict(zip(["a", "b0", "c0", "d"], VECTORS.values(), strict=True))
    _, check = compare(
        model_of(text, 13, filter=normal(4, 4, 3, 3), head=normal(3, 4), **vectors), place
    )
    for shape in [(1, 4, 6, 6), (3, 4, 5, 8), (1, 4, 6, 6)]:
        check(x=normal(*shape))


def test_an_input_that_decides_a_shape_may_change(place, compare):
    text = "g (float[4, 6] x, int64[2] shape) => (float[a, b] y) { y = Reshape(x, shape) }"
    _, check = compare(model_of(text), place)
    for shape in [(2, 12), (-1, 3), (2, 12), (0, 6)]:
        check(x=normal(4, 6), shape=np.array(shape))


def test_a_uint8_image_with_quantized_and_unused_weights(compare, place):
    graph = """g (uint8[N, 4, 5, 3] x) => (float[N, 3, 4, 5] y, uint8[N, 3, 4, 5] z) {
        t = Transpose<perm = [0, 3, 1, 2]>(x)  f = Cast<to = 1>(t)  g = Cast<to = 1>(w)
        y = Mul(f, g)  z = Max(t, least) }"""
    weights = {
        "w": np.int8([-128, -1, 0, 3, 127]),
        "least": np.uint8(130),
        "unused": np.uint8([1, 255]),
    }
    _, check = compare(model_of(graph, **weights), place)
    for batch in (1, 2):
        check(x=np.random.default_rng(batch).integers(256, size=(batch, 4, 5, 3), dtype=np.uint8))


@pytest.mark.parametrize("code", [17, 19], ids=["e4m3fn", "e5m2"])
def test_a_cast_to_float8_saturates_by_default(compare, place, code):
    x = floats(0, 1e-9, 2**-9, 1.0625, 1.1875, 447, 470, 500, 6e4, 7e4, 1e30, np.nan)
    x = np.concatenate([x, -x])
    _, check = compare(single(f"q = Cast<to = {code}>(x)  y = Cast<to = 1>(q)", 21, x), place)
    check(x=x)
