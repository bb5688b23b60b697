"""Whole networks and training steps, and the checks of their indices."""

import numpy as np
import pytest

import placeops
from placeops import Input, Output, capture, run_op, to_place
from tests.cuda import index_checks, network_checks
from tests.cuda.graph_checks import X, chain
from tests.cuda.test_runtime import on_the_stub

__all__ = ["on_the_stub"]


@pytest.mark.thorough
@pytest.mark.parametrize("check", index_checks.ANYWHERE)
def test_indices_on_the_emulator(pooled, check):
    check(pooled)


@pytest.mark.thorough
def test_a_training_step_on_the_emulator(pooled):
    network_checks.a_training_step_matches_cpu(pooled)


@pytest.mark.slow
def test_the_benchmark_s_models_on_the_emulator(pooled):
    network_checks.models_match_cpu(pooled)


@pytest.mark.places("gpu")
@pytest.mark.parametrize("check", index_checks.ON_A_GPU + network_checks.ON_A_GPU)
def test_on_a_gpu(place, check):
    check(place)


@pytest.mark.thorough
def test_indices_on_the_stub(on_the_stub):
    on_the_stub("""
        from tests.cuda import index_checks
        for check in index_checks.ON_THE_STUB:
            check("gpu")
    """)


@pytest.mark.thorough
def test_a_training_loop_settles_on_graphs_with_cupy_s_own_pool(on_the_stub):
    on_the_stub("""
        from tests.cuda.graph_checks import watching
        from tests.cuda.network_checks import STEP
        launch_nothing()
        weights, (images, labels) = STEP.weights(), STEP.arrays()
        step, state = STEP.captured(weights, "gpu"), [to_place(x, "gpu") for x in weights]
        steps = ""
        for k in range(100):
            gpus.calls.clear()
            with watching("gpu") as seen:
                loss, state = step(state, images, labels)
            assert k < 2 or not seen.waits, (k, seen)
            is_replayed = len(seen.launches) == 1 and not gpus.calls["cudaGraphInstantiate"]
            steps += "g" if is_replayed else "."
        # The pool orders equal free blocks by the addresses of their Python objects, so a loop that
        # has settled may move, at any step, and takes some 8 steps to settle again.
        assert "g" * 20 in steps and steps.count("g") >= 60, steps
    """)


@pytest.mark.usefixtures("scratch_registry")
def test_an_op_with_effects_never_sees_what_a_bad_index_gave(pooled):
    seen = []
    slots = {"inputs": [Input("x")], "outputs": [Output("out")], "dtypes": ["float32"]}
    placeops.register_op("logged", **slots, infer_shape=lambda x: x.shape)
    register = placeops.register_kernel("logged", device=pooled, dtypes=["float32"])
    register(lambda ctx, x: seen.append(x) or run_op("silu", x))
    function = capture(lambda x, ids: run_op("logged", chain(x).take(ids, 0)))
    for _ in range(3):
        with pytest.raises(placeops.InvalidArgumentError, match="index 4 is out of range"):
            function(to_place(X, pooled), to_place(np.array([4]), pooled))
    assert not seen
