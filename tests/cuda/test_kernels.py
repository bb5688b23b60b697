"""The CUDA back end beyond the ops' cases, which `tests/ops` runs on it."""

import numpy as np
import pytest

import placeops
from placeops.registry import TensorMeta, as_dtype
from placeops.testing.samples import build_sample
from tests.cuda import checks, emulator
from tests.cuda.schedules import module
from tests.support import OPS


@pytest.mark.places("gpu", emulator.PLACE)
@pytest.mark.parametrize("check", checks.ANYWHERE)
def test_anywhere(place, check):
    check(place)


@pytest.mark.places("gpu")
@pytest.mark.parametrize("check", checks.ON_A_GPU)
def test_on_a_gpu(place, check):
    check(place)


@pytest.mark.thorough
def test_the_opposite_schedule(emulated, monkeypatch):
    monkeypatch.setattr(emulator.settings, "reversed", True)
    checks.fused_kernels_on_their_cases(emulated, ["float32", "complex64"])


@pytest.mark.thorough
def test_every_function_that_the_stand_in_lends_exists_in_cupy(emulated, missing):
    try:
        import cupy
    except ImportError as error:
        missing("nvrtc", error)
    for kernel in placeops.list_kernels(device=emulated):
        if kernel.dtype == "float32" and kernel.op in OPS:
            op = placeops.get_op(kernel.op)
            build_sample(op, op.cases[0], "float32").run(place=emulated, variant=kernel.name)
    assert emulator.cupy.used
    assert [name for name in emulator.cupy.used if not hasattr(cupy, name)] == []


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"broadcast": 0.5}, "broadcast must be bool"),
        ({"extra": 1}, "has the fields"),
        ({"geometry": {"rows": 1}}, "geometry has the fields"),
        ({"group_size": 2**31}, "group_size must be int32"),
        ({"x": "out"}, "takes x as a buffer of float32"),
        ({"out": "x"}, "would write to an input"),
        ({"threads": 512}, "cannot run 1 blocks of 512"),
    ],
)
def test_launch_arguments_are_held_to_the_kernels_struct(changes, words):
    tiling, x = module("fused.rowwise.tiling"), TensorMeta((1, 4), "float32")
    schedule = module("schedule").Schedule([x], [TensorMeta((1, 1), "float64")], 1)
    kernels = tiling.KernelSet.of("cos_sim", as_dtype("float32"), 4, inputs=2, state=5)
    geometry = tiling.whole_rows(kernels, 1, 4).geometry
    buffers = {"x": schedule.inputs[0], "out": schedule.outputs[0]}
    fields = {"x": None, "y": None, "out": None, "partials": None, "broadcast": False}
    fields |= {"geometry": geometry, "threads": 32}
    for name, value in changes.items():
        (geometry if name in geometry else fields)[name] = (
            buffers[value] if name in buffers else value
        )
    with pytest.raises(placeops.KernelError, match=words):
        schedule.launch(kernels.source, "cos_sim_small", 1, fields.pop("threads"), **fields)


def test_a_grid_past_the_limit_is_out_of_memory(emulated):
    x = np.broadcast_to(np.float32(0), (2**45,))
    with pytest.raises(placeops.OutOfMemoryError, match="blocks; the most is"):
        placeops.run_op("exp", x, place=emulated)
