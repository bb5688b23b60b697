"""`check --model`: the verdict on a whole model, the ranking of its failures, and its reports."""

import dataclasses
import json
import re
import shutil
import tracemalloc
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import placeops
from examples.toy_device import toy_device
from examples.toy_device.toy_device import ToyArray, ToyBackend
from placeops import TensorMeta, run_op
from placeops.cli import main
from placeops.models.graph import Graph, Node
from placeops.testing import check_backend, load_json, save_html, save_json, save_markdown
from placeops.testing.model.distance import distance
from tests.checker.lossy_device import truncated
from tests.support import CONVNET, randn

pytestmark = pytest.mark.usefixtures("scratch_registry")
WHOLE = ["model/*"]


def chain(layers, shape=(-1, 8), dtype="float32", outputs=1):
    """A model of (name, function, *weights) in a row. Its outputs are those of the last layers."""
    nodes, weights = [], {}
    for k, (name, function, *arrays) in enumerate(layers):
        weights |= (own := {(k, j): x for j, x in enumerate(arrays)})
        nodes.append(Node("layer", name, (k, *own), (k + 1,), {"function": function}))
    results = {f"y{j}": len(layers) - j for j in range(outputs)}
    return Graph({"x": (0, TensorMeta(shape, dtype))}, results, weights, nodes, apply)


def apply(tracer, node, inputs):
    return [node.attrs["function"](*inputs)]


def dense(name, rows=8, columns=8, seed=0, dtype="float32"):
    weight = randn(rows, columns, seed=seed) / np.float32(rows**0.5)
    return name, lambda x, w: x @ w, weight.astype(placeops.registry.as_dtype(dtype))


def op(name, **attrs):
    return name, lambda x: run_op(name, x, **attrs)


@pytest.fixture
def check(monkeypatch):
    def check(graph, place="toy", x=None, **options):
        monkeypatch.setattr(
            "placeops.testing.check.load", lambda _, **k: placeops.Model(graph, **k)
        )
        inputs = {} if x is None else {"x": x}
        return check_backend(place, model="net", inputs=inputs, **options)

    return check


def toy(**hooks):
    placeops.register_backend(type("Mine", (ToyBackend,), hooks)())


def spoil(name, change, **declared):
    """`change(result, *inputs)` stands in for a float32 primitive of the example device."""

    def primitive(*inputs, **attrs):
        return change(toy_device.PRIMITIVES[name](*inputs, **attrs), *inputs)

    register = placeops.register_kernel(
        name, device="toy", dtypes=["float32"], name="mine", priority=9, **declared
    )
    register(toy_device.as_kernel(primitive))


def drifting(out, x):
    return out * (1 + 9e-5 * np.sign(np.sin(1000 * x)))


def drops_last_term(out, x, w):
    return out - x[..., -1:] * w[-1] if len(w) == 9 else out


CLASSIFIER = [dense("first", 8, 9), op("softmax"), dense("second", 9, 8), op("tanh")]
X = randn(3, 8)


def classifier_in_float64(x, last_term=True):
    first, second = (CLASSIFIER[k][2].astype(float) for k in (0, 2))
    powers = np.exp(x.astype(float) @ first)
    kept = slice(None if last_term else -1)
    return np.tanh((powers / powers.sum(-1, keepdims=True))[:, kept] @ second[kept])


def relative(x, exact):
    return np.linalg.norm(x - exact) / np.linalg.norm(exact)


def test_a_bug_comes_before_drift_and_the_reports_say_so(check, tmp_path):
    toy()
    spoil("exp", drifting)
    spoil("matmul", drops_last_term)
    layers = [*CLASSIFIER]
    layers[2] = ("</title><script>&", *layers[2][1:])
    report = check(chain(layers), x=X)
    assert [each.op for each in report.failures] == ["matmul", "softmax", "model"]
    exact, wrong = classifier_in_float64(X), classifier_in_float64(X, last_term=False)
    bug, drift, _ = report.failures
    assert bug.effect == pytest.approx(relative(wrong, exact), rel=1e-4)
    assert 1e-5 < drift.effect < 1e-3
    first = report.verdict.outputs[0]
    assert (first.calls, first.passed) == ("first call", False)
    assert first.error == pytest.approx(relative(wrong, exact), rel=1e-2)
    cosine = np.vdot(wrong, exact) / np.linalg.norm(wrong) / np.linalg.norm(exact)
    assert first.cosine == pytest.approx(cosine, abs=1e-4)
    assert 1e-8 < first.sound_error < 2e-7
    errors = [each.error for each in report.verdict.along]
    assert errors[0] < 1e-6 < errors[1] < 1e-3 < errors[2]
    assert str(report).startswith("matmul/")
    assert f"{first.error:.1e}" in str(report)

    save_json([report], tmp_path / "report.json")
    (loaded,) = load_json(tmp_path / "report.json")
    assert (loaded.verdict, loaded.failures) == (report.verdict, report.failures)
    save_markdown([loaded], tmp_path / "report.md")
    assert "FAILED" in (tmp_path / "report.md").read_text()
    save_html([loaded], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "<script>" not in page
    assert page.index("<summary>matmul") < page.index("<summary>softmax")
    svg = ElementTree.fromstring(re.search("<svg.*</svg>", page, re.S)[0])
    sound, device = (
        [tuple(map(float, x.split(","))) for x in line.get("points").split()]
        for line in svg.iter("polyline")
    )
    marks = [(float(x.get("cx")), float(x.get("cy"))) for x in svg.findall("*[@class='failing']")]
    assert marks == [device[2], device[1]]
    heights = np.array([device[0][1] - y for _, y in device[1:3]])
    decades = np.log10(np.array(errors[1:3]) / errors[0])
    assert heights[0] / heights[1] == pytest.approx(decades[0] / decades[1], rel=0.01)
    assert sound[2][1] > device[2][1]
    assert any("</title><script>&" in x.text for x in svg.iter("title"))


def test_a_declared_error_is_a_sound_device_s_too(check):
    toy()
    spoil("exp", drifting, rtol=1e-4)
    report = check(chain(CLASSIFIER), x=X)
    assert report.ok, report
    assert report.declared == ["exp/float32/mine: rtol=0.0001"]
    assert all(1e-6 < x.sound_error < x.limit < 2e-3 for x in report.verdict.outputs)


def test_a_matrix_unit_that_truncates_is_sound(check):
    toy()
    spoil("matmul", lambda out, x, w: truncated(x) @ truncated(w), precision="tf32")
    layers = [x for k in range(12) for x in (dense(f"dense{k}", 64, 64, seed=k), op("abs"))]
    report = check(chain(layers, (16, 64)), cases=WHOLE)
    assert report.ok, report
    assert all(4 * x.sound_error < x.error < x.limit < 5 * x.error for x in report.verdict.outputs)


def test_errors_that_each_pass_may_add_up_to_a_failure(check):
    toy()
    spoil("sin", lambda out, x: out * np.float32(1 + 6 * 2**-23))
    deep = chain([op("sin")] * 150, (512,))
    x = np.abs(randn(512)) / 100
    assert check(deep, x=x, cases=["sin/*/call-0", "sin/*/call-149"]).ok
    (failure,) = check(deep, x=x, cases=WHOLE).failures
    assert (failure.check, failure.message[:9]) == ("values", "in call 1")


@pytest.mark.parametrize("precision", [None, "float16"])
def test_a_wrong_pass_does_not_pass_as_a_sound_device_s_error(check, monkeypatch, precision):
    def scaling(program, *_):
        constants = {k: x * np.float32(1.01) for k, x in program.constants.items()}
        return dataclasses.replace(program, constants=constants)

    options = {"place": "cpu", "x": X, "cases": WHOLE, "precision": precision}
    assert check(chain(CLASSIFIER, X.shape), **options).ok
    monkeypatch.setattr("placeops.program.traced.optimized", scaling)
    assert [x.check for x in check(chain(CLASSIFIER, X.shape), **options).failures] == ["passes"]


def attention(x, w):
    return x + run_op("softmax", (x @ w) @ x.mT / 4) @ x


ENCODER = [
    ("embedding", lambda ids, table: table.take(ids + 1, 0), randn(50, 16)),
    ("attention", attention, dense("", 16, 16)[2]),
    dense("up", 16, 64),
    op("gelu"),
    dense("down", 64, 16),
    ("pick", lambda x: x.argmax(-1)),
]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("where", "precision"),
    [
        *(("cpu", x) for x in (None, "float16", "bfloat16")),
        *(("default", x) for x in (None, "float16")),
        ("edge", "float16"),
    ],
)
def test_a_sound_device_passes(check, request, where, precision):
    if where == "edge":
        request.getfixturevalue("edge")
    ids = np.random.default_rng(0).integers(49, size=(2, 12))
    graph, place = chain(ENCODER, (-1, -1), "int64", outputs=2), "cpu" if where == "cpu" else "npu"
    report = check(graph, place, ids, precision=precision)
    assert report.ok, report
    assert report.verdict.second_shapes == "'x' [3, 11]"
    assert len(report.verdict.along) == len(report.results) - 1
    eps = {None: 2**-23, "float16": 2**-10, "bfloat16": 2**-7}[precision]
    states = [each for each in report.verdict.outputs if each.output == "y1"]
    assert len(states) == 3
    assert all(eps / 8 < each.sound_error < each.limit < 50 * eps for each in states)


@pytest.mark.usefixtures("edge")
def test_an_id_that_a_device_cannot_store_is_refused(check):
    with pytest.raises(placeops.InvalidArgumentError, match="the input 'x' holds 4294967296"):
        check(chain(ENCODER[:1], (-1,), "int64"), "npu", np.array([2**32, 1]))
    with pytest.raises(placeops.InvalidArgumentError, match=r"'square'.*out of range"):
        check(chain([("square", lambda x: x * x)], (-1,), "int64"), "npu", np.array([2**20, 1]))


def miscompiling(is_wrong, change=lambda out: out * np.float32(1.01)):
    def compile_program(self, program, steps):
        def wrong(step):
            return lambda *inputs: ToyArray(change(step.function(*inputs).memory))

        pairs = enumerate(steps)
        return [x._replace(function=wrong(x)) if is_wrong(program, k) else x for k, x in pairs]

    toy(compile_program=compile_program)


DEEP = [x for k in range(3) for x in (dense(f"dense{k}", seed=k), (f"tanh{k}", op("tanh")[1]))]


@pytest.mark.parametrize("step", [0, 3, 5])
def test_a_fault_of_compile_program_is_bisected(check, step):
    miscompiling(lambda program, k: k == step)
    report = check(chain(DEEP, (3, 8)), cases=WHOLE)
    (failure,) = report.failures
    assert failure.message.startswith("in call 2 of the model")
    assert f"compile_program. It shows once that gets step {step}, " in failure.message
    assert f"'{DEEP[step][0]}'" in report.verdict.miscompiled
    assert [each.passed for each in report.verdict.outputs] == [True, False]
    assert "the model at a second shape: its shapes are fixed" in report.unchecked


def test_drift_does_not_hide_a_fault_of_compile_program(check):
    miscompiling(lambda program, k: k == 2, np.negative)
    spoil("tanh", drifting)
    (failure,) = check(chain(DEEP, (3, 8)), cases=WHOLE).failures
    assert all(x in failure.message for x in ("in call 1 ", "And in call 2 ", "gets step 2, "))


def test_a_fault_of_compile_program_comes_before_drift(check):
    miscompiling(lambda program, k: k == 2)
    spoil("tanh", drifting)
    first, *others = check(chain(DEEP, (3, 8))).failures
    assert (first.op, {each.op for each in others}) == ("model", {"tanh"})
    assert first.effect > 1e-3 > others[0].effect


def test_a_wrong_pass_of_the_back_end_is_named(check):
    def scaling(program, place):
        constants = {k: x * np.float32(1.01) for k, x in program.constants.items()}
        return dataclasses.replace(program, constants=constants)

    toy(passes=(scaling,))
    (failure,) = check(chain(DEEP, (3, 8))).failures
    assert failure.message.endswith("look in the back end's passes.")


@pytest.mark.parametrize(
    ("kept", "words"), [(lambda x: x[:-1], "no step for .*tanh"), (lambda x: None, "a list")]
)
def test_steps_that_are_not_the_whole_program_are_an_error(kept, words):
    toy(compile_program=lambda self, program, steps: kept(steps))
    model = placeops.Model(chain(DEEP, X.shape))
    with pytest.raises(placeops.InvalidArgumentError, match=f"toy's compile_program .*{words}"):
        [model.run([X], place="toy") for _ in range(3)]


@pytest.mark.filterwarnings("ignore::placeops.FallbackWarning")
def test_a_fallback_lets_the_whole_model_be_judged(check, monkeypatch):
    monkeypatch.delitem(toy_device.PRIMITIVES, "tanh")
    toy()
    report = check(chain(CLASSIFIER), x=X)
    assert (report.ok, report.verdict) == (False, None)
    assert "the whole model, which needs a fallback for those" in report.unchecked
    assert check(chain(CLASSIFIER), x=X, fallback="cpu").ok
    spoil("matmul", drops_last_term)
    failures = check(chain(CLASSIFIER), x=X, fallback="cpu").failures
    assert [each.op for each in failures] == ["matmul", "model"]


def test_a_copy_that_changes_values_is_not_blamed_on_a_kernel(check):
    toy(from_numpy=lambda self, x, index: ToyArray(np.where(x > 2, 0, x) if x.ndim else x.copy()))
    failure, *_ = check(chain([op("tanh")]), x=X + 2, cases=["tanh/*"]).failures
    assert "a copy to the device and back changes x" in failure.message


def test_a_compiler_that_is_wrong_only_at_a_second_shape(check):
    miscompiling(lambda program, k: k == 3 and program.metas[program.inputs[0]].shape[0] == 4)
    report = check(chain(DEEP), x=X, cases=WHOLE)
    assert [x.calls for x in report.verdict.outputs if not x.passed] == ["second shape"]
    assert all(x in report.failures[0].message for x in ("at 'x' [4, 8]", "step 3, ", "'tanh1'"))


def test_a_kernel_that_is_wrong_only_at_a_second_shape(check):
    toy()
    spoil("matmul", lambda out, x, w: drops_last_term(out, x, w) if len(x) > 3 else out)
    (failure,) = check(chain(CLASSIFIER), x=X).failures
    assert failure.message.startswith("in call 10 of the model, at 'x' [4, 8]")
    assert "matmul is wrong in node 'second'" in failure.message


def test_drift_does_not_hide_a_kernel_that_is_wrong_at_a_second_shape(check):
    toy()
    spoil("exp", drifting)
    spoil("matmul", lambda out, x, w: drops_last_term(out, x, w) if len(x) > 3 else out)
    first, drift = check(chain(CLASSIFIER), x=X).failures
    assert "matmul is wrong in node 'second'" in first.message
    assert drift.op == "softmax"
    assert "would pass with rtol" in drift.message  # and not with a matrix unit's precision


def test_a_buffer_that_is_stale_from_its_second_use(check):
    def compile_program(self, program, steps):
        """Adds to an accumulator that it never clears."""
        sums = np.zeros((3, 8), np.float32)

        def accumulate(*inputs):
            return ToyArray(np.add(sums, steps[2].function(*inputs).memory, out=sums).copy())

        return [x._replace(function=accumulate) if k == 2 else x for k, x in enumerate(steps)]

    toy(compile_program=compile_program)
    (failure,) = check(chain(DEEP, (3, 8)), cases=WHOLE).failures
    assert failure.message.startswith("in call 3 of the model")
    assert "gets step 2, " in failure.message


def test_a_second_shape_is_one_that_the_model_takes(check):
    toy()
    quarters = chain([("fold", lambda x: x.reshape(x.shape[0], x.shape[1] // 4, 4).exp())], (2, -1))
    report = check(quarters, cases=WHOLE)
    assert report.ok, report
    assert report.verdict.second_shapes == "'x' [2, 16]"


ARGMAX = [dense("scores", 64, 50, dtype="float16"), ("pick", lambda x: x.argmax(-1))]


@pytest.mark.thorough
def test_near_ties_may_fall_either_way(check):
    x = randn(4000, 64, dtype="float16")
    report = check(chain(ARGMAX, x.shape, "float16", outputs=2), "cpu", x, cases=WHOLE)
    assert report.ok, report
    picks, _, scores, _ = report.verdict.outputs
    assert 0 < picks.error < picks.limit < 0.05
    assert (picks.cosine, scores.output) == (None, "y1")
    assert 1e-4 < scores.error < scores.limit < 3e-3


def test_one_wrong_index_fails(check):
    miscompiling(lambda program, k: k == 1, lambda out: out + (np.arange(out.size) == 7))
    (failure,) = check(chain([dense("scores"), ARGMAX[1]], (99, 8)), cases=WHOLE).failures
    assert "differs in 1.01% of its elements" in failure.message
    assert "'y0'[7] is" in failure.message


def test_one_wrong_element_of_many_fails_in_16_bits(check):
    def change(out):
        out[5, 5] += out.dtype.type(0.05)
        return out

    miscompiling(lambda program, k: program.instructions[k].outputs == program.outputs, change)
    layers = [dense("scores", 8, 200), ("narrow", lambda x: x.astype("float16"))]
    (failure,) = check(chain(layers, (200, 8)), cases=WHOLE).failures
    assert "a largest error" in failure.message


@pytest.mark.parametrize("change", [np.nan_to_num, lambda out: np.where(out > 0, np.inf, out)])
def test_what_is_finite_must_agree(check, change, tmp_path):
    miscompiling(lambda program, k: True, change)
    report = check(chain([op("log")], (99,)), cases=WHOLE)
    assert [each.passed for each in report.verdict.outputs] == [True, False]
    assert "disagree on what is finite" in report.failures[0].message
    save_json([report], tmp_path / "report.json")
    rows = json.loads((tmp_path / "report.json").read_text())["reports"][0]["verdict"]["outputs"]
    assert rows[1]["error"] is None


def test_the_plot_gives_nan_no_number(check, tmp_path):
    toy()
    spoil("tanh", lambda out, x: out * np.float32("nan"))
    save_html([check(chain(CLASSIFIER), x=X)], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    svg = ElementTree.fromstring(re.search("<svg.*</svg>", page, re.S)[0])
    height = float(svg.find("*[@class='failing']").get("cy"))
    labels = [x.text for x in svg.iter("text") if abs(float(x.get("y", 0)) - height) < 5]
    assert labels == ["NaN, ∞"]


def test_outputs_that_are_all_nan_pass_nothing(check):
    toy()
    report = check(chain([op("log")], (9,)), x=-np.ones(9, np.float32), cases=WHOLE)
    assert ([each.status for each in report.results], report.ok) == (["skipped"], False)


def test_a_model_that_overflows_its_precision_is_not_ok(check):
    toy()
    x = np.linspace(0, 100, 101, dtype=np.float32)
    report = check(chain([op("exp"), op("log")], (101,)), x=x, cases=WHOLE)
    (failure,) = report.failures
    assert failure.check == "range"
    assert failure.message.startswith("12 of 101 elements")
    assert "first shows at log, in node 'log'" in failure.message
    first = report.verdict.outputs[0]
    assert (first.error, first.sound_error, first.passed) == (None, None, False)


def test_a_model_that_underflows_its_precision_is_not_ok(check):
    graph = chain([("shrink", lambda x: x * 1e-8), dense("product"), ("grow", lambda x: x * 1e8)])
    assert check(graph, "cpu", X, cases=WHOLE, precision="bfloat16").ok
    (failure,) = check(graph, "cpu", X, cases=WHOLE, precision="float16").failures
    assert (failure.check, "in node 'product'" in failure.message) == ("range", True)


@pytest.mark.parametrize("fill", [-1e4, -1e9, -3e38, -np.inf])
def test_a_mask_s_fill_hides_no_error(fill):
    exact = np.where(np.arange(99) % 3, fill, randn(99).astype(float))
    wrong = np.where(exact == fill, exact, exact * 1.1)
    assert 0.05 < distance(wrong, exact, np.dtype("float32")).error < 0.11


@pytest.mark.thorough
def test_memory_does_not_grow_with_depth(check):
    def peak(depth):
        layers = [dense(f"dense{k}", 256, 256, seed=k) for k in range(depth)]
        graph, x = chain(layers, (256, 256)), randn(256, 256)
        tracemalloc.start()
        try:
            assert check(graph, x=x).ok
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    toy()
    peak(1)
    # A layer has a weight, of which the device must hold one copy, and a result as large.
    assert (peak(12) - peak(4)) / 8 < 1.25 * 256 * 256 * 4


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("fault", "words"), [("crash", "was killed (Segmentation fault)"), ("hang", "no answer within")]
)
def test_a_crash_or_a_hang_is_a_failure(fault, words, monkeypatch, tmp_path):
    monkeypatch.setenv("FAULT", fault)
    device, path = tmp_path / f"{fault}_device.py", tmp_path / "report.json"
    shutil.copy(Path(__file__).with_name("crashing_compiler.py"), device)  # a module loads once
    options = ["--import", str(device), "--timeout", "10", "--json", str(path), "--case", *WHOLE]
    assert main(["check", "--place", "toy", "--model", str(CONVNET), *options]) == 1
    (failure,) = load_json(path)[0].failures
    assert failure.check == "crash"
    assert failure.message.startswith("in call 2 of the model: ")
    assert words in failure.message
    assert ("= maximum(" in failure.message) == (fault == "crash")
