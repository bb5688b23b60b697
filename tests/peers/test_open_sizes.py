"""Seeded ONNX models that compute with their open sizes, as exporters write them."""

import itertools
import random
import re

import numpy as np
import pytest

from placeops import InvalidArgumentError, PlaceopsError, load, to_numpy
from tests.program.test_symbolic import seeds

from .onnx_files import model_of, saved

pytestmark = pytest.mark.peers

_rng = np.random.default_rng(0)
WEIGHTS = {
    "matrix": _rng.standard_normal((4, 4), np.float32) / 2,
    "table": _rng.standard_normal((9, 4), np.float32),
    "filters": _rng.standard_normal((4, 4, 3), np.float32) / 3,
    "double": np.float32([1, 1, 2]),
    "lowest": np.float32(-np.inf),
    "nothing": np.float32(0),
    **{f"i{n}": np.int64(n) for n in range(4)},
    **{f"v{n}": np.int64([n]) for n in range(5)},
    "last": np.int64([-1]),
    "end": np.int64([2**63 - 1]),
    "front": np.int64([-(2**63)]),
}
# Each goes from X and Y, both [batch, length, 4], to Z. B, N and M hold X's batch and both lengths.
_CHANNELS = "a = Transpose<perm=[0,2,1]>(X); {}; Z = Transpose<perm=[0,2,1]>(b)"
_SCALAR = "n = Squeeze(N); m = Squeeze(M)"
STEPS = [
    "Z = Add(X, Y)",
    "a = MatMul(X, matrix); Z = Tanh(a)",
    "Z = Concat<axis=1>(X, Y)",
    "Z = Transpose<perm=[1,0,2]>(X)",
    "a = Mul(B, N); s = Concat<axis=0>(v1, a, v4); Z = Reshape<allowzero=1>(X, s)",
    "s = Concat<axis=0>(v0, last, v4); Z = Reshape(X, s)",
    "h = Div(N, v2); Z = Slice(X, h, end, v1)",
    "h = Mod(N, v3); Z = Slice(X, v0, h, v1)",
    "h = Sub(M, v3); Z = Slice(X, h, N, v1)",
    "h = Sub(M, v4); g = Div(h, v3); Z = Slice(X, g, end, v1)",
    "h = Min(N, M); Z = Slice(X, h, front, v1, last)",
    "Z = Gather<axis=1>(X, last)",
    "a = Slice(table, v0, N); Z = Add(X, a)",
    f"{_SCALAR}; r = Range(i0, n, i1); a = Gather(table, r); Z = Add(X, a)",
    f"{_SCALAR}; k = Neg(n); r = Range(k, i0, i1); a = Gather(table, r); Z = Add(X, a)",
    f"{_SCALAR}; r = Range(i1, n, i2); Z = Gather<axis=1>(X, r)",
    "f = Cast<to=1>(M); r = Sqrt(f); Z = Mul(X, r)",
    "f = Cast<to=1>(N); r = Sqrt(f); h = Cast<to=7>(r); Z = Slice(X, v0, h, v1)",
    "a = ReduceMean(X, v1); s = Concat<axis=0>(last, M, v4); e = Equal(s, last); "
    "t = Where(e, v1, s); b = Expand(a, t); Z = Add(b, Y)",
    "s = Concat<axis=0>(v1, M, v1); Z = Tile(X, s)",
    "s = Concat<axis=0>(v0, M, v0, v0, v1, v0); Z = Pad(X, s)",
    "Z = CumSum(X, i1)",
    "k = Transpose<perm=[0,2,1]>(Y); a = MatMul(X, k); s = Concat<axis=0>(N, M); "
    "o = ConstantOfShape<value=bool[1] {1}>(s); t = Trilu<upper=0>(o); "
    "b = Where(t, a, lowest); w = Softmax(b); Z = MatMul(w, Y)",
    f"{_SCALAR}; q = Range(i0, n, i1); r = Range(i0, m, i1); c = Unsqueeze(q, v1); "
    "t = LessOrEqual(r, c); u = Where(t, nothing, lowest); k = Transpose<perm=[0,2,1]>(Y); "
    "a = MatMul(X, k); b = Add(a, u); w = Softmax(b); Z = MatMul(w, Y)",
    _CHANNELS.format("b = Conv<pads=[1,1], strides=[2]>(a, filters)"),
    _CHANNELS.format('b = Conv<auto_pad="SAME_UPPER", strides=[2]>(a, filters)'),
    _CHANNELS.format("b = ConvTranspose<strides=[2]>(a, filters)"),
    _CHANNELS.format("b = MaxPool<kernel_shape=[2], strides=[2]>(a)"),
    _CHANNELS.format("b = AveragePool<kernel_shape=[3], strides=[2], pads=[1,1]>(a)"),
    _CHANNELS.format("b = AveragePool<kernel_shape=[2], strides=[2], ceil_mode=1>(a)"),
    _CHANNELS.format('b = Resize<mode="linear">(a, "", double)'),
]


def graph_text(seed, x_shape, y_shape):
    rng, values, lines = random.Random(seed), ["x", "y"], []
    for k in range(rng.randint(1, 4)):
        names = {"X": values[-1], "Y": rng.choice([values[-1], rng.choice(values)])}
        sizes = "B = Shape<end=1>(X); N = Shape<start=1, end=2>(X); M = Shape<start=1, end=2>(Y)"
        step = f"{sizes}; {rng.choice(STEPS)}".replace("; ", "\n")
        lines.append(
            re.sub(r"\b[A-Za-z]\b", lambda x, k=k, n=names: n.get(x[0], f"{x[0]}_{k}"), step)
        )
        values.append(f"Z_{k}")
    x_shape, y_shape = (", ".join(map(str, each)) for each in (x_shape, y_shape))
    body = "\n".join(lines)
    return f"g (float[{x_shape}] x, float[{y_shape}] y) => (float[?, ?, 4] {values[-1]}) {{{body}}}"


def outcome(model, inputs, place):
    try:
        return to_numpy(*model.run(inputs, place=place).values())
    except PlaceopsError as error:
        return error


def check(seed, place, folder, onnxruntime):
    """Returns how many shapes onnxruntime could judge."""
    rng, judged = random.Random(seed), 0
    names = rng.choice([["b", "n", "b", "m"], ["b", "n", "b", "n"], ["?"] * 4])
    proto = model_of(graph_text(seed, [*names[:2], 4], [*names[2:], 4]), **WEIGHTS)
    model, options = load(saved(folder, proto)), onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_reuse = False  # which trusts the names of sizes
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    for _ in range(10):
        batch, length = rng.choice([0, 1, 2, 2, 3, 4]), rng.choice([0, 1, 4, *range(2, 12)])
        shapes = (batch, length, 4), (batch, rng.choice([length, rng.randrange(8)]), 4)
        inputs = [np.random.default_rng(seed).standard_normal(x, np.float32) for x in shapes]
        fixed = load(saved(folder, model_of(graph_text(seed, *shapes), **WEIGHTS)), optimize=False)
        found, expected = outcome(model, inputs, place), outcome(fixed, inputs, place)
        label = f"{seed}: {shapes}"
        if isinstance(expected, Exception) or isinstance(found, Exception):
            assert (type(found), str(found)) == (type(expected), str(expected)), label
            continue
        limits = {"rtol": 0, "atol": 2e-5 * np.abs(np.nan_to_num(expected)).max(initial=1)}
        np.testing.assert_allclose(found, expected, **limits, err_msg=label, strict=True)
        if found.size and all(x.size for x in inputs) and np.isfinite(found).all():
            try:
                (theirs,) = session.run(None, dict(zip("xy", inputs, strict=True)))
            except Exception:  # it refuses some empty tensors
                continue
            np.testing.assert_allclose(found, theirs, **limits, err_msg=label, strict=True)
            judged += 1
    assert not any("failure" in each for each in model.why_traced()), seed
    return judged


@pytest.mark.places("cpu", "npu")
@pytest.mark.slow_on("npu-opencl")
@pytest.mark.parametrize("first", seeds(2, 0, 30))
def test_random_models(first, place, tmp_path, peer):
    count = 30 if place == "cpu" else 8
    numbers = range(30 * first, 30 * first + count)
    assert sum(check(seed, place, tmp_path, peer("onnxruntime")) for seed in numbers) > 2 * count


@pytest.mark.places("cpu", "npu")
@pytest.mark.slow_on("npu-opencl")
@pytest.mark.parametrize("node", ["MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1, "])
def test_a_pool_with_ceil_mode_is_traced_once(node, place, tmp_path, peer):
    for kernel, stride in itertools.product([1, 2, 3], repeat=2):
        for pads in itertools.product(range(kernel), repeat=2):
            attrs = f"kernel_shape=[{kernel}], strides=[{stride}], pads={list(pads)}, ceil_mode=1"
            text = f"g (float[1, 2, n] x) => (float[1, 2, ?] y) {{y = {node}{attrs}>(x)}}"
            proto = model_of(text, opset=22)
            model = load(saved(tmp_path, proto))
            session = peer("onnxruntime").InferenceSession(proto.SerializeToString())
            for n in range(7, 13):
                inputs = {"x": _rng.standard_normal((1, 2, n), np.float32)}
                found, (expected,) = outcome(model, inputs, place), session.run(None, inputs)
                np.testing.assert_allclose(found, expected, 0, 1e-6, err_msg=text, strict=True)
            if pads[0] == pads[1] or "count" not in node:  # or else it needs a table of counts
                assert model.why_traced() == ["the first call"], text


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_a_resize_by_sizes_keeps_an_empty_axis_and_cannot_fill_one(mode, tmp_path, peer):
    peer("onnx")
    text = f"""g (float[b, 2, h, w] x) => (float[b, 2, 4, 4] y) {{
        a = Shape<end=2>(x)  s = Concat<axis=0>(a, v4, v4)  y = Resize<mode="{mode}">(x, "", "", s)
    }}"""
    model = load(saved(tmp_path, model_of(text, **WEIGHTS)))
    assert model.run([np.ones((0, 2, 5, 2), "f")])["y"].shape == (0, 2, 4, 4)
    with pytest.raises(InvalidArgumentError, match="an axis of 0 cannot become 4"):
        model.run([np.ones((1, 2, 0, 2), "f")])


def test_a_files_name_for_a_size_is_never_run(tmp_path, peer):
    peer("onnx")
    proto = model_of("g (float[a, b, c, d] x) => (float[?] y) {y = Reshape(x, last)}", **WEIGHTS)
    names = ["exit(3)", "lambda", "s0", "tokens"]
    for size, name in zip(proto.graph.input[0].type.tensor_type.shape.dim, names, strict=True):
        size.dim_param = name
    model = load(saved(tmp_path, proto))
    for n in (2, 3, 4):
        assert model.run([x := np.ones((n, n + 1, 2, 5), "f")])["y"].shape == (x.size,)
    assert "float32[s0, s1, s2, tokens]" in str(model.program([x]))
    assert model.why_traced() == ["the first call"]


def test_settings_are_no_weights(tmp_path, peer):
    peer("onnx")
    graph = """g (float[1, 4, n] x) => (float[1, 4, ?] y) {
        a = Conv(x, filters)
        y = Resize(a, "", double)
    }"""
    names = "filters", "double", "lowest", "v1"
    assert list(
        load(saved(tmp_path, model_of(graph, **{x: WEIGHTS[x] for x in names}))).weights
    ) == ["filters"]


def test_constant_nodes_are_weights_only_in_a_file_with_no_others(tmp_path, peer):
    peer("onnx")
    graph = """g (float[n, 4] x) => (float[n, 4] y) {{
        half = Constant<value=float[1] {{0.5}}>()
        a = Mul(x, half)
        y = {}
    }}"""
    both = model_of(graph.format("MatMul(a, matrix)"), matrix=WEIGHTS["matrix"])
    assert list(load(saved(tmp_path, both)).weights) == ["matrix"]
    assert list(load(saved(tmp_path, model_of(graph.format("Relu(a)")))).weights) == ["half"]
