"""SAME padding with dilations, on which Paddle and torch disagree."""

import numpy as np
import pytest

from placeops import InvalidArgumentError, run_op
from placeops.testing import check_backend, replay
from tests.support import ROOT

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


def test_files_of_version_1_keep_their_meaning():
    folder = ROOT / "tests" / "checker" / "format1"
    assert replay(folder / "dilated_case.npz").status == "passed"
    report = check_backend("cpu", calls=folder / "dilated_calls.npz")
    assert report.ok, report


@pytest.mark.peers
def test_an_exported_program_of_version_1_keeps_its_meaning(torch):
    from placeops.interop.torch import run_op, torch_op

    inputs = torch.tensor(X), torch.tensor(FILTER)
    stored = {"padding_algorithm": "SAME", "dilations": "[2, 2]"}
    expected = torch.nn.functional.conv2d(*inputs, padding="same")
    torch.testing.assert_close(torch_op("conv2d")(*inputs, **stored, outputs="out"), expected)

    def call(*inputs):
        return run_op("conv2d", *inputs, padding_algorithm="SAME", dilations=(2, 2))

    compiled = torch.compile(call, backend="aot_eager")
    for new in (call, compiled, lambda *inputs: torch_op("conv2d")(*inputs, **stored)):
        with pytest.raises(Exception, match="takes no dilations"):
            new(*inputs)


def test_a_single_tap_has_nothing_to_dilate():
    out = run_op("conv2d", X, 2 * FILTER[..., :1, :1], padding_algorithm="SAME", dilations=(2, 2))
    np.testing.assert_array_equal(out, 2 * X)
