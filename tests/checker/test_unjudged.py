"""A kernel is not ok if its reference is random, or if it ran on too little."""

import unittest

import numpy as np
import pytest

import placeops
from placeops import Gradient, Input, InvalidArgumentError, Output, register_kernel, run_op
from placeops.cli import main
from placeops.opdefs.casekit import normal, ordinary
from placeops.testing import (
    Sample,
    assert_parity,
    check_backend,
    check_function,
    check_grad,
    pytest_cases,
    record,
    replay,
    shadow,
)
from placeops.testing.cases.saved import SavedCase, save_case
from tests.support import Boxed, randn

pytestmark = pytest.mark.usefixtures("box")
X, FLOATS = randn(4, 50), ["float32", "float64"]


def define(name, reference, **options):
    schema = {"inputs": [Input("x")], "outputs": [Output("out")], "infer_shape": lambda x: x}
    cases = [ordinary("rows", x=normal(4, 50))]
    placeops.register_op(name, **schema, dtypes=FLOATS, cases=cases, **options)
    register_kernel(name, device="cpu", dtypes=FLOATS, name="reference")(lambda _, x: reference(x))


@pytest.fixture
def dropout():
    """A random op with a gradient that is not, and a kernel that gives zeros."""
    rng = np.random.default_rng(0)
    gradient = Gradient(wrt=["x"], of=["out"], reads=["x"])
    define("drop", lambda x: x * (rng.random(x.shape) > 0.5), gradient=gradient)
    register_kernel("drop", device="box", dtypes=["float32"])(lambda ctx, x: Boxed(0 * x.data))
    register = register_kernel("drop_grad", device="cpu", dtypes=FLOATS, name="reference")
    register(lambda ctx, x, out_grad: 7 * out_grad)


def in_shadow():
    with shadow():
        run_op("drop", X, place="box")


@pytest.mark.parametrize(
    "check",
    [
        lambda: assert_parity("drop", X, places=["box"]),
        lambda: check_grad("drop", X),
        in_shadow,
        lambda: pytest_cases("box", ["drop"], quick=True)[0].values[0].check(),
    ],
)
def test_a_random_reference_is_an_error(dropout, check):
    with pytest.raises((InvalidArgumentError, AssertionError), match="reference does not repeat"):
        check()


def test_a_random_reference_fails_its_cases(dropout, tmp_path):
    saved = SavedCase(
        "drop/float32/default/rows", "box", "default", "ordinary", Sample.of("drop", X)
    )
    for result in (
        *check_backend("box", ["drop"], quick=True).results,
        *check_backend("cpu", ["drop_grad"], quick=True).results,
        *check_function(lambda x: 0 * x, op="drop", quick=True).results,
        replay(save_case(saved, tmp_path)),
    ):
        assert result.status == "failed"
        assert "drop: the reference does not repeat" in result.message


def test_a_reference_does_not_excuse_its_own_error():
    define("slip", lambda x: x * (1 if x.dtype == np.float64 else 2))
    with pytest.raises(AssertionError, match="slip on cpu"):
        assert_parity("slip", X, places=["cpu"])
    with pytest.raises(AssertionError, match="slip diverges"), shadow():
        run_op("slip", X)


def test_a_kernel_may_not_decline_every_derived_case(tmp_path):
    define("twice", lambda x: x + x)
    register = register_kernel(
        "twice", device="box", dtypes=["float32"], supports=lambda x: x.shape == (4, 50)
    )
    register(lambda ctx, x: Boxed(2 * x.data))
    assert check_backend("box", ["twice"], quick=True).ok
    cases = pytest_cases("box", ["twice"])
    with pytest.raises((AssertionError, unittest.SkipTest), match="never ran"):
        cases[1].values[0].check()
    report = check_backend("box", ["twice"])
    assert (report.ok, report.never_ran) == (False, ["twice/float32/default/*+*"])
    (known := tmp_path / "known.txt").write_text(report.never_ran[0])
    assert check_backend("box", ["twice"], known_failures=known).ok


def test_a_stored_answer_fails_recorded_calls_and_the_bench(tmp_path, capsys):
    stored = {}
    register_kernel("abs", device="box", dtypes=["float32"])(
        lambda ctx, x: Boxed(stored.setdefault(x.shape, np.abs(x.data)).copy())
    )
    with record(path := tmp_path / "calls.npz"):
        run_op("abs", X)
    assert [each.check for each in check_backend("box", calls=path).failures] == ["state"]
    assert main(["bench", "abs", "--place", "box", "--shape", "3x7", "--seconds", "0.001"]) == 1
    assert "FAILED [state]" in capsys.readouterr().out
