"""SAME padding with dilations, on which Paddle and torch disagree."""

import numpy as np
import pytest

from placeops import InvalidArgumentError, run_op

X, FILTER = np.arange(36, dtype="float32").reshape(1, 1, 6, 6), np.ones((1, 1, 3, 3), "float32")


@pytest.mark.parametrize("dilations", [(2, 2), (1, 3)])
@pytest.mark.parametrize(
    "op",
    ["conv2d", "conv2d_transpose", "fused_conv2d_add_act", "conv2d_grad", "conv2d_transpose_grad"],
)
def test_dilations_are_refused(op, dilations):
    inputs = [X, FILTER, X] if op.endswith("_grad") else [X, FILTER]
    with pytest.raises(InvalidArgumentError, match="takes no dilations"):
        run_op(op, *inputs, padding_algorithm="SAME", dilations=dilations)


def test_a_single_tap_has_nothing_to_dilate():
    out = run_op("conv2d", X, 2 * FILTER[..., :1, :1], padding_algorithm="SAME", dilations=(2, 2))
    np.testing.assert_array_equal(out, 2 * X)
