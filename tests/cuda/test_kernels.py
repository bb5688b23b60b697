"""The CUDA back end beyond the ops' cases, which `tests/ops` runs on it."""

import importlib

import numpy as np
import pytest

import placeops
from placeops import run_op
from placeops.kernels.cuda.fused.sources import all_instances
from placeops.testing import Sample, assert_matches
from placeops.testing.samples import build_sample
from tests.cuda import checks, emulator
from tests.support import randn


def module(name):
    return importlib.import_module(f"{emulator.PLACE}.{name}")


@pytest.mark.places("gpu", emulator.PLACE)
@pytest.mark.parametrize("check", checks.ANYWHERE)
def test_anywhere(place, check):
    check(place)


@pytest.mark.places("gpu")
@pytest.mark.parametrize("check", checks.ON_A_GPU)
def test_on_a_gpu(place, check):
    check(place)


def test_the_opposite_schedule(emulated, monkeypatch):
    monkeypatch.setattr(emulator.settings, "reversed", True)
    checks.fused_kernels_on_their_cases(emulated, ["float32", "complex64"])
    checks.every_launch_geometry(emulated, ["float32"])


def test_a_grid_smaller_than_its_work(emulated, monkeypatch, scratch_registry):
    monkeypatch.setattr(module("fused.launch"), "_MAX_BLOCKS", 3)
    placeops.registry.forget_plans()
    checks.every_launch_geometry(emulated, ["float32"])


def test_the_checks_launch_every_kernel(emulated, monkeypatch):
    monkeypatch.setattr(emulator.settings, "launches", [])
    checks.every_launch_geometry(emulated, ["float32"])
    assert set(emulator.settings.launches) == {
        name for each in all_instances() for name in each.signatures()
    }


@pytest.mark.parametrize(
    ("op", "shapes", "attrs", "launches"),
    [
        ("group_norm", [(4, 8, 14, 14)], {"groups": 2}, 1),
        ("layer_norm", [(9, 64), (64,), (64,)], {}, 1),
        ("layer_norm_grad", [(9, 64), (64,), (64,), (9,), (9,), (9, 64)], {}, 3),
        ("rms_norm", [(9, 64), (64,)], {}, 1),
        ("softmax", [(9, 64)], {}, 1),
        ("softmax_grad", [(9, 64), (9, 64)], {"axis": 0}, 1),
        ("gelu", [(9, 64)], {}, 1),
        ("gelu_grad", [(9, 64), (9, 64)], {"approximate": True}, 1),
        ("silu", [(9, 64)], {}, 1),
        ("silu_grad", [(9, 64), (9, 64)], {}, 1),
        ("cos_sim", [(9, 64), (9, 64)], {}, 1),
        ("cos_sim_grad", [(9, 64), (9, 64), (9, 1), (9, 1)], {}, 1),
        ("spectral_norm", [(8, 16), (8,), (16,)], {}, 4),
        ("spectral_norm_grad", [(8, 16), (8,), (16,), (8, 16)], {"power_iters": 0}, 3),
    ],
)
def test_launch_counts(emulated, monkeypatch, op, shapes, attrs, launches):
    monkeypatch.setattr(emulator.settings, "launches", [])
    run_op(op, *(randn(*shape) for shape in shapes), **attrs, place=emulated)
    assert len(emulator.settings.launches) == launches


def test_a_solver_failure_spoils_only_its_matrix(emulated, monkeypatch):
    x = randn(3, 40, 40)
    x[1, 0, 0] = 0
    monkeypatch.setattr(emulator.cusolver.solver, "fails_on", lambda matrix: matrix[0, 0] == 0)
    outputs = Sample.of("eigvalsh", x).run(place=emulated)
    x[1, 0, 0] = np.nan
    assert_matches(Sample.of("eigvalsh", x), outputs)


def test_every_function_that_the_stand_in_lends_exists_in_cupy(emulated, missing):
    try:
        import cupy
    except ImportError as error:
        missing("nvrtc", error)
    for kernel in placeops.list_kernels(device=emulated):
        if kernel.dtype == "float32":
            op = placeops.get_op(kernel.op)
            build_sample(op, op.cases[0], "float32").run(place=emulated, variant=kernel.name)
    assert emulator.cupy.used
    assert [name for name in emulator.cupy.used if not hasattr(cupy, name)] == []


@pytest.mark.parametrize(
    ("scalars", "arrays", "words"),
    [
        ({"rows": 1.0}, {}, "rows as int64"),
        ({"team_size": 2**31}, {}, "team_size as int32"),
        ({"extra": 1}, {}, "takes"),
        ({}, {"x": np.zeros((1, 4), np.float64)}, "x as a contiguous device array of float32"),
        ({}, {"extra": np.zeros(1, np.float32)}, "takes 3 arrays"),
    ],
)
def test_launch_arguments_are_held_to_the_c_signature(emulated, scalars, arrays, words):
    launch = module("fused.launch")
    code = launch.Instance("cos_sim.cu", "float32", 4)
    scalars = {"rows": 1, "length": 4, "broadcast": 0, "team_size": 1} | scalars
    arrays = {"x": randn(1, 4), "y": randn(1, 4), "out": randn(1, 1)} | arrays
    on_device = [placeops.to_place(each, emulated) for each in arrays.values()]
    with pytest.raises(placeops.KernelError, match=words):
        launch.Launch(code, "forward", 1, 32, **scalars)(*on_device)
