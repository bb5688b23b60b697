"""Captured functions and loaded models under threads and forks, and once they are dropped."""

import gc
import os
import tracemalloc

import numpy as np
import pytest

import placeops
from placeops import capture, load, run_op, to_numpy, value_and_grad
from tests.stress import model_files, programs
from tests.stress.networks import loss_of
from tests.support import randn, run_python

WIDTH, BLOCKS = 256, 3
WEIGHT_BYTES = 4 * WIDTH**2


@pytest.mark.slow_on("npu-opencl", "emulated_cuda")
@pytest.mark.thorough_on("npu-numpy")
def test_threads_race_through_the_first_calls(place):
    assert programs.run_threads(place, rounds=1)


@pytest.mark.thorough
@pytest.mark.places("cpu")
def test_threads_race_through_the_first_calls_of_a_new_process(place):
    assert int(run_python("from tests.stress.programs import *; print(run_threads('cpu', 2))"))


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["cpu", pytest.param("npu-numpy", marks=pytest.mark.slow)])
def test_a_child_goes_on_with_what_other_threads_were_running(name):
    code = f"""
        from tests.stress import places, programs
        print(programs.run_forks(places.enter({name!r}), forks=6))
    """
    assert run_python(code, timeout=2000) == "6"


def residual(weights, x):
    for weight in weights:
        x = x + run_op("relu", x @ weight * 0.5)  # the passes derive a scaled weight
    return x


def use_captured(folder, place):
    weights = model_files.weights_of(BLOCKS, WIDTH)
    return capture(lambda x: residual(weights, x), place=place)


def use_gradient(folder, place):
    weights = model_files.weights_of(BLOCKS, WIDTH)
    return capture(lambda x: value_and_grad(loss_of(residual))(weights, x), place=place)


def use_model(folder, place, write=model_files.write_paddle):
    model = load(write(folder, model_files.weights_of(BLOCKS, WIDTH)))
    return lambda x: model.run([x], place=place)


def use_onnx_model(folder, place):
    return use_model(folder, place, model_files.write_onnx)


def held():
    """The bytes of host arrays, the bytes on the NPU, and the open files, for mapped weights."""
    placeops.synchronize("npu")
    traces = tracemalloc.take_snapshot().traces if tracemalloc.is_tracing() else ()
    arrays = sum(each.size for each in traces if each.domain == np.lib.tracemalloc_domain)
    return np.array([arrays, placeops.npu.memory_info().in_use, len(os.listdir("/proc/self/fd"))])


@pytest.mark.places("cpu", "npu")
@pytest.mark.slow_on("npu-opencl")
@pytest.mark.thorough_on("npu-numpy")
@pytest.mark.parametrize(
    "make",
    [use_captured, use_gradient, use_model, pytest.param(use_onnx_model, marks=pytest.mark.peers)],
)
def test_dropping_it_frees_its_memory_without_the_collector(place, make, tmp_path, peer):
    def use_and_drop():
        function = make(tmp_path, place)
        for rows in (WIDTH, 2) * 3:
            function(randn(rows, WIDTH))
        return held()

    if make is use_onnx_model:
        peer("onnx")
    use_and_drop()  # to load kernels and fill the plan cache
    gc.collect()
    gc.disable()
    tracemalloc.start()
    try:
        before, during, after = held(), use_and_drop(), held()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert (during - before).max() >= BLOCKS * WEIGHT_BYTES
    host_bytes, npu_bytes, files = after - before
    assert (npu_bytes, files) == (0, 0)
    assert host_bytes < WEIGHT_BYTES / 16


@pytest.mark.parametrize("kind", ["paddle", pytest.param("onnx", marks=pytest.mark.peers)])
def test_a_model_of_a_thousand_nodes_is_right(kind, tmp_path, peer):
    if kind == "onnx":
        peer("onnx")
    weights, x = model_files.weights_of(200, 8), randn(2, 8)
    model = load(model_files.WRITERS[kind](tmp_path, weights))
    for _ in range(3):
        (y,) = model.run([x]).values()
        # Each block rounds its sum once.
        tolerance = len(weights) * np.finfo(np.float32).eps
        np.testing.assert_allclose(to_numpy(y), model_files.expected(weights, x), rtol=tolerance)
