"""A loaded model: its inputs, signatures and weights, on a small net that Paddle saved."""

import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import placeops
from examples.toy_device import toy_device
from placeops import InvalidArgumentError, Model, TensorMeta, load, to_numpy, value_and_grad
from placeops.models import tracer
from placeops.models.graph import Graph, Node
from placeops.models.inputs import seeded_inputs
from placeops.models.lowering.einsum import einsum
from placeops.program.storage import is_mapped
from placeops.program.traced import Traced
from tests import limited_device
from tests.released import toy_device as released
from tests.support import CONVNET, randn

with np.load(CONVNET.with_suffix(".npz")) as stored:
    X, Y = stored["x"], stored["y"]


def assert_right(model, x=X, expected=Y, **options):
    (y,) = model.run([x], **options).values()
    np.testing.assert_allclose(to_numpy(y), expected, rtol=1e-5, atol=1e-6, strict=True)
    return y


def test_it_matches_paddle_at_each_batch_size(place):
    model = load(CONVNET)
    for count in (len(X), 1, 1, len(X), 0):
        y = assert_right(model, X[:count], Y[:count], place=place)
        assert placeops.place_of(y) == place
    assert placeops.place_of(assert_right(model, placeops.to_place(X, place))) == place


@pytest.mark.parametrize("device", [toy_device, released], ids=["example", "first release"])
def test_a_device_of_primitives_runs_it(scratch_registry, device):
    placeops.register_backend(device.ToyBackend())
    assert_right(load(CONVNET), place="toy")


def test_a_repeated_call_is_bound_once(monkeypatch):
    model, bind, bound = load(CONVNET), Traced.bind, []
    monkeypatch.setattr(Traced, "bind", lambda *given: bound.append(1) or bind(*given))
    for _ in range(3):
        assert_right(model)
    assert len(bound) == 1


def scaled(tracer, node, inputs):
    x, other = inputs
    return [x * other if node.kind == "scale" else x.reshape(tracer.values_of(other + 0))]


def small_model(shape_size=2):
    metas = {"x": TensorMeta((-1, 4), "float32"), "shape": TensorMeta((shape_size,), "int64")}
    nodes = [
        Node("scale", "a", ("x", "w"), ("t",), {}),
        Node("view", "\x1b[2J", ("t", "shape"), ("y",), {}),
    ]
    weights = {"w": np.arange(4, dtype=np.float32)}
    inputs = {name: (name, meta) for name, meta in metas.items()}
    return Model(Graph(inputs, {"y": "y", "w": "w", "x": "x"}, weights, nodes, scaled))


def test_a_device_with_no_int64_takes_such_an_input_from_the_host_or_as_int32(scratch_registry):
    limited_device.register_device()
    model, x, shape = small_model(), randn(2, 4), np.array([4, 2])
    on_device = placeops.to_place(shape.astype("int32"), "box")
    for given in (shape, on_device, shape):
        y = model.run([x, given], place="box")["y"]
        np.testing.assert_array_equal(to_numpy(y), (x * np.arange(4, dtype="f")).reshape(4, 2))
    with pytest.raises(InvalidArgumentError, match="stands for int64 only in a run on box"):
        model.run([x, on_device], place="cpu")
    with pytest.raises(InvalidArgumentError, match=r"is int32.*but the model takes int64"):
        model.run([x, shape.astype("int32")], place="box")


def test_an_input_that_decides_a_shape_joins_the_signature():
    model, x = small_model(), randn(2, 4)
    for shape in ([2, 4], [4, 2], [8, 1], [4, 2]):
        outputs = model.run({"shape": shape, "x": x})
        assert list(outputs) == ["y", "w", "x"]
        np.testing.assert_array_equal(
            outputs["y"], (x * np.arange(4, dtype="f")).reshape(shape), strict=True
        )
    assert [each.op.name for each in model.program([x, [4, 2]]).instructions] == [
        "multiply",
        "reshape",
    ]


def test_a_result_that_is_a_weight_is_still_the_caller_s():
    model = small_model()
    for _ in range(3):
        w = model.run([randn(2, 4), [2, 4]])["w"]
        assert w.tolist() == [0, 1, 2, 3]
        w[:] = 9


@pytest.mark.places("npu")
def test_weights_move_once(place, monkeypatch):
    backend, uploaded = placeops.registry.get_backend(place), []
    upload = backend.from_numpy
    monkeypatch.setattr(
        backend, "from_numpy", lambda x, index: uploaded.append(x.shape) or upload(x, index)
    )
    model = small_model()
    for rows in (1, 2, 3, 2):
        model.run([randn(rows, 4), [rows, 4]], place=place)
    assert uploaded.count((4,)) == 1


def test_a_large_weight_survives_paging_out_and_pickling():
    weight, x = randn(1, 2**15), randn(2, 1)
    nodes = [Node("scale", "a", ("x", "w"), ("y",), {})]
    inputs, weights = {"x": ("x", TensorMeta.of(x))}, {"w": weight.copy()}
    model = Model(Graph(inputs, {"y": "y"}, weights, nodes, scaled))
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert all(map(is_mapped, each.program([x], place="cpu").constants.values()))
        for place in ("cpu", "npu") * 3:
            np.testing.assert_array_equal(to_numpy(each.run([x], place=place)["y"]), x * weight)


def test_another_signature_holds_no_copy_of_the_weights():
    weight, meta = randn(1, 2**20), TensorMeta((-1, 1), "float32")
    nodes = [Node("scale", "a", ("x", "w"), ("y",), {})]
    model = Model(Graph({"x": ("x", meta)}, {"y": "y"}, {"w": weight}, nodes, scaled))
    placeops.run_op("multiply", randn(2, 1), weight)  # to load the kernel
    tracemalloc.start()
    for rows in (1, 2, 3):
        model.run([randn(rows, 1)])
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < weight.nbytes


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        (randn(2, 4), "a dict or a list"),
        ([randn(2, 4)], "got 1 inputs"),
        ({"x": randn(2, 4), "size": [2, 4]}, "takes: 'x', 'shape'"),
        ([randn(2, 5), [2, 5]], r"takes float32\[-1, 4\]"),
        ([np.ones((2, 4)), [2, 4]], "never cast"),
        ([randn(2, 4), [3, 3]], r"node '\\x1b\[2J' of kind 'view': reshape: .* does not fit"),
    ],
)
def test_bad_inputs(inputs, words):
    with pytest.raises(InvalidArgumentError, match=words):
        small_model().run(inputs)


def test_a_large_input_may_not_decide_a_shape():
    with pytest.raises(InvalidArgumentError, match="limit is 4,096"):
        small_model(5000).run([randn(2, 4), np.ones(5000, int)])


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("a.pdparams", "pickle"),
        ("a.pdmodel", "no such file"),
        ("a.pt", "pickle.*\n.*torch.export"),
        ("a.bin", "neither"),
        ("a.json", "(?i)no such file"),
    ],
)
def test_files_that_are_not_opened(tmp_path, name, words):
    with pytest.raises(InvalidArgumentError, match=words):
        load(tmp_path / name)


def test_it_pickles_and_serves_threads():
    model = load(CONVNET)
    assert_right(model, place="npu")
    copy = pickle.loads(pickle.dumps(model))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: assert_right(copy, X[:n], Y[:n]), [1, 2] * 8))


def test_its_gradient_in_the_input():
    model = load(CONVNET)

    def loss(x):
        (y,) = model.run([x]).values()
        return y[:, 0].sum()

    x_grad = value_and_grad(loss)(X)[1]
    step = 1e-3 * x_grad / np.linalg.norm(x_grad)
    slope = (loss(X + step) - loss(X - step)) / 2
    np.testing.assert_allclose(slope, (x_grad * step).sum(), rtol=0.02)


def test_seeded_inputs_share_a_named_size():
    meta, names = TensorMeta((-1, -1), "float32"), {"x": ["b", "n"], "mask": ["n", "other"]}
    model = Model(Graph({x: (x, meta) for x in names}, {"y": "x"}, {}, [], scaled, names))
    assert seeded_inputs(model, {}, {"x": (2, 5)}, 0)["mask"].shape == (5, 32)


def test_computed_constants_have_a_limit(monkeypatch):
    monkeypatch.setattr(tracer, "MAX_MADE_BYTES", 20)
    with pytest.raises(InvalidArgumentError, match="computed constants"):
        small_model().run([randn(2, 4), [2, 4]])


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bnd,bmd->bnm", [(2, 3, 4), (2, 5, 4)]),
        ("...ij, ...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("ab,bc,cd,a->d", [(2, 3), (3, 4), (4, 5), (2,)]),
        ("ba", [(2, 3)]),
        ("ij,k->", [(2, 3), (4,)]),
    ],
)
def test_einsum(equation, shapes):
    operands = [randn(*shape, dtype="float64") for shape in shapes]
    ours = placeops.capture(lambda *tensors: einsum(equation, tensors))(*operands)
    np.testing.assert_allclose(ours, np.einsum(equation, *operands), rtol=1e-12)


def test_a_call_prints_no_array_for_a_message_that_it_does_not_need():
    model, printed = load(CONVNET), []
    with np.printoptions(formatter={"all": lambda value: printed.append(value) or "?"}):
        assert_right(model)
        with pytest.raises(InvalidArgumentError, match=r"list of arrays, got <float32\["):
            model.run(X)
    assert not printed
