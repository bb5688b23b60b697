"""The example model against onnxruntime. The first run downloads both from Hugging Face."""

import importlib

import numpy as np
import pytest

import placeops
from placeops import to_numpy
from placeops.testing import shadow

pytestmark = pytest.mark.peers


@pytest.fixture(scope="module")
def minilm(peer):
    peer("onnxruntime")
    return importlib.import_module("examples.minilm")


@pytest.fixture(scope="module")
def onnx_encoder(minilm, peer):
    path = minilm.model_file(minilm.MODEL, "onnx/model.onnx")
    session = peer("onnxruntime").InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda tokens: session.run(None, tokens)[0]


@pytest.fixture
def toy(scratch_registry):
    placeops.register_backend(
        importlib.import_module("examples.toy_device.toy_device").ToyBackend()
    )
    return "toy"


def check_on(place, minilm, onnx_encoder):
    encoder = minilm.Encoder(place)
    tokens = encoder.tokenize(minilm.SENTENCES)
    expected = onnx_encoder(tokens)
    np.testing.assert_allclose(to_numpy(encoder.token_states(tokens)), expected, rtol=0, atol=1e-4)

    pooled = (expected * tokens["attention_mask"][..., None]).sum(1)
    pooled /= np.linalg.norm(pooled, axis=1, keepdims=True)
    with placeops.trace() as trace:
        scores = encoder.scores(minilm.SENTENCES)
    np.testing.assert_allclose(to_numpy(scores)[:, 0], pooled @ pooled[0], rtol=0, atol=1e-4)
    assert {event.place for _, event in trace.walk() if event.name != "copy"} == {place}
    # Only the three inputs and the mask for pooling go to the place. Nothing leaves it.
    copies = [event for _, event in trace.walk() if event.name == "copy"]
    assert len(copies) == (0 if place == "cpu" else 4)

    with shadow() as watcher:
        encoder.scores(["Bread.", "A fresh loaf."])
    assert watcher.checked >= len(trace.events) - len(copies) > 6 * 9  # 9 fused ops to a layer
    assert not watcher.skipped


@pytest.mark.places("cpu", "npu", "gpu")
def test_it_matches_onnxruntime(place, minilm, onnx_encoder):
    check_on(place, minilm, onnx_encoder)


def test_it_matches_on_the_example_back_end(toy, minilm, onnx_encoder):
    check_on(toy, minilm, onnx_encoder)


def test_the_command_ranks_the_answer_first(minilm, capsys):
    minilm.main(["--place", "npu"])
    query, best, second, *_ = capsys.readouterr().out.splitlines()
    assert query == minilm.SENTENCES[0]
    assert {best[9:], second[9:]} == {minilm.SENTENCES[2], minilm.SENTENCES[4]}


def test_a_text_beyond_the_model_s_length_is_cut(minilm):
    encoder = minilm.Encoder("cpu", str(minilm.model_file(minilm.MODEL, "tokenizer.json").parent))
    assert encoder.tokenize(["bread " * 1000, ""])["attention_mask"].sum(1).tolist() == [256, 2]


def test_a_mistyped_folder_is_named(minilm, capsys, tmp_path):
    with pytest.raises(SystemExit, match="2"):
        minilm.main(["--model", str(tmp_path / "no" / "such")])
    assert "Cannot run" in capsys.readouterr().err
