"""A composite is held to the errors that the kernels under it declare, and to no more."""

import numpy as np
import pytest

from placeops import run_op
from placeops.registry.internal import parse_place
from placeops.testing import (
    DivergenceError,
    Sample,
    assert_parity,
    check_backend,
    check_grad,
    shadow,
)
from placeops.testing.compare import Expectation
from placeops.testing.oracle.inherited import Inherited
from tests.checker.lossy_device import (
    SHAPES,
    TABLES,
    matrix_unit,
    register_device,
    replace_kernel,
    table,
)
from tests.support import randn

X = randn(4, 50)


@pytest.fixture(autouse=True)
def device(scratch_registry):
    register_device()


def use_tables(error=1e-4, shape="sawtooth"):
    for name in TABLES:
        replace_kernel(name, table(error, shape), rtol=1e-4, atol=0)


def first_failure(op):
    failures = check_backend("box", [op], ["float32"], quick=True, fail_fast=True).failures
    assert [(each.job.op, each.check) for each in failures] == [(op, "values")]
    return failures[0].message


def inherited(op, *inputs, output="out", **attrs):
    """The exact result, and what the device's declarations add to its limit."""
    expectation = Expectation(Sample.of(op, *inputs, **attrs))
    limit = expectation.limit(output, Inherited(parse_place("box")))
    return expectation.exact[output], limit - expectation.limit(output)


@pytest.mark.parametrize("shape", SHAPES)
def test_declared_tables_pass_whatever_the_shape_of_their_error(shape):
    use_tables(shape=shape)
    for op in ("softmax", "log_softmax", "gelu", "sigmoid"):
        assert_parity(op, X, places=["box"])
    check_grad("gelu", X, place="box")


def test_undeclared_tables_fail_and_the_failure_names_the_kernel_to_declare():
    replace_kernel("exp", table(1e-4))
    message = first_failure("softmax")
    assert "Its exp for float32 would pass with" in message
    assert "includes" not in message


@pytest.mark.parametrize("change", [table(2e-3), table(1.5e-4, "sign")], ids=["2e-3", "1.5e-4"])
def test_an_exp_beyond_its_declaration_fails_and_so_does_softmax(change):
    replace_kernel("exp", change, rtol=1e-4, atol=0)
    assert "includes" not in first_failure("exp")
    assert "includes the errors of exp (rtol=0.0001, atol=0)" in first_failure("softmax")


def test_an_exp_twice_too_large_fails():
    replace_kernel("exp", table(1, "high"), rtol=1e-4, atol=0)
    for op in ("exp", "sigmoid", "log_softmax"):
        assert "too far off for any declaration" in first_failure(op)


def test_the_limit_of_softmax_is_twice_the_rtol_of_exp_in_each_element():
    use_tables()
    exact, added = inherited("softmax", 10 * X)
    assert exact.min() < 1e-15
    np.testing.assert_allclose(added / exact, 2e-4, rtol=1e-3)


def test_only_the_kernels_under_a_composite_count():
    use_tables()
    assert not inherited("layer_norm", X, output="y")[1].any()


@pytest.mark.parametrize("declared", [{}, {"rtol": 0, "atol": 0}])
def test_a_device_that_declares_no_error_keeps_the_plain_limits(declared):
    replace_kernel("exp", **declared)
    for op in ("softmax", "gelu", "sigmoid"):
        assert not inherited(op, X)[1].any()


def test_a_result_leaves_its_bounds_only_by_what_it_inherits():
    use_tables(shape="low")
    sample = Sample.of("log_softmax", np.float32([[0, -200]]))
    expectation, tolerance = Expectation(sample), Inherited(parse_place("box"))
    assert (outputs := sample.run(place="box"))["out"].data[0, 0] > 0
    assert expectation.deviations(outputs, tolerance)[0].ratio <= 1
    assert expectation.deviations({"out": np.float32([[1.1e-4, -200]])}, tolerance)[0].ratio > 1


def drops_a_term(exact, x, y):
    x = x.copy()
    x[..., -1:] = 0
    return exact(x, y)


@pytest.mark.parametrize(
    ("kernel", "bug", "ops"),
    [
        ("matmul", drops_a_term, ["scaled_dot_product_attention", "conv2d"]),
        ("reduce_sum", lambda exact, x: exact(x) * np.float32(1.001), ["softmax", "log_softmax"]),
    ],
)
def test_a_bug_in_another_kernel_still_fails(kernel, bug, ops):
    use_tables()
    replace_kernel(kernel, bug, precision="tf32" if kernel == "matmul" else None)
    for op in ops:
        assert f"Its {kernel} for float32" in first_failure(op)


@pytest.mark.parametrize("precision", ["tf32", "float16", "bfloat16"])
def test_a_narrow_matrix_unit_passes_once_it_says_so(precision):
    image, weight = randn(2, 8, 9, 9), randn(4, 8, 3, 3)
    replace_kernel("matmul", matrix_unit(precision))
    with pytest.raises(AssertionError):
        assert_parity("conv2d", image, weight, places=["box"])
    replace_kernel("matmul", matrix_unit(precision), precision=precision)
    assert_parity("conv2d", image, weight, places=["box"])
    check_grad("conv2d", image, weight, place="box")


def test_a_bfloat16_unit_that_declares_tf32_fails():
    replace_kernel("matmul", matrix_unit("bfloat16"), precision="tf32")
    with pytest.raises(AssertionError, match=r"the errors of matmul \(precision='tf32'\)"):
        assert_parity("conv2d", randn(2, 8, 9, 9), randn(4, 8, 3, 3), places=["box"])


def test_shadow_heeds_inherited_errors():
    use_tables()
    with shadow() as watcher:
        run_op("softmax", X, place="box")
    assert watcher.checked > 2
    use_tables(2e-3)
    with pytest.raises(DivergenceError, match=r"^exp diverges .* inside softmax"), shadow():
        run_op("softmax", X, place="box")
