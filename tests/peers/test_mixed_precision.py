"""Real models in mixed precision, against onnxruntime in float32. The first run downloads them."""

import functools
import itertools

import numpy as np
import pytest

from benchmarks.precision import (
    MODELS,
    PAGES,
    batches,
    in_float32,
    in_precision,
    model_file,
    relative_error,
)
from placeops.testing import check_backend

pytestmark = pytest.mark.peers


@pytest.fixture(scope="module")
def expected(peer):
    peer("onnxruntime")
    return functools.cache(lambda model: in_float32(model, batches(model)))


def assert_within_one_percent(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert 2e-5 < relative_error(ours, theirs) < 0.01  # float32 would be closer


@pytest.mark.parametrize(
    ("model", "precision"),
    [*((x, "float16") for x in MODELS), ("minilm", "bfloat16"), ("ppocr_det", "bfloat16")],
)
def test_on_cpu(model, precision, expected):
    found = in_precision(model, batches(model), "cpu", precision)
    assert_within_one_percent(found, expected(model))


def test_recognition_in_bfloat16_reads_the_text(peer):
    """It misses 1% on some pages, as it does when its weights alone are rounded."""
    (characters,) = peer("onnx").load(model_file("ppocr_rec")).metadata_props
    alphabet = np.array(["", *characters.value.splitlines(), " "])  # CTC's blank comes first
    found = in_precision("ppocr_rec", batches("ppocr_rec"), "cpu", "bfloat16")
    lines = (alphabet[line] for page in found for line in page.argmax(-1))
    read = ["".join(x for x, _ in itertools.groupby(line)).strip() for line in lines]
    assert read == [line for page in PAGES for line in page]


@pytest.mark.usefixtures("edge")
@pytest.mark.parametrize("model", MODELS)
def test_on_the_edge_npu(model, expected):
    found = in_precision(model, batches(model), "npu", "float16")
    assert_within_one_percent(found, expected(model))


@pytest.mark.usefixtures("edge")
def test_the_verdict_on_minilm_agrees_with_onnxruntime(expected):
    inputs = batches("minilm")[1]
    report = check_backend("npu", model=model_file("minilm"), inputs=inputs, precision="float16")
    assert report.ok, report
    (found,) = in_precision("minilm", [inputs], "npu", "float16")
    error = relative_error(found, expected("minilm")[1])
    assert report.verdict.outputs[0].error == pytest.approx(error, rel=0.05)
