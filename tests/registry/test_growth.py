"""Op sets, and what the op model has beyond plain ops: lists, rules and ops with no input."""

import weakref

import numpy as np
import pytest

import placeops
from placeops import (
    Gradient,
    Input,
    InvalidArgumentError,
    NotFoundError,
    Output,
    get_op,
    run_op,
    to_numpy,
    value_and_grad,
    vjp,
)
from placeops.opdefs.casekit import elementwise
from placeops.registry import DTYPES
from placeops.registry.state import plan_cache
from placeops.testing import check_backend, replay
from placeops.testing.runners.jobs import Scope
from tests.released.toy_device import ToyArray, ToyBackend
from tests.support import randn

ON_CPU = {"device": "cpu", "dtypes": ["float32", "float64"]}


@pytest.fixture
def released_device(scratch_registry):
    placeops.register_backend(ToyBackend())
    return "toy"


def test_a_first_release_device_is_still_complete(released_device):
    dtypes = ["float32", "int32", "bool"]
    assert Scope(released_device, None, dtypes).missing() == []
    gained = [
        "slice",
        "concat",
        "split",
        "less",
        "less_equal",
        "expand",
        "full",
        "matmul_grad",
        "slice_grad",
    ]
    ops = ["cast", "add", "softmax", "rms_norm_grad", *gained]
    report = check_backend(released_device, ops, dtypes, complete=True, quick=True)
    assert report.ok, report
    assert {each.op for each in report.results if each.status == "passed"} == set(ops)
    later = check_backend(
        released_device, ["log", "add"], ["float32", "int32"], complete=True, opset=2, quick=True
    )
    assert not later.ok
    assert later.missing == [("log", "float32"), ("add", "int32")]


@pytest.mark.slow
def test_a_first_release_device_passes_its_whole_check(released_device):
    report = check_backend(released_device, quick=True)
    assert report.ok, report


@pytest.mark.parametrize("names_its_dtypes", [False, True])
def test_all_of_an_ops_dtypes_are_the_stored_ones_too_only_by_name(
    scratch_registry, names_its_dtypes
):
    """A cast that was registered for `op.dtypes` before there was a uint8 does not saturate it."""

    class Wholesale(ToyBackend):
        dtypes = set(DTYPES) if names_its_dtypes else None

        def register_kernels(self):
            def cast(ctx, x, *, dtype):
                return ToyArray(x.memory.astype(dtype))

            placeops.register_kernel("cast", device="toy", dtypes=get_op("cast").dtypes)(cast)
            placeops.register_kernel("cast", device="toy", dtypes=["int16"], name="own")(cast)

    placeops.register_backend(Wholesale())
    found = {(x.dtype, x.name) for x in placeops.list_kernels("cast", device="toy")}
    assert {("float32", "default"), ("int16", "own")} <= found
    assert (("uint8", "default") in found) == names_its_dtypes
    assert check_backend("toy", cases=["cast/float32/default/to_*int*"]).ok != names_its_dtypes


def test_what_a_first_release_device_lacks_is_named(released_device):
    x = randn(3, 2)
    assert "toy lacks scatter_add for float32" in placeops.explain(
        "embedding_grad", [0], x, x[:1], place="toy"
    )
    with pytest.raises(NotFoundError, match="toy has no cast for int32"):
        run_op("cast", x, dtype="int32", place="toy")


def test_a_literal_beside_a_mask_or_indices_is_still_a_float():
    assert run_op("where", np.array([True]), 1, 2).dtype == np.float64
    assert run_op("gather", [1, 2], np.array([0])).dtype == np.float64
    assert run_op("add", [1, 2], np.int32([3])).dtype == np.int32


def test_an_op_with_no_input_runs_on_its_place(place):
    for op, attrs, expected in [
        ("full", {"shape": [2], "fill_value": 0.5}, np.float32([0.5, 0.5])),
        ("arange", {"start": 7, "end": 0, "step": -3}, np.int64([7, 4, 1])),
    ]:
        result = run_op(op, **attrs, place=place)
        assert placeops.place_of(result) == place
        np.testing.assert_array_equal(to_numpy(result), expected, strict=True)


def test_lists_of_tensors(place):
    x = randn(2, 6)
    parts = run_op("split", x, num_or_sections=[1, -1, 2], axis=-1, place=place)
    np.testing.assert_equal([to_numpy(each) for each in parts], np.split(x, [1, 4], 1))
    out, pullback = vjp("concat", [parts[2], [[7], [8]], parts[0]], axis=1)
    np.testing.assert_array_equal(to_numpy(out), np.hstack([x[:, 4:], [[7], [8]], x[:, :1]]))
    np.testing.assert_equal(
        list(map(to_numpy, pullback(x[:, :4]).x_grad)), np.split(x[:, :4], [2, 3], 1)
    )


@pytest.mark.parametrize("given", [[], randn(2, 2), [randn(2), None]])
def test_a_list_must_be_one(given):
    with pytest.raises(InvalidArgumentError, match="concat: x must be a list of one or more"):
        run_op("concat", given)


def test_a_failure_with_lists_is_shrunk_saved_and_replayed(scratch_registry, tmp_path):
    @placeops.register_kernel("concat", **ON_CPU, name="backwards")
    def kernel(ctx, x, *, axis):
        return np.concatenate(x[::-1], axis)

    cases = ["concat/float32/backwards/rows"]
    (failure,) = check_backend(
        "cpu", ["concat"], cases=cases, save_to=tmp_path, quick=True
    ).failures
    assert replay(failure.saved).status == "failed"
    assert replay(failure.saved, variant="reference").status == "passed"


def test_a_rule_that_needs_a_shape_does_not_keep_the_array():
    x = randn(3, 4)
    kept, (_, pullback) = weakref.ref(x), vjp("add", x, randn(4))
    del x
    assert kept() is None
    np.testing.assert_array_equal(pullback(np.ones((3, 4), "f")).y_grad, [3] * 4)


@pytest.mark.parametrize(("factor", "is_right"), [(1, True), (1.001, False)])
def test_the_checker_tests_a_rule(scratch_registry, factor, is_right):
    placeops.register_op(
        "hypot",
        **elementwise("x", "y"),
        composite=lambda x, y: (x * x + y * y).sqrt(),
        gradient=Gradient(
            rule=lambda x, y, out, out_grad: (out_grad * x / out, out_grad * y / out * factor)
        ),
    )
    for place in ("cpu", "npu"):
        report = check_backend(place, ["hypot_grad"], ["float32"], quick=True)
        assert {each.check for each in report.failures} == (set() if is_right else {"differences"})


def test_a_rule_names_what_it_takes(scratch_registry):
    with pytest.raises(InvalidArgumentError, match="rule takes 'g'"):
        placeops.register_op("mine", **elementwise("x"), gradient=Gradient(rule=lambda x, g: g))


def test_a_users_op_with_lists(scratch_registry):
    placeops.register_op(
        "shares",
        inputs=[Input("x", variadic=True)],
        outputs=[Output("total"), Output("share", variadic=True)],
        dtypes=["float64"],
        infer_shape=lambda x: (x[0], x),
        composite=lambda x: (sum(x), [each / sum(x) for each in x]),
    )
    total, (first, second) = run_op("shares", [np.ones(1), np.full(1, 3.0)])
    assert (total, first, second) == (4, 0.25, 0.75)
    assert run_op("shares", [first], outputs=["total"]).share == (None,)
    assert value_and_grad(lambda x: run_op("shares", x).share[0].sum())([first, second])[1] == [
        0.75,
        -0.25,
    ]


def test_a_changing_float_pushes_out_no_hot_plan(scratch_registry):
    x, staged = randn(3), []

    @placeops.register_kernel("full_like", **ON_CPU, priority=1)
    @placeops.Staged
    def kernel(ctx, x, *, value, shape):
        staged.append(value)
        return lambda x: np.full_like(x, value)

    run_op("exp", x), run_op("exp", x)
    before = dict(plan_cache.plans)
    for step in range(2 * plan_cache.capacity):
        for value in (-1.0, step / 8, step / 8):
            run_op("full_like", x, value=value)
    assert staged.count(-1) == 1
    assert before
    assert all(plan_cache.plans[key] is plan for key, plan in before.items())
