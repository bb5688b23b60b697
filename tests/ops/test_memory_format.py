"""Elementwise ops keep their input's order of axes in memory."""

import numpy as np
import pytest

from placeops import (
    Input,
    Output,
    Split,
    register_kernel,
    register_op,
    run_op,
    to_numpy,
    to_place,
    vjp,
)
from placeops.registry.observers import Observer, observe
from tests.support import randn

LAST = randn(2, 3, 4, 5).transpose(0, 3, 1, 2)


class Inputs(Observer, list):
    def on_call(self, plan, inputs, proceed):
        self.append(inputs[0])
        return proceed()


@pytest.mark.parametrize(
    ("op", "others", "attrs"),
    [
        ("silu", [], {}),
        ("gelu", [], {"approximate": True}),
        ("relu", [], {}),
        ("cast", [], {"dtype": "float32"}),
        ("silu_grad", [LAST.copy()], {}),
        ("multiply", [2], {}),
        ("add", [randn(5, 1, 1)], {}),
        ("subtract", [randn(4)], {}),
    ],
)
def test_channels_last_is_read_in_place_and_kept(op, others, attrs):
    with observe(seen := Inputs()):
        out = run_op(op, LAST, *others, **attrs)
    assert out.strides == LAST.strides
    assert seen[0].flags.c_contiguous
    assert np.shares_memory(seen[0], LAST)
    np.testing.assert_array_equal(out, run_op(op, LAST.copy(), *others, **attrs))


@pytest.mark.places("gpu", "emulated_cuda")
def test_on_a_gpu(place):
    x = to_place(LAST.transpose(0, 2, 3, 1), place).transpose(0, 3, 1, 2)
    out, pullback = vjp("silu", x)
    assert out.strides == pullback(out).x_grad.strides == x.strides
    np.testing.assert_allclose(to_numpy(out), run_op("silu", LAST), rtol=1e-6)


def test_one_plan_serves_arrays_in_different_orders():
    x = randn(3, 3, 3, 3)
    for view in (x.transpose(0, 3, 1, 2), x.transpose(1, 0, 2, 3), x[::-1], x.T[:, ::-1]):
        np.testing.assert_array_equal(run_op("exp", view), run_op("exp", view.copy()))


def test_ops_that_only_look_elementwise_are_not_permuted():
    x, y = randn(4, 3, 1).transpose(1, 0, 2), randn(3, 1, 1)
    np.testing.assert_allclose(run_op("matmul", x, y), x @ y)
    assert run_op("softmax", LAST).flags.c_contiguous


def test_a_users_op_that_broadcasts_along_leading_axes(scratch_registry):
    register_op(
        "by_rows",
        inputs=[Input("x"), Input("y")],
        outputs=[Output("out")],
        dtypes=["float32"],
        infer_shape=lambda x, y: x.shape,
        split=lambda x, y: Split({"x": range(x.ndim), "y": range(y.ndim), "out": range(x.ndim)}),
    )
    register_kernel("by_rows", device="cpu", dtypes=["float32"])(lambda ctx, x, y: (x.T * y.T).T)
    x, y = randn(3, 3).T, randn(3)
    np.testing.assert_array_equal(run_op("by_rows", x, y), x * y[:, None])
    assert run_op("by_rows", x, x).strides == x.strides
