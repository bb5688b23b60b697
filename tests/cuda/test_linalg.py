"""eigvalsh and spectral_norm on the CUDA back end: results, schedules and compiled code."""

from types import SimpleNamespace

import numpy as np
import pytest

import placeops
from placeops import TensorMeta, run_op
from placeops.testing import Sample, assert_matches
from tests.cuda import emulator, linalg_checks
from tests.cuda.linalg_checks import MATRIX_DTYPES, matrices, vectors_for
from tests.cuda.machine_code import assert_compiles_cleanly
from tests.cuda.schedules import module
from tests.support import FLOATS, checked

H100 = 132


def steps_of(op, shapes, dtype, **attrs):
    """An op's steps on an H100, apart from setting a counter to zero."""
    kernel = getattr(module(f"fused.{op.removesuffix('_grad')}"), op)
    inputs = [TensorMeta(shape, dtype) for shape in shapes]
    if op == "eigvalsh_grad":
        inputs[1] = TensorMeta(shapes[1], np.finfo(dtype).dtype)
    definition = placeops.get_op(op)
    attrs = {each.name: each.default for each in definition.attrs} | attrs
    outputs = definition.unpack(placeops.infer_shape(op, *inputs, **attrs)).values()
    steps = kernel.schedule(inputs, list(outputs), attrs, H100).steps
    return [each for each in steps if not isinstance(each, module("schedule").Memset)]


@pytest.fixture
def replanned():
    placeops.registry.forget_plans()
    yield
    placeops.registry.forget_plans()


@pytest.mark.places("gpu", emulator.PLACE)
@pytest.mark.parametrize(
    "check",
    [
        pytest.param(x, marks=[pytest.mark.slow] * ("every_width" in x.__name__))
        for x in linalg_checks.ANYWHERE
    ],
)
def test_anywhere(place, check):
    check(place)


@pytest.mark.places("gpu")
@pytest.mark.parametrize("check", linalg_checks.ON_A_GPU)
def test_on_a_gpu(place, check):
    check(place)


@pytest.mark.thorough
def test_the_opposite_schedule_on_many_multiprocessors(emulated, monkeypatch, replanned):
    monkeypatch.setattr(emulator.settings, "reversed", True)
    monkeypatch.setattr(module("runtime.launch"), "multiprocessors", lambda device: H100)
    linalg_checks.eigvalsh_on_each_side_of_every_width(emulated, ["complex64"])
    linalg_checks.eigvalsh_of_more_matrices_than_blocks(emulated)
    linalg_checks.spectral_norm_in_every_geometry(emulated, ["float32"])


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    ("shape", "dim"),
    [((512, 4608), 0), ((4096, 16384), 0), ((512, 512, 3, 3), 1), ((2**20, 8), 0), ((2**20, 8), 1)],
)
def test_spectral_norm_fills_the_gpu_in_few_launches(emulated, shape, dim, dtype):
    shapes = [shape, *vectors_for(shape, dim)]
    forward = steps_of("spectral_norm", shapes, dtype, dim=dim)
    backward = steps_of("spectral_norm_grad", [*shapes, shape], dtype, dim=dim, power_iters=0)
    assert (len(forward), len(backward)) == (3, 2)
    assert min(launch.blocks for launch in forward + backward) >= H100


@pytest.mark.parametrize("dtype", MATRIX_DTYPES)
def test_eigvalsh_is_one_launch_up_to_64(emulated, dtype):
    (launch,) = steps_of("eigvalsh", [(2000, 64, 64)], dtype)
    assert launch.blocks >= H100


def test_a_larger_batch_is_one_call_to_cusolver(emulated, monkeypatch):
    monkeypatch.setattr(emulator.cusolver.solver, "batches", [])
    checked("eigvalsh", matrices(7, 65, "float32"), place=emulated)
    assert emulator.cusolver.solver.batches == [7]


@pytest.mark.parametrize(
    ("limit", "value"),
    [
        ("_MAX_BATCH", 3),
        ("_MAX_BATCH_BYTES", 4 * 65 * 65 * 8 - 1),
        ("_MAX_WORKSPACE_BYTES", 3 * emulator.cusolver.DEVICE_BYTES_PER_MATRIX),
    ],
)
def test_a_batch_beyond_cusolvers_limits_is_cut(emulated, monkeypatch, replanned, limit, value):
    monkeypatch.setattr(module("runtime.cusolver"), limit, value)
    monkeypatch.setattr(emulator.cusolver.solver, "batches", [])
    checked("eigvalsh", matrices(7, 65, "complex64"), place=emulated)
    assert emulator.cusolver.solver.batches == [3, 3, 1]


@pytest.mark.parametrize("variant", ["default", "reference"])
def test_a_solver_failure_spoils_only_its_matrix(emulated, monkeypatch, variant):
    x = matrices(3, 70, "float32")
    x[1, 1, 0] = 0
    monkeypatch.setattr(emulator.cusolver.solver, "fails_on", lambda matrix: matrix[1, 0] == 0)
    outputs = Sample.of("eigvalsh", x).run(place=emulated, variant=variant)
    x[1, 1, 0] = np.nan
    assert_matches(Sample.of("eigvalsh", x), outputs)


@pytest.mark.parametrize(
    ("status", "error"),
    [(1, placeops.BackendUnavailableError), (2, MemoryError), (7, placeops.KernelError)],
)
def test_a_status_of_cusolver_is_an_error(emulated, monkeypatch, status, error):
    monkeypatch.setattr(emulator.cusolver.library, "cusolverDnXsyevBatched", lambda *_: status)
    with pytest.raises(error, match=f"status {status}"):
        run_op("eigvalsh", matrices(2, 65, "float32"), place=emulated)


def test_cusolver_is_refused_in_a_capture(emulated, monkeypatch):
    monkeypatch.setattr(module("runtime.cusolver"), "capture_on", lambda stream: True)
    with pytest.raises(placeops.InvalidArgumentError, match="cannot capture n = 65"):
        run_op("eigvalsh", matrices(2, 65, "float32"), place=emulated)


def test_an_old_cusolver_is_named(emulated, monkeypatch):
    solver = module("runtime.cusolver")
    finder = SimpleNamespace(load_nvidia_dynamic_lib=lambda name: SimpleNamespace(abs_path=None))
    monkeypatch.setattr(solver, "importlib", SimpleNamespace(import_module=lambda name: finder))
    with pytest.raises(placeops.BackendUnavailableError, match=r"CUDA 12\.6\.2 or later"):
        solver.load_library()


def test_calls_to_cusolver_match_their_prototypes(emulated, monkeypatch, replanned):
    solver, counts = module("runtime.cusolver"), {}
    call = solver._call

    def counting(name, *arguments):
        counts[name] = len(arguments)
        call(name, *arguments)

    monkeypatch.setattr(solver, "_call", counting)
    solver._idle_handles.clear()
    run_op("eigvalsh", matrices(2, 65, "float32"), place=emulated)
    assert counts == {name: len(types) for name, types in solver.PROTOTYPES.items()}


def instances(op, dtype):
    if op == "spectral_norm":
        calls = [(op, [(3, width), (3,), (width,)]) for width in (*range(2, 17), 2**32)]
    else:
        calls = [(op, [(2, n, n)]) for n in range(1, 70)]
        calls += [("eigvalsh_grad", [(2, n, n), (2, n)]) for n in range(1, 70)]
    steps = [step for name, shapes in calls for step in steps_of(name, shapes, dtype)]
    return list(dict.fromkeys(step.source for step in steps if hasattr(step, "source")))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        *(("spectral_norm", each) for each in FLOATS),
        *(("eigvalsh", each) for each in MATRIX_DTYPES),
    ],
)
def test_instances_compile_cleanly(nvrtc, op, dtype, architecture):
    sources = instances(op, dtype)
    assert 0 < len(sources) <= (3 if op == "spectral_norm" else 7)
    for source in sources:
        assert_compiles_cleanly(source, architecture)
