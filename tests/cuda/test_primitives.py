"""The CUDA primitives, gelu and silu: their values, their launches and their machine code."""

import functools
import itertools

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

ACTIVATIONS = ("gelu", "gelu_grad", "silu", "silu_grad")
H100_MULTIPROCESSORS = 132
BY_HARD_CASES = ("cast", "scatter_add")
"""Only those reach the casts to integers, and the sort."""


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def schedule_of(op, inputs, out, **attrs):
    fused = op in ACTIVATIONS
    owner = module(f"fused.{op[:4]}") if fused else module("primitives").KERNELS
    kernel, outputs = getattr(owner, op), [out]
    if op in ("gather", "scatter_add"):
        kernel, outputs = kernel.unchecked, [out, module("index_checks").EXTREMES]
    return kernel.schedule(inputs, outputs, attrs, H100_MULTIPROCESSORS)


@pytest.fixture
def launches(emulated, monkeypatch):
    monkeypatch.setattr(emulator.settings, "launches", [])
    return emulator.settings.launches


@pytest.mark.places("gpu", emulator.PLACE)
@pytest.mark.parametrize(
    "check",
    [slow(each) if each in primitive_checks.SLOW else each for each in primitive_checks.ANYWHERE],
)
def test_anywhere(place, check):
    check(place)


@pytest.mark.places("gpu")
@pytest.mark.parametrize("check", primitive_checks.ON_A_GPU)
def test_on_a_gpu(place, check):
    check(place)


@pytest.mark.thorough
def test_the_layouts_launch_every_kernel_in_the_opposite_schedule(emulated, launches, monkeypatch):
    monkeypatch.setattr(emulator.settings, "reversed", True)
    for check in primitive_checks.LAYOUTS:
        check(emulated)
    names = {name for op in PRIMITIVES for each in instances(op) for name in each.kernels()}
    assert {name for name in names if not name.startswith("loop")} <= set(launches)


def test_bfloat16_add_is_one_launch_with_no_copy(emulated):
    x, y = TensorMeta((512, 768), "bfloat16"), TensorMeta((768,), "bfloat16")
    schedule = schedule_of("add", [x, y], x)
    (launch,) = schedule.steps
    assert set(launch.buffers) == set(schedule.buffers)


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


@pytest.mark.parametrize("alignment", [2, 16])
@pytest.mark.parametrize(
    ("batches", "size"), [((1000, 1000), 1), ((256, 256), 3), ((32, 12), 7), ((32, 12), 8)]
)
def test_a_broadcast_matmul_is_one_call_of_cublas(emulated, batches, size, alignment):
    shapes = (batches[0], 1, size, 64), (1, batches[1], 64, size), (*batches, size, size)
    x, y, out = (TensorMeta(shape, "bfloat16") for shape in shapes)
    attrs, kernel = (
        {"transpose_x": False, "transpose_y": False},
        module("primitives").KERNELS.matmul,
    )
    schedule = kernel.schedule([x, y], [out], attrs, H100_MULTIPROCESSORS, [alignment, 16])
    steps = [type(step).__name__ for step in schedule.steps]
    assert steps == ["Memcpy"] * (alignment < 16) + ["Launch", "Gemm"] + ["Launch"] * (size != 8)


def test_concat_is_one_launch_for_each_batch_of_its_flat_inputs(emulated):
    parts = (TensorMeta((2, 3), "float32"),) * 65
    schedule = schedule_of("concat", [parts], TensorMeta((130, 3), "float32"), axis=0)
    slots = [[each.slot for each in launch.buffers if each] for launch in schedule.steps]
    assert slots == [[*range(64), 65], [64, 65]]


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


@pytest.mark.thorough
def test_no_schedule_of_a_primitive_waits(emulated):
    assert {schedule.waits for op in PRIMITIVES for schedule in schedules(op)} == {False}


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
    op = get_op(f"placeops::{name}")
    samples = [
        build_sample(op, case, dtype).canonical()
        for dtype in op.dtypes
        for case in cases_for(op, dtype)
        if case.kind in ("ordinary", "ragged") or (case.kind == "hard" and name in BY_HARD_CASES)
    ]
    return [
        schedule_of(
            name,
            sample.op.grouped([TensorMeta.of(each) for each in sample.inputs.values()]),
            *sample.infer().values(),
            **sample.attrs,
        )
        for sample in samples
    ]


def instances(op):
    return dict.fromkeys(launch.source for each in schedules(op) for launch in launches_of(each))


@pytest.mark.parametrize("op", ["add", "reduce_sum", "silu"])
def test_a_new_shape_compiles_nothing(emulated, op):
    """But for one kernel for each width of vector that a row's length allows."""
    sources = set()
    for rows, length in itertools.product([2, 3, 100, 1000], [*range(64, 130), 4096, 50257]):
        x = TensorMeta((rows, length), "float16")
        inputs, out, attrs = {
            "add": ([x, TensorMeta((length,), "float16")], x, {}),
            "reduce_sum": ([x], TensorMeta((rows,), "float16"), {"axes": (1,), "keep_dims": False}),
            "silu": ([x], x, {}),
        }[op]
        sources |= {each.source for each in launches_of(schedule_of(op, inputs, out, **attrs))}
    assert len(sources) == (2 if op == "silu" else 3)


@pytest.mark.thorough
@pytest.mark.parametrize("breadth", ["one", slow("the_rest")])
@pytest.mark.parametrize("op", [op for op in (*PRIMITIVES, *ACTIVATIONS) if op != "reshape"])
def test_instances_compile_cleanly(nvrtc, op, breadth, architecture):
    sources = sorted(instances(op), key=lambda source: "bfloat16" not in str(source))
    assert sources
    for source in sources[:1] if breadth == "one" else sources[1:]:
        assert_compiles_cleanly(
            source,
            architecture,
            divides_integers=op in ("floor_divide", "remainder"),
            has_a_stack=op in ("sin", "cos"),  # for CUDA's reduction of a huge angle
        )
        moves_no_tensor = source.file.endswith(("gemm_pointers.cu", "sort_indices.cu"))
        assert moves_no_tensor or source.generated or has_16_byte_access(source, architecture)


@pytest.mark.thorough
@pytest.mark.parametrize("op", ["add", "exp", "reduce_sum", "gelu"])
def test_aligned_arrays_move_in_16_bytes(nvrtc, op):
    x = TensorMeta((512, 768), "bfloat16")
    attrs = {"reduce_sum": {"axes": (0,), "keep_dims": True}, "gelu": {"approximate": False}}
    out = TensorMeta((1, 768), "bfloat16") if op == "reduce_sum" else x
    schedule = schedule_of(op, [x] * len(get_op(op).inputs), out, **attrs.get(op, {}))
    assert has_16_byte_access(launches_of(schedule)[0].source, "sm_90")
