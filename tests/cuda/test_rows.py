"""The CUDA norms, softmax and cos_sim: their values, their instances and their machine code."""

import numpy as np
import pytest

import placeops
from placeops import TensorMeta
from tests.cuda import emulator, row_checks
from tests.cuda.machine_code import assert_compiles_cleanly, has_16_byte_access
from tests.cuda.schedules import gradient_call, infer_call, launches_of, module, schedule_of
from tests.support import FLOATS

FAMILIES = {
    "layer_norm": lambda n, c: ("layer_norm", [(n, c), (c,), (c,)], {}),
    "rms_norm": lambda n, c: ("rms_norm", [(n, c), (c,)], {}),
    "softmax": lambda n, c: ("softmax", [(n, c)], {}),
    "softmax by columns": lambda n, c: ("softmax", [(n, c)], {"axis": 0}),
    "cos_sim": lambda n, c: ("cos_sim", [(n, c), (n, c)], {}),
    "cos_sim with one row": lambda n, c: ("cos_sim", [(n, c), (1, c)], {}),
    "group_norm": lambda n, c: ("group_norm", [(n, 4, c), (4,), (4,)], {"groups": 2}),
    "group_norm NHWC": lambda n, c: (
        "group_norm",
        [(2, n, c), (c,), (c,)],
        {"groups": 1, "data_layout": "NLC"},
    ),
    "skip_layernorm": lambda n, c: ("skip_layernorm", [(n, c), (n, c), (c,), (c,)], {}),
    "group_norm_silu": lambda n, c: ("group_norm_silu", *FAMILIES["group_norm"](n, c)[1:]),
    "group_norm_silu NHWC": lambda n, c: (
        "group_norm_silu",
        *FAMILIES["group_norm NHWC"](n, c)[1:],
    ),
}


def forward_call(family, dtype, rows, length):
    op, shapes, attrs = FAMILIES[family](rows, length)
    return infer_call(op, [TensorMeta(shape, dtype) for shape in shapes], attrs)


def sources(family, dtype, rows, length):
    """Those of an op and, unless that is a rule, of its gradient."""
    forward = forward_call(family, dtype, rows, length)
    calls = [forward] if forward.op.gradient.rule else [forward, gradient_call(forward)]
    return {launch.source for call in calls for launch in launches_of(schedule_of(call))}


@pytest.mark.places("gpu", emulator.PLACE)
@pytest.mark.parametrize("check", row_checks.ANYWHERE)
def test_anywhere(place, check):
    check(place)


@pytest.mark.thorough
def test_the_geometries_launch_every_kernel_in_the_opposite_schedule(emulated, monkeypatch):
    monkeypatch.setattr(emulator.settings, "reversed", True)
    monkeypatch.setattr(emulator.settings, "launches", [])
    for check in row_checks.GEOMETRIES:
        check(emulated, ["float32"])
    every = {source for family in FAMILIES for source in sources(family, "float32", 4, 64)}
    assert set(emulator.settings.launches) == {name for each in every for name in each.kernels()}


@pytest.mark.thorough
@pytest.mark.parametrize(
    "dtype",
    ["float32", *(pytest.param(x, marks=pytest.mark.slow) for x in ("bfloat16", "float64"))],
)
def test_the_geometries_on_many_multiprocessors(emulated, monkeypatch, scratch_registry, dtype):
    monkeypatch.setattr(module("runtime.launch"), "multiprocessors", lambda device: 132)
    monkeypatch.setattr(module("fused.rowwise.tiling"), "_CACHED_BYTES", 0)
    placeops.registry.forget_plans()
    for check in row_checks.GEOMETRIES:
        check(emulated, [dtype])


@pytest.mark.parametrize(
    ("fused", "plain"),
    [
        ("skip_layernorm", "layer_norm"),
        ("group_norm_silu", "group_norm"),
        ("group_norm_silu NHWC", "group_norm NHWC"),
    ],
)
@pytest.mark.parametrize("length", [384, 4096, 2**20])
def test_a_fused_norm_takes_the_launches_of_its_plain_twin(fused, plain, length):
    fused, plain = (schedule_of(forward_call(x, "float16", 64, length)) for x in (fused, plain))
    assert len(launches_of(fused)) == len(launches_of(plain))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_new_shape_compiles_nothing(family):
    """Only the width of a load follows the sizes. The largest here are past 2^31 elements."""
    sizes = 8 * np.geomspace(1, 2**29, 40).astype(int)
    found = [sources(family, "float16", n, c) for n in (2, 1000) for c in sizes.tolist()]
    assert all(each == found[0] for each in found)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("dtype", "length"),
    [
        ("bfloat16", 8),
        *(
            pytest.param(dtype, 8, marks=pytest.mark.slow)
            for dtype in FLOATS
            if dtype != "bfloat16"
        ),
        *(pytest.param(dtype, 7, marks=pytest.mark.slow) for dtype in FLOATS),
        pytest.param("float16", 4, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("family", FAMILIES)
def test_instances_compile_cleanly(nvrtc, family, dtype, length, architecture):
    for source in sources(family, dtype, 4, length):
        assert_compiles_cleanly(source, architecture)
        assert length != 8 or has_16_byte_access(source, architecture), source
