"""A wrong cpu kernel must not reach the results or the limits that kernels are judged by."""

import numpy as np

from placeops import get_op, register_kernel
from placeops.testing.compare import Expectation
from placeops.testing.oracle.differences import FiniteDifferences
from placeops.testing.samples import Sample, gradient_sample
from tests.support import FLOATS, randn


def spoil(op):
    @register_kernel(op, device="cpu", dtypes=FLOATS, name="wrong", priority=1)
    def wrong(ctx, *inputs, **attrs):
        return np.full(ctx.outputs.shape, 1e3, ctx.outputs.dtype)


def test_a_composite_s_oracle_runs_references(scratch_registry):
    x = randn(40)
    sample = Sample.of("sigmoid", x)
    limit = Expectation(sample).limit("out")
    spoil("exp")
    expectation = Expectation(sample)
    np.testing.assert_allclose(expectation.exact["out"], 1 / (1 + np.exp(-np.float64(x))), 1e-15)
    np.testing.assert_array_equal(expectation.limit("out"), limit)
    assert expectation.deviations(sample.run())[0].ratio > 1


def test_an_error_scale_runs_references(scratch_registry):
    sample = Sample.of("conv2d", randn(1, 2, 5, 5), randn(3, 2, 3, 3))
    (output,) = sample.op.output_names
    limit = Expectation(sample).limit(output)
    spoil("conv2d")
    np.testing.assert_array_equal(Expectation(sample).limit(output), limit)


def test_a_kernel_is_not_charged_with_the_reference_s_residual():
    expectation = Expectation(Sample.of("eigvalsh", randn(50, 3, 3).astype(np.float64)))
    (own,) = expectation.deviations({"eigenvectors": expectation.exact["eigenvectors"]})
    assert own.expected == 0
    assert 0 < own.ratio < 1


def test_differences_allow_a_slope_that_float64_cannot_show_and_no_more():
    forward = Sample.of("erf", np.float32([6, -6.5, 0.5]))
    sample = gradient_sample(get_op("erf_grad"), forward, {"out_grad": np.ones(3, np.float32)})
    differences, (gradient,) = FiniteDifferences(Expectation(sample)), sample.run().values()
    assert 0 < gradient[0] < 1e-15
    assert differences.deviations({"x_grad": gradient})[0].ratio <= 1
    gradient[0] = 1e-9
    assert differences.deviations({"x_grad": gradient})[0].ratio > 1
