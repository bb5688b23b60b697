"""An op defined outside the package, and `vjp`."""

import numpy as np
import pytest

import placeops
from placeops import (
    FloatAttr,
    Gradient,
    Input,
    InvalidArgumentError,
    Output,
    register_kernel,
    register_op,
    run_op,
    vjp,
)
from placeops.opdefs.casekit import normal, ordinary
from placeops.testing import check_backend
from tests.support import Boxed, checked_gradient, randn

AXPY = {
    "inputs": [Input("x"), Input("y", optional=True)],
    "attrs": [FloatAttr("alpha", default=2.0)],
    "outputs": [Output("out")],
    "dtypes": ["float32", "float64"],
    "infer_shape": lambda x, y, alpha: x.shape,
    "gradient": Gradient(of=["out"], wrt=["x", "y"], reads=["x", "y"]),
    "cases": [ordinary("vectors", x=normal(5), y=normal(5), alpha=3)],
}


@pytest.fixture
def axpy(scratch_registry):
    register_op("axpy", **AXPY)
    on_cpu = {"device": "cpu", "dtypes": AXPY["dtypes"], "name": "reference"}
    register_kernel("axpy", **on_cpu)(lambda ctx, x, y, alpha: alpha * x + (0 if y is None else y))
    register_kernel("axpy_grad", **on_cpu)(lambda ctx, x, y, dout, alpha: (alpha * dout, dout + 0))


def test_a_user_op_runs_with_its_gradient(axpy):
    out, pullback = vjp("axpy", [1, 2], alpha=3)
    x_grad, y_grad = pullback([1, 10])
    assert (out.tolist(), x_grad.tolist(), y_grad) == ([3, 6], [3, 30], None)
    with pytest.raises(InvalidArgumentError, match=r"axpy_grad: out_grad must have shape \(2,\)"):
        pullback([1])


def test_a_user_op_is_tested_on_its_own_cases(axpy):
    report = check_backend("cpu", ["axpy", "axpy_grad"], fuzz=2)
    assert report.ok, report
    assert sum(not {"+", ":"} & set(each.case) for each in report.results) == 2 * 2 * 3


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("op", {"aliases": ["placeops::mul"]}, "kept for the built-in ops"),
        ("a-b", {}, "identifier"),
        ("op", {"attrs": [FloatAttr("stream")]}, "reserved"),
        ("op", {"attrs": [FloatAttr("alpha", aliases=["place"])]}, "reserved"),
        ("op", {"attrs": [FloatAttr("x")]}, "x is used twice"),
        ("op", {"attrs": [FloatAttr("out_grad")]}, "out_grad is used twice"),
        ("op", {"attrs": [placeops.AxisAttr("axis", of="typo")]}, "no input"),
        ("op", {"gradient": "x"}, "must be a Gradient"),
        (
            "op",
            {
                "gradient": Gradient(
                    of=["out"], wrt=["x"], reads=["x", "y"], override={"alpha": "no"}
                )
            },
            "alpha must be",
        ),
        ("op", {"key": "y"}, "required input"),
        ("op", {"inputs": ["x"]}, "list of Input"),
        ("op", {"gradient": Gradient(of=["z"], wrt=["x"], reads=["x", "y"])}, "names 'z'"),
        (
            "op",
            {"gradient": Gradient(of=["out"], wrt=["x"], reads=["out"])},
            "shaped_like or an infer_shape",
        ),
    ],
)
def test_a_bad_definition_registers_nothing(scratch_registry, name, changes, words):
    before = placeops.list_ops()
    with pytest.raises(InvalidArgumentError, match=words):
        register_op(name, **AXPY | changes)
    assert placeops.list_ops() == before


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        (FloatAttr, {"default": -1, "minimum": 0}, "alpha must be"),
        (FloatAttr, {"aliases": "Alpha"}, "list of names"),
        (Input, {"aliases": "Alpha"}, "list of names"),
        (Output, {"dtype": "float32"}, "must be a rule"),
    ],
)
def test_a_bad_schema_entry_is_refused(kind, options, words):
    with pytest.raises(InvalidArgumentError, match=words):
        kind("alpha", **options)


def test_pullback_has_a_slot_for_each_input(place):
    inputs, out_grad = [randn(3, 4), randn(3), randn(4)], randn(3, 4, seed=1)
    result, pullback = vjp("spectral_norm", *inputs, outputs=["out"], place=place)
    gradients = pullback(out_grad)
    assert (result.u_out, result.v_out) == (None, None)
    assert gradients._fields == ("weight_grad", "u_grad", "v_grad")
    assert gradients[1:] == (None, None)
    _, u, v = run_op("spectral_norm", *inputs, place=place)
    expected = checked_gradient(
        "spectral_norm",
        [inputs[0], *map(placeops.to_numpy, (u, v))],
        out_grad,
        power_iters=0,
        place=place,
    )
    np.testing.assert_array_equal(placeops.to_numpy(gradients.weight_grad), expected)
    assert pullback(out_grad, outputs=["u_grad"]) == (None, None, None)


def test_pullback_keeps_the_place_and_options(box):
    a = randn(2, 2)
    _, pullback = vjp("mul", a, a, place="box", fallback="cpu")
    assert box.uploads == 2
    with pytest.warns(placeops.FallbackWarning, match="mul_grad"):
        assert isinstance(pullback(a).x_grad, Boxed)


def test_vjp_says_what_it_cannot_do():
    a = randn(2, 2)
    with pytest.raises(InvalidArgumentError, match=r"needs eigenvectors.*is_test=True"):
        vjp("eigvalsh", a, is_test=True)
    with pytest.raises(placeops.NotFoundError, match="no gradient"):
        vjp("mul_grad", a, a, a)
    with pytest.raises(InvalidArgumentError, match="one cotangent for each of out, got 2"):
        vjp("mul", a, a)[1](a, a)
