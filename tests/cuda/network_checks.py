"""Checks of whole networks and training steps against cpu. They need no pytest."""

from dataclasses import replace

import numpy as np

from benchmarks import networks
from benchmarks.networks import Network
from benchmarks.precision import relative_error
from placeops import to_numpy, to_place

from .graph_checks import CALLS, watching

_IMAGES = (2, 3, 32, 32), "float32"
MODELS = [
    Network("resnet50", networks.resnet50, (_IMAGES,)),
    Network("MiniLM", networks.minilm, (((2, 20), "int64"),)),
    Network("UNet", networks.unet, (_IMAGES, ((2, 512), "float32"))),
]
_BATCH = ((4, 3, 48, 48), "float32"), ((4,), "int64")
STEP = Network("resnet18", networks.resnet18_loss, _BATCH, is_trained=True)


def assert_as_close_as_cpu(found, on_cpu, exact, least=5e-5):
    """In 16 bits each place rounds in its own way, so each is held to the float32 result."""
    error, of_cpu = (relative_error(x, exact) for x in (found, on_cpu))
    assert error <= 2 * of_cpu + least, (error, of_cpu)


def as_one_graph(place, call, waits=0):
    """The result of a call that is one graph launch, with so many waits."""
    with watching(place) as seen:
        for _ in range(CALLS):
            seen.launches.clear()
            seen.waits.clear()
            result = None  # so that the pool has its memory back
            result = call()
            if seen.launches:
                break
    assert (len(seen.segments), len(seen.launches), len(seen.waits)) == (1, 1, waits), seen
    return result


def models_match_cpu(place):
    for model in MODELS:
        exact = model.call_on("cpu")()
        for own in (model, replace(model, precision="float16")):
            found = as_one_graph(place, own.call_on(place), waits=model.label == "MiniLM")
            assert_as_close_as_cpu(to_numpy(found), own.call_on("cpu")(), exact)


def a_training_step_matches_cpu(place):
    weights, (images, labels) = STEP.weights(), STEP.arrays()

    def outcome(loss, new_weights):
        """The loss, the change in the last layer, and that in all layers."""
        changes = [(to_numpy(x) - old).ravel() for x, old in zip(new_weights, weights, strict=True)]
        return to_numpy(loss), changes[-2], np.concatenate(changes)

    exact = outcome(*STEP.captured(weights)(weights, images, labels))
    given = [to_place(x, place) for x in weights], to_place(images, place), to_place(labels, place)
    for precision in (None, "float16"):
        step = replace(STEP, precision=precision).captured(weights)
        found = outcome(*as_one_graph(place, lambda step=step: step(*given), waits=1))
        on_cpu = outcome(*step(weights, images, labels)) if precision else exact
        # One number's rounding may be lucky. An input of relu that is within rounding of 0 changes
        # the gradient of each layer before it.
        for each in zip(
            found, on_cpu, exact, (1e-3 if precision else 1e-5, 1e-4, 2e-2), strict=True
        ):
            assert_as_close_as_cpu(*each)


ON_A_GPU = [models_match_cpu, a_training_step_matches_cpu]
