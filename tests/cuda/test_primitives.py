"""The CUDA primitives, gelu and silu: their values, their launches and their machine code."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest

import placeops
from placeops import run_op, to_place
from placeops.opdefs import PRIMITIVES
from placeops.registry import TensorMeta, get_op
from placeops.testing.samples import build_sample, cases_for
from tests.cuda import emulator, primitive_checks
from tests.cuda.machine_code import assert_compiles_cleanly, has_16_byte_access
from tests.cuda.schedules import launches_of, module
from tests.support import randn

GATES = ("gelu", "gelu_grad", "silu", "silu_grad")
H100_MULTIPROCESSORS = 132


def schedule_of(op, inputs, out, **attrs):
    fused = op in GATES
    owner = module(f"fused.{op[:4]}") if fused else module("primitives").KERNELS
    return getattr(owner, op).schedule(inputs, [out], attrs, H100_MULTIPROCESSORS)


@pytest.fixture
def launches(emulated, monkeypatch):
    monkeypatch.setattr(emulator.settings, "launches", [])
    return emulator.settings.launches


@pytest.mark.places("gpu", emulator.PLACE)
@pytest.mark.parametrize("check", primitive_checks.ANYWHERE)
def test_anywhere(place, check):
    check(place)


@pytest.mark.places("gpu")
@pytest.mark.parametrize("check", primitive_checks.ON_A_GPU)
def test_on_a_gpu(place, check):
    check(place)


def test_the_layouts_launch_every_kernel_in_the_opposite_schedule(emulated, launches, monkeypatch):
    monkeypatch.setattr(emulator.settings, "reversed", True)
    for check in primitive_checks.LAYOUTS:
        check(emulated)
    names = {name for op in PRIMITIVES for each in instances(op) for name in each.kernels()}
    assert names - set(launches) == {"fill", "gather_1"}  # no op gathers bytes yet


def test_bfloat16_add_is_one_launch_with_no_copy(emulated):
    x, y = TensorMeta((512, 768), "bfloat16"), TensorMeta((768,), "bfloat16")
    schedule = schedule_of("add", [x, y], x)
    (launch,) = schedule.steps
    assert launch.kernel == "elementwise_broadcast"
    assert [each for each in launch.buffers if each] == schedule.buffers


@pytest.mark.parametrize(
    ("expression", "function", "dtype"),
    [
        ("x < y", np.less, "int32"),
        ("x + y", np.add, "int64"),
        ("maximum(x, y)", np.maximum, "int64"),
        ("x && y", np.logical_and, "bool"),
    ],
)
def test_the_template_takes_integers_and_booleans(emulated, expression, function, dtype):
    offset = 2**60 if dtype == "int64" else 0  # beyond what float64 holds
    x, y = ((np.int64(3 * randn(*shape)) + offset).astype(dtype) for shape in [(9, 32), (32,)])
    expected = function(x, y)
    context = SimpleNamespace(place=SimpleNamespace(index=0), outputs=TensorMeta.of(expected))
    kernel = module("primitives")._elementwise(expression)
    result = kernel(context, to_place(x, emulated), to_place(y, emulated))
    np.testing.assert_array_equal(placeops.to_numpy(result), expected, strict=True)


@pytest.mark.parametrize(
    ("shapes", "function", "sizes", "kernels"),
    [
        ([(8, 16), (16, 24)], "cublasGemmEx", (24, 8, 16, 1), []),
        ([(5, 8, 16), (16, 24)], "cublasGemmEx", (24, 40, 16, 1), []),
        ([(8, 16), (5, 16, 24)], "cublasGemmStridedBatchedEx", (24, 8, 16, 5), []),
        ([(2, 1, 8, 16), (5, 16, 24)], "cublasGemmBatchedEx", (24, 8, 16, 10), ["gemm_pointers"]),
    ],
)
def test_bfloat16_matmul_gives_cublas_the_operands_themselves(
    emulated, launches, shapes, function, sizes, kernels
):
    x, y = (to_place(randn(*shape, dtype="bfloat16"), emulated) for shape in shapes)
    run_op("matmul", x, y)
    operands = [(y.data.ptr, 14, 24), (x.data.ptr, 14, 16)]  # 14 is CUDA_R_16BF
    assert emulator.cublas.library.last == (function, *sizes, *operands)
    assert launches == kernels


@pytest.mark.parametrize(
    ("status", "error"), [(3, placeops.OutOfMemoryError), (13, placeops.KernelError)]
)
def test_a_failure_of_cublas_is_our_error(emulated, monkeypatch, status, error):
    library, x = emulator.cublas.library, randn(2, 2)
    run_op("mul", x, x, place=emulated)
    handles = len(library.handles)
    with monkeypatch.context() as patch:
        patch.setattr(library, "cublasGemmEx", lambda *_: status)
        with pytest.raises(error, match=emulator.cublas.STATUSES[status]):
            run_op("mul", x, x, place=emulated)
    run_op("mul", x, x, place=emulated)
    assert len(library.handles) == handles


def test_only_gather_waits(emulated):
    waiting = {
        op
        for op in PRIMITIVES
        for schedule in schedules(op)
        if any(getattr(step, "waits", False) for step in schedule.steps)
    }
    assert waiting == {"gather"}


@pytest.mark.parametrize(
    ("shape", "axes", "count"),
    [
        ((16384, 4096), (1,), 1),
        ((2**20, 8), (1,), 1),
        ((64, 2**20), (0,), 1),
        ((32, 2048, 7, 7), (2, 3), 1),
        ((4, 2**24), (1,), 2),
        ((16384, 4096), (0,), 2),
        ((64, 32, 56, 56), (0, 2, 3), 2),
        ((2**33 + 1,), (0,), 2),
    ],
)
def test_a_large_reduction_fills_the_gpu(emulated, shape, axes, count):
    out = TensorMeta(tuple(np.delete(shape, axes).tolist()), "bfloat16")
    x = TensorMeta(shape, "bfloat16")
    schedule = schedule_of("reduce_sum", [x], out, axes=axes, keep_dims=False)
    assert len(schedule.steps) == count
    assert schedule.steps[0].blocks >= H100_MULTIPROCESSORS
    assert sum(each.nbytes for each in schedule.buffers[2:]) <= x.size * 2 / 32


@functools.cache
def schedules(name):
    """Those of an op's cases, in every dtype."""
    if name == "reshape":
        return []
    op = get_op(name)
    samples = [
        build_sample(op, case, dtype).canonical()
        for dtype in op.dtypes
        for case in cases_for(op, dtype)
        if case.kind in ("ordinary", "ragged")
    ]
    return [
        schedule_of(
            name,
            [TensorMeta.of(each) for each in sample.inputs.values()],
            *sample.infer().values(),
            **sample.attrs,
        )
        for sample in samples
    ]


def instances(op):
    return dict.fromkeys(launch.source for each in schedules(op) for launch in launches_of(each))


@pytest.mark.parametrize("op", ["add", "reduce_sum", "silu"])
def test_a_new_shape_compiles_nothing(emulated, op):
    assert len(instances(op)) == len(get_op(op).dtypes)


@pytest.mark.parametrize("op", [op for op in (*PRIMITIVES, *GATES) if op != "reshape"])
def test_instances_compile_cleanly(nvrtc, op, architecture):
    assert instances(op)
    for source in instances(op):
        assert_compiles_cleanly(source, architecture)
        assert op == "matmul" or has_16_byte_access(source, architecture), source
