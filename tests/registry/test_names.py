"""A user's op wins over a built-in one of its name, and placeops' own code does not notice."""

from dataclasses import replace

import numpy as np
import pytest

import placeops
from examples.toy_device.toy_device import ToyBackend
from placeops import Gradient, InvalidArgumentError, NotFoundError, capture, get_op, run_op, vjp
from placeops.cli import main
from placeops.opdefs.casekit import elementwise
from placeops.program.expansion import _cached_expansion
from placeops.registry.composites import composite_of
from placeops.testing import check_backend, load_json, record, replay, save_json
from placeops.testing.calls import list_calls
from placeops.testing.cases.saved import SavedCase, load_case, save_case
from placeops.testing.samples import Sample, build_sample, cases_for
from tests.support import CONVNET, ROOT, randn

STORED = ROOT / "tests" / "checker" / "format1"
BUILT_IN = [op for op in map(get_op, placeops.list_ops()) if op.builtin]
ON_CPU = {"device": "cpu", "dtypes": ["float32", "float64"]}


@pytest.fixture
def all_taken(scratch_registry):
    """Each built-in name is a user's op with no kernel, so any use of one fails."""
    for op in sorted(BUILT_IN, key=lambda op: op.name):
        placeops.register_op(op.name, **elementwise("x"), aliases=op.aliases)


@pytest.mark.parametrize("name", ["exp", "log"])
def test_a_users_op_takes_the_name(scratch_registry, name):
    x = np.float32([1, 4])
    expected = run_op(name, x)
    placeops.register_op(name, **elementwise("x"))
    placeops.register_kernel(name, **ON_CPU)(lambda ctx, x: x * 10)
    np.testing.assert_array_equal(run_op(name, x), [10, 40])
    np.testing.assert_array_equal(capture(lambda x: run_op(name, x))(x), [10, 40])
    for built_in in (run_op(f"placeops::{name}", x), capture(lambda x: getattr(x, name)())(x)):
        np.testing.assert_array_equal(built_in, expected)
    with pytest.raises(NotFoundError, match="unknown op"):
        run_op(f"{name}_grad", x, x)
    assert {name, f"placeops::{name}", f"placeops::{name}_grad"} <= set(placeops.list_ops())
    with pytest.raises(InvalidArgumentError, match="already registered"):
        placeops.register_op(name, **elementwise("x"))


def test_a_users_grad_op_goes_with_it(scratch_registry):
    x = np.float32([1, 4])
    placeops.register_op(
        "silu", **elementwise("x"), gradient=Gradient(of=["out"], wrt=["x"], reads=["x"])
    )
    placeops.register_kernel("silu", **ON_CPU)(lambda ctx, x: 2 * x)
    placeops.register_kernel("silu_grad", **ON_CPU)(lambda ctx, x, g: 2 * g)
    placeops.register_op("cos_grad", **elementwise("x"))
    np.testing.assert_array_equal(vjp("silu", x)[1](x).x_grad, 2 * x)
    np.testing.assert_array_equal(vjp("cos", x)[1](x).x_grad, -x * np.sin(x))


def test_an_alias_is_taken_alone(scratch_registry):
    less = get_op("less")
    mine = placeops.register_op("mine", **elementwise("x"), aliases=["less_than"])
    assert [get_op(x) for x in ("less_than", "placeops::less_than", "less")] == [mine, less, less]


@pytest.mark.thorough
def test_no_composite_or_rule_reaches_a_users_op(all_taken):
    _cached_expansion.cache_clear()
    for op in BUILT_IN:
        for dtype in {op.dtypes[0], op.dtypes[-1]}:
            composite = composite_of(op, dtype)
            for case in cases_for(op, dtype) if composite else ():
                if case.kind in ("ordinary", "ragged"):
                    sample = build_sample(op, case, dtype)
                    call = placeops.registry.check_call(sample.op, (), sample.inputs | sample.attrs)
                    calls = composite.calls(call[0], "cpu")  # None if it is not traced
                    ops = (
                        [x for x, _ in composite.declared]
                        if calls is None
                        else [x.op for x in calls]
                    )
                    assert all(each.builtin for each in ops), op


@pytest.mark.thorough
def test_programs_and_models_reach_the_built_in_ops(request):
    def loss(x):
        y = run_op("placeops::softmax", x @ x.T).broadcast_to((2, 3, 3))
        return (y.where(~(y <= 0.25), 0) * y.detach().exp()).mean()

    def results():
        model = placeops.load(CONVNET)
        inputs = {name: randn(*(abs(n) for n in x.shape)) for name, x in model.inputs.items()}
        return capture(placeops.value_and_grad(loss))(randn(3, 4)), model.run(inputs)

    expected = results()
    request.getfixturevalue("all_taken")
    np.testing.assert_equal(results(), expected)


@pytest.mark.thorough
def test_the_checker_and_the_example_device_reach_the_built_in_ops(all_taken):
    placeops.register_backend(ToyBackend())
    ops = [f"placeops::{x}" for x in ("eigvalsh", "rms_norm", "rms_norm_grad", "less_equal")]
    report = check_backend("toy", ops, ["float32"], complete=True, quick=True)
    assert report.ok, report
    assert main(["demo"]) == 0


def test_files_of_format_1_still_mean_what_they_did(all_taken):
    assert load_case(STORED / "case.npz").sample.op is get_op("placeops::cos_sim_grad")
    assert replay(STORED / "case.npz").status == "passed"
    # The third call was of a user's op, since that name could already be taken.
    names = ["placeops::softmax", "placeops::softmax_grad", "log", "placeops::log"]
    assert [call.op for call in list_calls(STORED / "calls.npz")] == list(map(get_op, names))


def test_new_files_tell_a_users_op_from_the_built_in_one(scratch_registry, tmp_path):
    placeops.register_op("exp", **elementwise("x"))
    placeops.register_kernel("exp", **ON_CPU)(lambda ctx, x: x * 10)
    ops = [get_op("exp"), get_op("placeops::exp")]
    with record(tmp_path / "calls.npz"):
        for op in ops:
            run_op(op, randn(2))
    assert [call.op for call in list_calls(tmp_path / "calls.npz")] == ops
    for op in ops:
        case = SavedCase("id", "cpu", "default", "ordinary", Sample.of(op, randn(2)))
        assert load_case(save_case(case, tmp_path)).sample.op is op


def test_a_known_failure_still_covers_the_built_in_op(all_taken, tmp_path):
    placeops.register_kernel("placeops::abs", **ON_CPU, name="wrong")(lambda ctx, x: x + 1)
    (tmp_path / "known.txt").write_text("abs/float32/wrong/*\n")
    options = {"cases": ["*/wrong/odd"], "known_failures": tmp_path / "known.txt", "quick": True}
    report = check_backend("cpu", ["placeops::abs"], ["float32"], **options)
    assert [each.status for each in report.results] == ["known"]


def test_an_old_report_is_compared_with_the_built_in_op(tmp_path):
    (report,) = load_json(STORED / "report.json")
    mine = [replace(each, status="unsupported") for each in report.results]
    report.results = [*mine, *(replace(each, op="placeops::abs") for each in report.results)]
    save_json([report], tmp_path / "new.json")
    assert main(["diff", str(STORED / "report.json"), str(tmp_path / "new.json")]) == 0
