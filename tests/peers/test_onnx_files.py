"""What an ONNX file may hold besides nodes, and files that are bad."""

import hashlib
import os
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from placeops import InvalidArgumentError, NotFoundError, PlaceopsError, load
from placeops.models.inputs import seeded_inputs
from tests.peers.onnx_files import model_of, outputs_of, saved

pytestmark = pytest.mark.peers

X = np.array([1, -2, 3], np.float32)
W = np.array([10, 20, 30], np.float32)
ADD = "g (float[3] x) => (float[3] y) { y = Add(x, w) }"
LOCAL = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'


@pytest.fixture(autouse=True)
def onnx(peer):
    return peer("onnx")


def refusal(path, match, kind=PlaceopsError):
    """The error of loading, which is short and comes before any large allocation."""
    tracemalloc.start()
    try:
        with pytest.raises(kind, match=match) as caught:
            load(path)
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()
    lines = str(caught.value).splitlines()
    assert len(lines) <= 5
    assert all(line.isprintable() for line in lines)
    return str(caught.value)


def graph_of(body):
    return f"g (float[3] x) => (float[3] y) {{ {body} }}"


def test_an_initializer_listed_as_an_input_is_a_weight(tmp_path):
    path = saved(tmp_path, model_of(ADD.replace("x)", "x, float[3] w)", 1), w=W))
    assert list(load(path).inputs) == ["x"]
    np.testing.assert_array_equal(outputs_of(path, X), [X + W])


def test_changing_an_output_leaves_the_weight_behind_it(tmp_path):
    text = "g (float[3] x) => (float[3] y, float[3] w) { y = Identity(x) }"
    model = load(saved(tmp_path, model_of(text, w=W)))
    for _ in range(3):
        y, w = model.run([X]).values()
        np.testing.assert_array_equal([y, w], [X, W])
        w[:] = 0


def test_local_functions_nest_and_take_attributes(tmp_path):
    text = f"""
    {graph_of("h = local.Twice<slope = 0.5>(x)  y = local.Leak(h)")}
    {LOCAL} Twice <slope> (x) => (y) {{ h = local.Leak<a: float = @slope>(x)  y = Add(h, h) }}
    {LOCAL} Leak <a: float = 0.25> (x, low) => (y) {{
        h = LeakyRelu<alpha: float = @a>(x)  y = Clip(h, low) }}
    """
    np.testing.assert_array_equal(outputs_of(saved(tmp_path, model_of(text)), X), [[2, -0.5, 6]])


def test_a_default_holds_where_a_caller_passes_on_an_attribute_that_it_lacks(tmp_path):
    text = f"""
    {graph_of("y = local.Outer(x)")}
    {LOCAL} Outer <slope> (x) => (y) {{ y = local.Leak<a: float = @slope>(x) }}
    {LOCAL} Leak <a: float = 0.25> (x) => (y) {{ y = LeakyRelu<alpha: float = @a>(x) }}
    """
    np.testing.assert_array_equal(outputs_of(saved(tmp_path, model_of(text)), X), [[1, -0.5, 3]])


def test_a_function_of_an_older_opset_keeps_its_meaning(tmp_path):
    text = f"""
    g (float[1, 3, 1] x) => (float[1, 3, 1] y) {{ h = local.New(x)  y = local.Old(h) }}
    {LOCAL} New (x) => (y) {{ y = Identity(x) }}
    {LOCAL.replace("18", "11")} Old (x) => (y) {{ y = Softmax<axis = 0>(x) }}
    """
    (y,) = outputs_of(saved(tmp_path, model_of(text)), X.reshape(1, 3, 1))
    np.testing.assert_allclose(y.ravel(), np.exp(X) / np.exp(X).sum(), rtol=1e-6)


def test_nodes_in_any_order_and_an_output_listed_twice(tmp_path):
    branch = "b () => (float[3] r) {{ r = {}(t)  t = Add(h, w) }}".format
    text = f"""g (float[3] x, bool c) => (float[3] y, float[3] h, float[3] y) {{
        y = If(c) <then_branch = {branch("Neg")}, else_branch = {branch("Abs")}>
        h = Mul(x, x) }}"""
    found = outputs_of(saved(tmp_path, model_of(text, w=W)), X, np.array(True))
    np.testing.assert_array_equal(found, [-(X * X + W), X * X])


def test_an_input_with_no_rank_takes_any(tmp_path):
    text = "g (float[] x) => (float[] y, int64[] s) { y = Neg(x)  s = Shape(x) }"
    model = load(saved(tmp_path, model_of(text)))
    assert (model.inputs["x"].shape, "float32[...]" in repr(model)) == (None, True)
    for shape in [(2, 3), (), (4,), (0, 2), (5, 2), (2, 2, 2)]:
        y, s = model.run([np.ones(shape, "f")]).values()
        np.testing.assert_array_equal(y, -np.ones(shape, "f"), strict=True)
        assert tuple(s) == shape
    assert len(model.why_traced()) == 5
    with pytest.raises(InvalidArgumentError, match="no rank"):
        seeded_inputs(model, {}, {}, 0)
    assert seeded_inputs(model, {}, {"x": (2, 5)}, 0)["x"].shape == (2, 5)


def test_a_pickled_model_runs_without_onnx_and_a_file_asks_for_it(tmp_path):
    path = saved(tmp_path, model_of(ADD, w=W))
    code = """
import pickle, sys
sys.modules["onnx"] = None
import placeops
model, x = pickle.load(sys.stdin.buffer)
print(model.run([x])["y"])
try:
    placeops.load(sys.argv[1])
except placeops.PlaceopsError as error:
    print(error)
"""
    command, given = [sys.executable, "-c", code, path], pickle.dumps((load(path), X))
    printed = subprocess.run(command, input=given, capture_output=True, check=True).stdout.decode()
    assert printed.startswith(str(X + W))
    assert "needs the onnx package" in printed


# External data


def external(folder, dims=(3,), **entries):
    model = model_of(ADD)
    tensor = model.graph.initializer.add(name="w", data_type=1, dims=dims, data_location=1)
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    return saved(folder, model)


@pytest.fixture
def folder(tmp_path):
    """Has data.bin, and so does its parent."""
    inner = tmp_path / "model"
    inner.mkdir()
    for each in (tmp_path, inner):
        (each / "data.bin").write_bytes(bytes(8) + W.tobytes())
    return inner


def test_external_data_as_onnx_saves_it(onnx, tmp_path):
    model, path = model_of(graph_of("h = Mul(x, v) y = Add(h, w)"), v=X, w=W), tmp_path / "m.onnx"
    onnx.save(model, path, save_as_external_data=True, location="m.data", size_threshold=0)
    assert W.tobytes() not in path.read_bytes()
    np.testing.assert_array_equal(outputs_of(path, X), [X * X + W])


def test_links_that_stay_in_the_folder_are_followed(folder):
    (folder / "link.bin").symlink_to("data.bin")
    (alias := folder.parent / "alias").symlink_to(folder)
    path = external(alias, location="link.bin", offset=8)
    np.testing.assert_array_equal(outputs_of(path, X), [X + W])


def test_a_model_and_its_data_in_a_hub_s_cache(folder):
    """Both are links into one folder of blobs."""
    (blobs := folder.parent / "blobs").mkdir()
    for each in (external(folder, location="data.bin", offset=8), folder / "data.bin"):
        each.rename(blobs / each.stem)
        each.symlink_to(f"../blobs/{each.stem}")
    np.testing.assert_array_equal(outputs_of(folder / "model.onnx", X), [X + W])
    (folder / "data.bin").unlink()
    (folder / "data.bin").symlink_to("../data.bin")
    refusal(folder / "model.onnx", "outside the model's folder")


@pytest.mark.parametrize("location", ["../data.bin", "{}/data.bin", "link.bin", "up/data.bin"])
def test_external_data_outside_the_folder(folder, location):
    (folder / "link.bin").symlink_to(folder.parent / "data.bin")
    (folder / "up").symlink_to(folder.parent)
    path = external(folder, location=location.format(folder.parent), offset=8)
    refusal(path, "outside the model's folder")


@pytest.mark.parametrize(
    ("entries", "match"),
    [
        ({"location": "absent.bin"}, "missing"),
        ({"location": ""}, "not a regular file"),
        ({"location": "pipe"}, "not a regular file"),
        ({"location": "a\0b"}, "null"),
        ({"offset": 12}, "does not fit"),
        ({"offset": -4}, "does not fit"),
        ({"offset": "four"}, "four"),
        ({"length": 8}, "does not fit"),
        ({"dims": (2**20, 2**20)}, "does not fit"),
    ],
)
def test_external_data_that_is_not_there(folder, entries, match):
    os.mkfifo(folder / "pipe")
    refusal(external(folder, **{"location": "data.bin"} | entries), match)


def test_external_data_that_is_a_git_lfs_pointer(folder):
    (folder / "data.bin").write_text("version https://git-lfs.github.com/spec/v1\n" + "0" * 80)
    refusal(external(folder, location="data.bin", offset=8), "Git LFS pointer")


def test_a_stated_checksum_is_verified(folder):
    data = (folder / "data.bin").read_bytes()
    digest = hashlib.sha1(data).hexdigest().upper()
    path = external(folder, location="data.bin", offset=8, checksum=digest)
    np.testing.assert_array_equal(outputs_of(path, X), [X + W])
    (folder / "data.bin").write_bytes(data[:12] + bytes(len(data) - 12))
    refusal(path, "does not match its checksum")


def test_external_data_may_be_shared_but_not_overlap(onnx, folder):
    model = onnx.load(external(folder, location="data.bin", offset=8), load_external_data=False)
    (twin := model.graph.initializer.add()).CopyFrom(model.graph.initializer[0])
    twin.name = "v"
    np.testing.assert_array_equal(outputs_of(saved(folder, model), X), [X + W])
    twin.external_data[1].value = "4"
    refusal(saved(folder, model), "overlaps")


# Bad files


def test_every_truncation_is_refused(tmp_path):
    model = model_of(ADD, w=W)
    del model.opset_import[1:]
    whole = (path := saved(tmp_path, model)).read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        refusal(path, "ONNX model", InvalidArgumentError)


def test_a_changed_byte_gives_a_result_or_our_error(tmp_path):
    body = "s = Shape(x) h = Expand(w, s) c = Concat<axis = 0>(x, h) y = Softmax<axis = 0>(c)"
    whole = (path := saved(tmp_path, model_of(graph_of(body), w=W))).read_bytes()
    rng, refused = np.random.default_rng(0), 0
    for position in list(range(len(whole))) * 4:
        path.write_bytes(whole[:position] + rng.bytes(1) + whole[position + 1 :])
        try:
            load(path).run([X])
        except PlaceopsError:
            refused += 1
    assert 0 < refused < 4 * len(whole)


@pytest.mark.parametrize(
    ("data", "match"),
    [(pickle.dumps(W), "pickle"), (b"<html>Not found</html>", "not a valid ONNX")],
)
def test_another_kind_of_file(tmp_path, data, match):
    (path := tmp_path / "model.onnx").write_bytes(data)
    refusal(path, match)


def test_a_file_above_the_limit_is_not_read(tmp_path):
    (path := tmp_path / "model.onnx").touch()
    os.truncate(path, 2**31)
    refusal(path, "limit is 2 GiB")


@pytest.mark.parametrize("data", [{"raw_data": W.tobytes()}, {"float_data": W}])
@pytest.mark.parametrize("dims", [(2**20, 2**20), (2,), (-1,), (-1, -3), (3, *[1] * 40)])
def test_sizes_that_the_data_does_not_have(tmp_path, dims, data):
    model = model_of(ADD)
    model.graph.initializer.add(name="w", data_type=1, dims=dims, **data)
    refusal(saved(tmp_path, model), "the tensor 'w'")


def test_deeply_nested_graphs(tmp_path):
    def field(number, payload):
        size = len(payload)
        return (
            bytes([number << 3 | 2, size & 127 | 128, size >> 7 & 127 | 128, size >> 14]) + payload
        )

    graph = b""
    for _ in range(2000):
        graph = field(1, field(5, field(6, graph)))  # a node, its attribute, and that one's graph
    (path := tmp_path / "model.onnx").write_bytes(field(7, graph))
    refusal(path, "not a valid ONNX model")


@pytest.mark.parametrize(
    ("levels", "last", "match"), [(1, "local.F0", "call themselves"), (30, "Neg", "250,000 nodes")]
)
def test_functions_without_end(tmp_path, levels, last, match):
    callees = [*(f"local.F{k}" for k in range(1, levels)), last]
    functions = (
        f"{LOCAL} F{k} (x) => (y) {{ h = {f}(x) y = {f}(h) }}" for k, f in enumerate(callees)
    )
    refusal(saved(tmp_path, model_of(graph_of("y = local.F0(x)") + " ".join(functions))), match)


def test_a_constant_that_inlining_would_multiply(onnx, tmp_path):
    callees = [*(f"local.F{k}" for k in range(1, 12)), "Neg"]
    functions = (
        f"{LOCAL} F{k} (x) => (y) {{ h = {f}(x) y = {f}(h) }}" for k, f in enumerate(callees)
    )
    model = model_of(graph_of("y = local.F0(x)") + " ".join(functions))
    value = onnx.numpy_helper.from_array(np.zeros(2**18, "f"))
    model.functions[-1].node.append(onnx.helper.make_node("Constant", [], ["c"], value=value))
    refusal(saved(tmp_path, model), "256 MiB")


def test_all_that_is_lacking_is_listed_at_once(tmp_path):
    branch = "b () => (float[3] r) { r = SequenceConstruct(x) }"
    body = f"""
        a = Det(x)  b = local.Mine(a)  c = Cast<to = 4>(b)  d = Gelu<approximate = "cubic">(c)
        e = If(d) <then_branch = {branch}, else_branch = {branch}>
        f = SequenceMap<body = {branch}>(e)  y = Nonesuch(f, w)"""
    model = model_of(graph_of(body), 20, w=np.uint32(1))
    assert refusal(saved(tmp_path, model), "not implemented", NotFoundError).splitlines()[1] == (
        "'Det', 'Gelu' with approximate='cubic', 'Nonesuch', "
        "'SequenceConstruct', 'SequenceMap', 'local.Mine', dtype uint16, dtype uint32."
    )


@pytest.mark.parametrize(
    ("body", "opset", "match"),
    [
        ("h = Nonesuch(x) y = Other(h)", 9, "'Nonesuch', 'Other'"),
        ("y = Relu(x)", 99, "opset 99"),
        ("y = Gelu(x)", 18, "'Gelu'"),
        ("y = Relu<slope = 0.5>(x)", 18, "attribute: slope"),
        ("y = Squeeze<axes = [0]>(x)", 13, "attribute: axes"),
        ("y = Softmax<axis = 0.5>(x)", 18, "Expected: 'INT'"),
        ("y = Concat(x, x)", 18, "'axis' is missing"),
        ("y = Add(x)", 18, "input size 1"),
        ('y = Where(x, "", x)', 18, "input 1 is marked single"),
        ("y = Mod<fmod = 2>(x, x)", 18, "fmod=2"),
        ('y = Constant<value_string = "a">()', 18, "value_string"),
        ("y = Neg(h) h = Neg(y)", 18, "depends on its own result"),
        ("y = Neg(x) y = Abs(x)", 18, "'y' is made twice"),
        ("h = Neg(x)", 18, "'y' is read before"),
    ],
)
def test_malformed_nodes(tmp_path, body, opset, match):
    refusal(saved(tmp_path, model_of(graph_of(body), opset)), match)


def test_an_input_and_a_definition_that_are_lacking_are_named(tmp_path):
    body = """h = com.microsoft.MatMulNBits<K = 3, N = 3, block_size = 16>(x, w, w, "", w)
        y = LogCumSumExp(x)"""
    model = model_of(graph_of(body), 29, w=W)
    model.opset_import.add(domain="com.microsoft", version=1)
    assert refusal(saved(tmp_path, model), "not implemented").splitlines()[1:] == [
        "'Scan', 'com.microsoft.MatMulNBits' with the input g_idx.",
        "That includes what defines 'LogCumSumExp'.",
    ]


def test_names_stay_text(tmp_path):
    model = model_of(graph_of("y = Neg(x)"))
    model.graph.node[0].op_type = "\x1b[2J\n" * 10_000
    assert len(refusal(saved(tmp_path, model), r"\\x1b")) < 600


@pytest.mark.parametrize(
    ("body", "w", "match"),
    [
        ("z = Sub(w, w) k = Div(w, w) y = Range(z, w, k)", 2**40, "the limit is 16,777,216"),
        ('y = Resize(x, "", "", w)', [2**40], "the limit is 16,777,216"),
        ('y = Pad<mode = "wrap">(x, w)', [2**40, 0], "memory"),
        ("y = Pad(x, w)", [2**40, 0], "memory"),
        ("y = ConstantOfShape(w)", [2**20, 2**20], "memory"),
        ("y = Expand(x, w)", [2**40, 1], "memory"),
        ("y = Tile(x, w)", [2**40], "memory"),
        ("y = Gather(x, w)", [-4], "out of range"),
        ("y = Reshape(x, w)", [3, 0], "no size"),
        ("y = Add(x, w)", [1], "int64"),
    ],
)
def test_a_node_that_cannot_run_says_why(tmp_path, body, w, match):
    with pytest.raises(PlaceopsError, match=match):
        outputs_of(saved(tmp_path, model_of(graph_of(body), 19, w=np.int64(w))), X)
