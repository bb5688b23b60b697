"""The CUDA kernels of conv2d and pool2d: their values, their launches and their machine code."""

import pytest

from placeops import TensorMeta
from tests.cuda import emulator, window_checks
from tests.cuda.machine_code import assert_compiles_cleanly
from tests.cuda.schedules import infer_call, launches_of, schedule_of

FILES = ("fused/conv2d.cu", "fused/pool2d.cu")


def schedule(op, shapes, attrs, dtype="float32"):
    return schedule_of(infer_call(op, [TensorMeta(shape, dtype) for shape in shapes], attrs))


def sources(dtype):
    launches = (x for call in window_checks.calls() for x in launches_of(schedule(*call, dtype)))
    found = {launch.source for launch in launches if launch.source.file in FILES}
    assert len(found) == len(FILES)
    return found


@pytest.mark.places("gpu", emulator.PLACE)
@pytest.mark.parametrize("check", window_checks.ANYWHERE)
def test_anywhere(place, check):
    check(place)


def test_the_paths_launch_every_kernel_in_the_opposite_schedule(emulated, monkeypatch):
    monkeypatch.setattr(emulator.settings, "reversed", True)
    monkeypatch.setattr(emulator.settings, "launches", [])
    window_checks.windows_on_every_path(emulated)
    every = {name for source in sources("float32") for name in source.kernels()}
    assert every <= set(emulator.settings.launches)


@pytest.mark.slow
@pytest.mark.places("gpu", emulator.PLACE)
def test_the_other_dtypes(place):
    window_checks.windows_on_every_path(place, ["float16", "bfloat16", "float64"])


@pytest.mark.parametrize(
    ("filter", "attrs", "kernels"),
    [
        ((64, 64, 3, 3), {}, ["im2col"]),
        ((64, 64, 1, 1), {}, []),
        ((64, 1, 3, 3), {"groups": 64}, ["depthwise"]),
    ],
)
def test_only_a_dense_window_makes_a_patch_matrix(filter, attrs, kernels):
    planned = schedule("conv2d", [(8, 64, 56, 56), filter], attrs)
    assert [launch.kernel for launch in launches_of(planned)] == kernels
    assert not planned.waits


@pytest.mark.parametrize(
    "dtype",
    [
        "bfloat16",
        "float32",
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("float16", "float64")),
    ],
)
def test_instances_compile_cleanly(nvrtc, dtype, architecture):
    for source in sources(dtype):
        assert_compiles_cleanly(source, architecture)
