"""The comparison can fail, and fails where it should."""

import numpy as np
import pytest

import placeops
from placeops.testing import Sample, assert_matches
from placeops.testing.compare import Expectation
from placeops.testing.oracle.differences import FiniteDifferences
from placeops.testing.samples import build_sample
from tests.support import OPS, randn


def first_case(name, dtype="float32", seed=0):
    op = placeops.get_op(name)
    return build_sample(op, op.cases[0], dtype, seed)


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-4), ("float64", 1e-12)])
def test_one_slightly_wrong_element_fails(name, dtype, error):
    sample = first_case(name, dtype)
    for output, value in sample.run().items():
        value.flat[np.abs(value).argmax()] *= 1 + error
        with pytest.raises(AssertionError, match=output):
            assert_matches(sample, {output: value})


def test_16_bit_results_must_be_rounded_once():
    sample = first_case("mul", "float16")
    with pytest.raises(AssertionError, match="limit"):
        assert_matches(sample, {"out": np.nextafter(sample.run()["out"], np.float16(0))})


@pytest.mark.parametrize(
    ("x", "out"), [(1, np.nan), (1, np.inf), (np.nan, 1), (np.inf, 1), (np.inf, -np.inf)]
)
def test_non_finite_values_must_agree(x, out):
    with pytest.raises(AssertionError):
        assert_matches(Sample.of("mul", [[x]], [[1]]), {"out": np.float64([[out]])})


@pytest.mark.parametrize("out", [np.zeros((2, 2)), np.zeros((2, 1), np.float32), None])
def test_shape_and_dtype_must_agree(out):
    with pytest.raises(AssertionError, match="expected TensorMeta"):
        assert_matches(Sample.of("mul", randn(2, 0), randn(0, 2)), {"out": out})


@pytest.mark.parametrize("name", [op for op in OPS if op.endswith("_grad")])
def test_finite_differences_see_a_gradient_that_is_off_by_a_thousandth(name):
    sample = first_case(name)
    differences = FiniteDifferences(Expectation(sample))
    for output, value in sample.run().items():
        ratios = [
            differences.deviations({output: value * np.float32(k)})[0].ratio for k in (1, 1.001)
        ]
        assert ratios[0] <= 1 < ratios[1]


def test_cases_are_seeded():
    same, again, other = (first_case("mul_grad", seed=seed).inputs for seed in (0, 0, 1))
    np.testing.assert_equal(same, again)
    assert all((same[name] != other[name]).any() for name in same)


def test_a_wrong_reference_does_not_excuse_a_wrong_result(scratch_registry):
    register = placeops.register_kernel(
        "mul", device="cpu", dtypes=["float32"], name="reference", replace=True
    )
    register(lambda ctx, x, y, **attrs: x @ y * np.float32(1.1))
    sample = first_case("mul")
    with pytest.raises(AssertionError, match="limit"):
        assert_matches(sample, sample.run(variant="reference"))
