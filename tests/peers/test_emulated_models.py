"""Published models run whole on the CUDA sources, as one graph, and give cpu's results."""

import numpy as np
import pytest

from benchmarks.precision import batches, model_file
from placeops import load, to_numpy, to_place
from tests.cuda import emulator
from tests.cuda.conftest import emulated, pooled
from tests.cuda.network_checks import as_one_graph, assert_as_close_as_cpu
from tests.peers.paddle_models import draw, save, vision_model

__all__ = ["emulated", "pooled"]
pytestmark = pytest.mark.peers


@pytest.fixture(scope="module", params=["resnet18", "minilm", "ppocr_det", "ppocr_rec"])
def published(request, peer, tmp_path_factory):
    """The model's file, and small inputs for it."""
    if request.param == "resnet18":
        paddle, shape = peer("paddle"), (-1, 3, 64, 64)
        stem = tmp_path_factory.mktemp("resnet18") / "model"
        path = save(paddle, vision_model(paddle, "resnet18", shape), [shape], stem)
        return path, {"x0": draw([shape], 2)[0]}
    peer("onnx")
    part = {
        "minilm": np.s_[:2],
        "ppocr_det": np.s_[..., :64, :128],
        "ppocr_rec": np.s_[:2, ..., :96],
    }
    inputs = {name: x[part[request.param]].copy() for name, x in batches(request.param)[0].items()}
    return model_file(request.param), inputs


def test_a_model_is_one_graph_and_matches_cpu(pooled, published):
    (path, inputs), exact = published, None
    # Token ids stay on the host, where they are checked.
    given = {
        k: x if x.dtype.kind == "i" else to_place(x, emulator.PLACE) for k, x in inputs.items()
    }
    for precision in (None, "float16"):
        model = load(path, precision=precision)
        on_cpu = model.run(inputs)[model.outputs[0]]
        exact = on_cpu if exact is None else exact
        model.run(given, place=pooled)  # which uploads the weights
        found = as_one_graph(pooled, lambda model=model: model.run(given, place=pooled))
        assert_as_close_as_cpu(to_numpy(found[model.outputs[0]]), on_cpu, exact)
