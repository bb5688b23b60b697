"""The other tuned kernels, on sizes that reach each of their loops and schedules."""

import ctypes
import math
import mmap
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import placeops
from placeops import run_op
from placeops.kernels.cpu.tuned.linalg import eigvalsh
from placeops.kernels.cpu.tuned.norms import spectral_norm
from placeops.testing import assert_matches
from placeops.testing.samples import build_sample, cases_for
from tests.support import FLOATS, OPS, both_ways, checked, randn

COUNTS = pytest.mark.parametrize("count", [1, 2, 7])


@COUNTS
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(
    ("rows", "length", "y_rows"), [(3001, 70, 3001), (3001, 70, 1), (3, 100_003, 1)]
)
def test_cos_sim_schedules(threads, count, dtype, rows, length, y_rows):
    threads(count)
    both_ways("cpu", "cos_sim", [(rows, length), (y_rows, length)], dtype)


@pytest.mark.thorough
@COUNTS
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("power_iters", [0, 2])
@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((67, 4611), 0),
        ((5003, 33), 0),
        ((301, 517), 1),
        ((203, 77, 3, 3), 1),
        ((9001, 2, 7), 1),
        ((5, 67, 601), 1),
    ],
)
def test_spectral_norm_schedules(
    threads, monkeypatch, scratch_registry, count, dtype, power_iters, shape, dim
):
    monkeypatch.setattr(spectral_norm, "scaled", None)  # ordinary input stays on the fast path
    threads(count)
    vectors = [(shape[dim],), (math.prod(shape) // shape[dim],)]
    both_ways("cpu", "spectral_norm", [shape, *vectors], dtype, dim=dim, power_iters=power_iters)


@pytest.mark.parametrize("exponent", range(-36, 37, 3))
def test_spectral_norm_on_both_sides_of_its_range_checks(exponent):
    inputs = [randn(9, 20) * np.float32(10.0**exponent), randn(9), randn(20)]
    checked("spectral_norm", *inputs, eps=0)
    checked("spectral_norm_grad", *inputs, randn(9, 20, seed=1), eps=0)


@COUNTS
@pytest.mark.parametrize(
    "shape", [(5003, 3, 3), (403, 9, 9), (37, 33, 33), (17, 96, 96), (6, 130, 130)]
)
def test_eigvalsh_schedules(threads, count, shape):
    threads(count)
    both_ways("cpu", "eigvalsh", [shape], "float32")
    checked("eigvalsh", randn(*shape), is_test=True, uplo="U")


@pytest.mark.thorough
@pytest.mark.parametrize("in_lanes", [True, False])
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
def test_each_eigensolver_on_every_case(monkeypatch, scratch_registry, in_lanes, dtype):
    monkeypatch.setattr(eigvalsh, "_batched_is_faster", lambda *_: in_lanes)
    placeops.registry.forget_plans()
    report = placeops.testing.check_backend(
        "cpu", cases=[f"eigvalsh/{dtype}/default/*"], quick=True
    )
    assert report.ok, report


@pytest.mark.parametrize("unit", [np.float32(1), np.complex64(1j)])
def test_the_gradient_of_large_matrices(unit):
    checked("eigvalsh_grad", randn(2, 385, 385) + unit * randn(2, 385, 385, seed=1), randn(2, 385))


def test_a_matrix_is_not_affected_by_its_neighbours():
    x = randn(40, 7, 7)
    x[3], x[4] = np.nan, x[4] * 1e30
    together, alone = run_op("eigvalsh", x), run_op("eigvalsh", x[5:6])
    np.testing.assert_equal([each[5:6] for each in together], list(alone))


@pytest.mark.parametrize("dtype", FLOATS)
def test_mul_reads_a_transposed_operand(dtype):
    x, y = randn(300, 200, dtype=dtype).T, randn(170, 300, dtype=dtype).T
    checked("mul", x, y)
    checked("mul_grad", x, y, randn(170, 200, dtype=dtype).T)


def test_mul_does_not_copy_a_large_transposed_operand():
    x, y = randn(2, 1000), randn(1000, 1000).T
    run_op("mul", x, y)
    tracemalloc.start()
    run_op("mul", x, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < y.nbytes / 10


def before_a_guard_page(shape, dtype):
    """An array that ends where memory does, so that a step past it kills the process."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    usable = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, usable + mmap.PAGESIZE), np.uint8)
    assert (
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + usable), mmap.PAGESIZE, 0)
        == 0
    )
    return np.ndarray(shape, dtype, memory, usable - size)


@pytest.mark.thorough
@pytest.mark.parametrize("name", OPS)
def test_nothing_beyond_an_array_is_touched(monkeypatch, scratch_registry, name):
    op = placeops.get_op(name)
    for dtype in op.dtypes[:3]:
        for case in (case for case in cases_for(op, dtype) if case.kind == "ragged"):
            sample = build_sample(op, case, dtype)
            inputs = {
                key: before_a_guard_page(x.shape, x.dtype) for key, x in sample.inputs.items()
            }
            for key, array in inputs.items():
                array[...] = sample.inputs[key]
            sample.run()  # compiles, which needs the real np.empty
            with monkeypatch.context() as patch:
                patch.setattr(
                    np, "empty", lambda shape, dtype=float: before_a_guard_page(shape, dtype)
                )
                placeops.registry.forget_plans()
                outputs = replace(sample, inputs=inputs).run()
            placeops.registry.forget_plans()
            assert_matches(sample, outputs)
