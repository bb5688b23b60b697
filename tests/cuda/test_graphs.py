"""Captured functions as CUDA graphs: on the emulator, over the stubbed driver, and on a GPU."""

import gc

import pytest

import placeops
from placeops import capture, run_op, to_place
from tests.cuda import graph_checks
from tests.cuda.emulator import driver
from tests.cuda.graph_checks import X, assert_same, chain, on_host, replayed, warmed_up, watching
from tests.cuda.schedules import module
from tests.cuda.test_runtime import on_the_stub

__all__ = ["on_the_stub"]


@pytest.mark.parametrize("check", graph_checks.ANYWHERE)
def test_on_the_emulator(pooled, check):
    check(pooled)


@pytest.mark.thorough
def test_on_the_stub(on_the_stub):
    on_the_stub("""
        from tests.cuda import graph_checks
        for check in graph_checks.ON_THE_STUB:
            check("gpu")
    """)


@pytest.mark.places("gpu")
@pytest.mark.parametrize("check", graph_checks.ON_A_GPU)
def test_on_a_gpu(place, check):
    check(place)


@pytest.mark.thorough
def test_group_norm_at_real_size(pooled):
    graph_checks.group_norm_is_right_eagerly_and_captured(pooled, calls=3)


@pytest.mark.thorough
def test_group_norm_over_64_shapes(pooled):
    shapes = [(1, 32, height, 4) for height in range(1, 65)]
    graph_checks.group_norm_is_right_eagerly_and_captured(pooled, shapes, calls=3)


@pytest.mark.thorough
def test_group_norm_holds_level_memory_at_real_size(on_the_stub):
    on_the_stub("""
        from tests.cuda import graph_checks
        launch_nothing()
        graph_checks.group_norm_holds_level_memory_over_64_shapes("gpu")
    """)


def test_a_training_loop_asks_cuda_for_nothing_but_one_graph_launch_a_step(on_the_stub):
    on_the_stub("""
        import cupy
        from tests.cuda.graph_checks import assert_same, chain, on_host

        def update(a, b):
            return chain(b), chain(a)

        step = placeops.capture(update)
        state = expected = to_place(X, "gpu:1"), to_place(-X, "gpu:1")
        for _ in range(20):
            expected = update(*expected)
        for k in range(20):
            if k == 15:
                gpus.calls.clear()
            state = step(*state)
        assert gpus.calls == {"cudaGraphLaunch": 5}, gpus.calls
        assert_same(on_host(state), on_host(expected))
        assert (gpus.contexts, cupy.cuda.runtime.getDevice()) == ({1}, 0)
    """)


@pytest.mark.usefixtures("scratch_registry")
def test_a_users_kernel_runs_at_every_call(pooled):
    calls = []

    def counted(ctx, x):
        calls.append(x.shape)
        return run_op("silu", x, variant="default")

    register = placeops.register_kernel(
        "silu", device=pooled, dtypes=["float32"], name="counted", priority=-9
    )
    register(counted)
    replayed(pooled, lambda x: chain(run_op("silu", chain(x), variant="counted")), X, graphs=2)
    assert len(calls) == 2 + graph_checks.CALLS


def test_one_launch_is_not_worth_a_graph(pooled):
    replayed(pooled, lambda x: run_op("reshape", run_op("silu", x), shape=(-1,)), X, graphs=0)


def test_graphs_are_few_and_end_with_their_function(pooled):
    most = module("graphs.replay").MAX_GRAPHS
    inputs = [to_place(X, pooled) for _ in range(2 * most)]
    gc.collect()
    captured, before = warmed_up(chain, inputs[0]), len(driver.graphs) - 1
    for x in inputs:
        captured(x)
        captured(x)
    assert len(driver.graphs) == before + most
    driver.calls.clear()
    for x in inputs * 3:  # too long a cycle for the cache, so no graph would be used again
        captured(x)
    assert driver.calls["graphInstantiate"] == 0
    for _ in range(2):
        captured(x)
    del captured
    gc.collect()
    assert len(driver.graphs) == before


def test_a_failure_ends_the_capture_and_the_next_call_works(pooled, monkeypatch):
    x, captured = to_place(X, pooled), capture(lambda x: run_op("matmul", chain(x), x.T))
    with watching(pooled) as seen:
        expected = on_host(captured(x))
        captured(x)
        before = len(driver.graphs)
        with monkeypatch.context() as patch:
            patch.setattr(module("runtime.cublas"), "call", lambda *_: bytearray(2**62))
            with pytest.raises(placeops.OutOfMemoryError):
                captured(x)
        assert len(driver.graphs) <= before
        assert not driver.captures
        assert_same(on_host(captured(x)), expected)
    assert len(seen.launches) == 1
