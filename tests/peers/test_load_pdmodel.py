"""Programs in Paddle 2's format give Paddle Inference's results. Bad files are in tests/models."""

import functools
import pickle

import numpy as np
import pytest

import placeops
from tests.peers.pdmodels import GROUPS
from tests.support import run_python

pytestmark = [pytest.mark.peers, pytest.mark.places("cpu", "npu")]

EVERY_RUN = "old images", "old arithmetic", "attention"


@pytest.fixture(scope="module")
def saved(paddle, tmp_path_factory):
    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp("pdmodel")
        script = f"from tests.peers.pdmodels import make; make({name!r}, {str(folder)!r})"
        run_python(script, FLAGS_enable_pir_api="0")
        return folder / "model.pdmodel", pickle.loads((folder / "model.pickle").read_bytes())

    return make


@pytest.mark.slow_on("cpu", "npu-opencl")
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(x, marks=[pytest.mark.slow] * (x not in EVERY_RUN))
        for x in (*GROUPS, "resnet18", "mobilenet_v3_small", "shufflenet_v2_swish", "densenet121")
    ],
)
def test_it_matches_paddle_inference(saved, name, place):
    path, runs = saved(name)
    model = placeops.load(path)
    for inputs, expected in runs:
        outputs = model.run(inputs, place=place).values()
        for k, (ours, theirs) in enumerate(zip(outputs, expected, strict=True)):
            np.testing.assert_allclose(
                placeops.to_numpy(ours), theirs, 2e-5, 2e-5, err_msg=f"output {k}", strict=True
            )
