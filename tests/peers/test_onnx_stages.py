"""Branches, sizes that depend on data, and random numbers, against onnxruntime and NumPy."""

import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import placeops
from placeops import InvalidArgumentError, capture, load, to_numpy
from placeops.models import traces
from placeops.testing import check_backend
from tests.peers.onnx_files import model_of, saved
from tests.peers.test_onnxruntime import compare, floats, normal  # noqa: F401

pytestmark = [pytest.mark.peers, pytest.mark.places("cpu", "npu")]

# ruff: noqa: E501, F811 - a graph keeps its lines, and `compare` is a fixture

GATE = """g (float[n, 4] x) => (float[a, b] y) {
    h = MatMul(x, w)  total = ReduceSum<keepdims = 0>(x)  is_positive = Greater(total, zero)
    shape = Shape(x)
    r = If(is_positive) <
        then_branch = t () => (float[a, b] r1) { r1 = Mul(h, x) },
        else_branch = e () => (float[a, b] r2) {
            top = ReduceMax<keepdims = 0>(x)  has_one = Greater(top, zero)
            r2 = If(has_one) <
                then_branch = tt () => (float[a, b] r3) { r3 = Concat<axis = 0>(h, x) },
                else_branch = ee () => (float[a, b] r4) { r4 = Expand(top, shape) }> }>
    y = Relu(r) }"""
SELECT = """g (float[n, 4] x) => (int64[2, k] at, float[k] y, float[n, 4] z, float[m] ramp) {
    h = Mul(x, x)  is_large = Greater(x, zero)  at = NonZero(is_large)  rows = Transpose(at)
    y = GatherND(h, rows)  negated = Neg(y)  z = ScatterND(x, rows, negated)
    size = ReduceSum<keepdims = 0>(h)  whole = Ceil(size)  end = Cast<to = 7>(whole)
    steps = Range(start, end, step)  count = Size(steps)  last = Cast<to = 1>(count)
    ramp = Range(zero, last, one) }"""


def gate():
    return model_of(GATE, 13, w=normal(4, 4), zero=np.float32(0))


def select():
    return model_of(SELECT, 13, zero=np.float32(0), one=np.float32(1), start=0, step=1)


def test_a_branch_on_data_is_traced_once_for_each_path(compare, place):
    model, check = compare(gate(), place)
    for rows in (2, 3, 5):
        x = abs(normal(rows, 4))
        for given in (x, -x, np.where(x == x.max(), 0.01, -x)):
            check(x=given)
    assert len(model.why_traced()) == 3
    assert "'If' read [False]" in model.why_traced()[1]


def test_a_branch_on_a_size_is_decided_while_tracing(compare, place):
    text = """g (float[n, m] x) => (float[] y) {
        shape = Shape(x)  m = Gather(shape, one)  is_one = Equal(m, one)
        y = If(is_one) <then_branch = t () => (float[n] s) { s = Squeeze(x, axes) },
                        else_branch = e () => (float[n, m] i) { i = Neg(x) }> }"""
    model, check = compare(model_of(text, 13, one=1, axes=[1]), place)
    for shape in [(3, 1), (3, 2), (4, 5), (2, 1)]:
        check(x=normal(*shape))
    assert len(model.why_traced()) == 2
    doubled = capture(lambda x: model.run([x])["y"] * 2)
    np.testing.assert_array_equal(doubled(normal(3, 1)), normal(3, 1)[:, 0] * 2)


def test_a_count_becomes_a_symbol(compare, place):
    model, check = compare(select(), place)
    for rows in (5, 6, 9, 7):
        check(x=normal(rows, 4))
    assert model.why_traced() == ["the first call"]
    for x in (-abs(normal(3, 4)), floats([0, 0, 0.5, 0]), normal(0, 4), normal(4, 4)):
        check(x=x)


@pytest.mark.places("npu")
@pytest.mark.usefixtures("edge")
def test_stages_hand_on_int32_for_int64(place, peer, tmp_path):
    model, x = load(saved(tmp_path, select())), normal(5, 4)
    for ours, theirs in zip(
        model.run([x], place=place).values(), model.run([x]).values(), strict=True
    ):
        np.testing.assert_allclose(to_numpy(ours), theirs, rtol=1e-6)


def test_only_the_count_comes_to_the_host(place, peer, tmp_path, monkeypatch):
    model, x = load(saved(tmp_path, select())), placeops.to_place(normal(5, 4), place)
    read, to_host = [], placeops.models.model.to_numpy
    monkeypatch.setattr(placeops.models.model, "to_numpy", lambda x: read.append(x) or to_host(x))
    results = model.run([x]).values()
    assert [each.shape for each in read] == [(), ()]
    assert {placeops.place_of(each) for each in (*read, *results)} == {placeops.place_of(x)}


def test_a_setting_that_keeps_changing_is_read_and_becomes_a_symbol(compare, place):
    text = "g (int64 n) => (float[n] y) { r = Range(zero, n, one)  y = Cast<to = 1>(r) }"
    model, check = compare(model_of(text, zero=0, one=1), place)
    for n in range(2, 40):
        check(n=np.array(n))
    assert len(model.why_traced()) == traces.MAX_SETTINGS + 1


def test_threads_take_their_own_paths_and_stages_are_dropped(compare, monkeypatch):
    monkeypatch.setattr(traces, "MAX_STAGES", 3)
    check = compare(gate())[1]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda k: check(x=normal(k % 7 + 1, 4) + k % 3 - 1), range(60)))


def test_stages_do_not_pile_up(peer, tmp_path, monkeypatch):
    monkeypatch.setattr(traces, "MAX_STAGES", 3)
    text = (
        "g (float[2] x) => (float[k] y) { end = ReduceSum<keepdims = 0>(x)  y = Range(a, end, b) }"
    )
    model = load(saved(tmp_path, model_of(text, a=np.float32(0), b=np.float32(1))))
    made, stage = weakref.WeakSet(), traces.Stage
    monkeypatch.setattr(traces, "Stage", lambda *given: made.add(x := stage(*given)) or x)
    for k in range(12):  # a float has a stage for each value
        assert len(model.run([floats(k, 0.5)])["y"]) == k + 1
    gc.collect()
    assert len(made) <= 4


def test_the_program_of_one_run_and_its_check(place, peer, tmp_path):
    path, x = saved(tmp_path, gate()), abs(normal(3, 4))
    model = pickle.loads(pickle.dumps(load(path)))
    names = [[each.op.name for each in model.program([y]).instructions] for y in (x, -x)]
    assert names == [["matmul", "multiply", "relu"], ["reduce_max", "expand", "relu"]]
    report = check_backend(
        place, model=saved(tmp_path, select()), inputs={"x": x - 0.5}, quick=True
    )
    assert report.ok, report


def test_a_trace_cannot_wait_for_a_value(peer, tmp_path):
    model = load(saved(tmp_path, gate()))
    with pytest.raises(InvalidArgumentError, match="depends on the values of the input 'x'"):
        capture(lambda x: model.run([x]))(normal(2, 4))
    assert model.run([normal(2, 4)])["y"].shape[1] == 4


def test_what_one_branch_reads_does_not_bind_another(peer, tmp_path):
    text = """g (float[n] x) => (float[] y) {
        n = Size(x)  is_long = Greater(n, five)
        y = If(is_long) <then_branch = t () => (float[] p) { p = Mul(x, w) },
            else_branch = e () => (float[] q) { m = Greater(x, w)  v = Compress(x, m)  q = Mul(v, w) }> }"""
    model, short = load(saved(tmp_path, model_of(text, five=5, w=floats(2)))), floats(1, 3, 4)
    scaled = capture(lambda key: model.run([short], seed=key)["y"])
    assert scaled(np.int32([0, 0])).tolist() == [6, 8]
    traced = capture(lambda x: model.run([x])["y"])
    np.testing.assert_array_equal(traced(normal(8)), 2 * normal(8))
    with pytest.raises(InvalidArgumentError, match="depends on the values of the input 'x'"):
        traced(short)


def test_an_error_in_a_later_stage_names_its_node(peer, tmp_path):
    text = "g (float[n] x) => (float[k] y) { at = NonZero(x)  y = Reshape(at, w) }"
    model = load(saved(tmp_path, model_of(text, w=[2, 2])))
    with pytest.raises(InvalidArgumentError, match=r"'Reshape'.*\(1, 3\) does not fit"):
        model.run([floats(1, 0, 2, 3)])
    assert model.run([floats(1, 1, 0, 2, 3)])["y"].tolist() == [[0, 1], [3, 4]]


NOISE = """g (float[n] x) => (float[n] a, float[n] b, float[n] c, float[n] d, bool[n] kept, int64[1, k] e) {
    a = RandomNormalLike<mean = 3.0, scale = 2.0>(x)  b = RandomUniformLike<low = 1.0, high = 5.0>(x)
    c = Bernoulli(x)  e = NonZero(c)  d, kept = Dropout(x, ratio, training) }"""


@pytest.fixture
def noisy(peer, tmp_path):
    return load(saved(tmp_path, model_of(NOISE, ratio=np.float32(0.2), training=True)))


def test_random_nodes_have_their_distributions(noisy, place):
    x = np.full(40_000, 0.25, np.float32)
    a, b, c, d, kept, e = map(to_numpy, noisy.run([x], place=place, seed=1).values())
    found = [a.mean(), a.std(), b.mean(), b.std(), c.mean(), kept.mean()]
    np.testing.assert_allclose(found, [3, 2, 3, 4 / 12**0.5, 0.25, 0.8], rtol=0.03)
    assert abs(np.corrcoef([a, b, c, kept]) - np.eye(4)).max() < 0.025
    np.testing.assert_allclose(d, kept * x / 0.8, rtol=1e-6)
    np.testing.assert_array_equal(e, np.nonzero(c))
    np.testing.assert_array_equal(b, noisy.run([x], seed=1)["b"])


def test_each_call_draws_anew_unless_it_has_a_seed(noisy):
    x = np.full(64, 0.25, np.float32)
    runs = [noisy.run([x], seed=seed) for seed in (None, None, 2**40, 0, 0)]
    for name in ("a", "kept"):
        assert len({each[name].tobytes() for each in runs}) == 4
    with pytest.raises(InvalidArgumentError, match="seed must be"):
        noisy.run([x], seed=0.5)


def test_a_captured_function_takes_the_seed_as_an_argument(peer, tmp_path):
    model = load(saved(tmp_path, model_of("g (float[n] x) => (float[n] y) { y = Bernoulli(x) }")))
    x, keys = np.full(64, 0.5, np.float32), np.int32([[1, 2], [1, 3]])
    draw = capture(lambda x, key: model.run([x], seed=key)["y"])
    assert (draw(x, keys[0]) != draw(x, keys[1])).any()
    np.testing.assert_array_equal(draw(x, keys[1]), model.run([x], seed=keys[1])["y"])
    only_key = capture(lambda key: model.run([x], seed=key)["y"])
    np.testing.assert_array_equal(only_key(keys[1]), draw(x, keys[1]))
    on_npu = placeops.to_place(keys[1], "npu")
    np.testing.assert_array_equal(model.run([x], seed=on_npu)["y"], draw(x, keys[1]))
    with pytest.raises(InvalidArgumentError, match="Give `seed`"):
        capture(lambda x: model.run([x]))(x)


@pytest.mark.parametrize("center", [0, 1])
def test_non_max_suppression(compare, place, center):
    text = f"""g (float[b, n, 4] boxes, float[b, c, n] scores) => (int64[k, 3] y, int64[m, 3] z) {{
        y = NonMaxSuppression<center_point_box = {center}>(boxes, scores, most, iou, least)
        z = NonMaxSuppression<center_point_box = {center}>(boxes, scores, few, iou) }}"""
    numbers = {"most": [2**63 - 1], "few": [3], "iou": floats(0.3), "least": floats(0.2)}
    check = compare(model_of(text, **numbers), place)[1]
    for samples, count in [(2, 60), (2, 0)]:
        boxes = abs(normal(samples, count, 4)) + center
        check(boxes=boxes, scores=normal(samples, 3, count))
    # Each box overlaps only its neighbours, so each sweep settles just one.
    left = np.arange(20, dtype="f")[:, None] * floats(0.4, 0, 0.4 * (1 - center), 0)
    check(
        boxes=(left + floats(0, 0, 1, 1))[None],
        scores=np.linspace(1, 0.5, 20, dtype="f")[None, None],
    )


@pytest.mark.parametrize("attrs", ["", "<sorted = 0>", "<axis = 0>", "<axis = -1, sorted = 0>"])
def test_unique(compare, place, attrs):
    text = f"g (float[n, m] x) => (float[] y, int64[] a, int64[] b, int64[] c) {{ y, a, b, c = Unique{attrs}(x) }}"
    check = compare(model_of(text), place)[1]
    for shape in [(9, 2), (2, 9)]:
        check(x=normal(*shape).round())
