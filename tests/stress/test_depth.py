"""Ten times the depth costs ten times the lines of Python and the bytes, at every stage."""

import pytest

from tests.stress import depth

THOROUGH, SLOW, PEERS = pytest.mark.thorough, pytest.mark.slow, pytest.mark.peers


def assert_in_proportion(subject, ops, measure):
    ratios = depth.growth(subject, ops, measure)
    assert {stage: x for stage, x in ratios.items() if x > depth.MAX_GROWTH[measure]} == {}


@pytest.mark.parametrize(
    ("subject", "ops"),
    [
        ("chain", 24),
        ("paddle", 50),
        pytest.param("resnet", 70, marks=THOROUGH),
        pytest.param("recurrent", 60, marks=THOROUGH),
        pytest.param("transformer", 69, marks=THOROUGH),
        pytest.param("onnx", 300, marks=PEERS),
        pytest.param("paddle", 300, marks=SLOW),
        pytest.param("chain", 300, marks=SLOW),
        pytest.param("transformer", 276, marks=SLOW),
    ],
)
def test_the_lines_run_grow_in_proportion(subject, ops, peer):
    if subject == "onnx":
        peer("onnx")
    assert_in_proportion(subject, ops, depth.lines_run)


@pytest.mark.parametrize(
    ("subject", "ops"),
    [
        ("paddle", 50),
        pytest.param("chain", 40, marks=THOROUGH),
        pytest.param("resnet", 50, marks=SLOW),
        pytest.param("recurrent", 50, marks=SLOW),
        pytest.param("transformer", 50, marks=SLOW),
    ],
)
def test_the_peak_memory_grows_in_proportion(subject, ops):
    assert_in_proportion(subject, ops, depth.peak_bytes)
