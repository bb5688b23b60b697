"""Published models on the example devices, against onnxruntime."""

import pytest

import placeops
from benchmarks.precision import MODELS, batches, in_float32, model_file, relative_error

pytestmark = pytest.mark.peers


@pytest.mark.parametrize("device", ["c", "cl"], indirect=True)
@pytest.mark.parametrize("model", MODELS)
def test_a_model_matches_onnxruntime(device, model, peer):
    peer("onnxruntime")
    inputs = batches(model)[1]
    if model != "minilm":  # a part of the page
        inputs = {"x": inputs["x"][:1, :, :64, :96].copy()}
    result = placeops.load(model_file(model)).run(inputs, place=device)
    found = placeops.to_numpy(next(iter(result.values())))
    assert relative_error(found, in_float32(model, [inputs])[0]) < 1e-4
