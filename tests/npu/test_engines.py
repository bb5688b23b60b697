"""Choosing an engine, forking, and the OpenCL kernels under Oclgrind."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import placeops
from placeops import npu
from tests.support import ROOT, run_python

CALL = """
import os, signal, sys, numpy as np, placeops
from placeops.registry import Place
from placeops.registry.backends import open_place
def call():
    try:
        return placeops.to_numpy(placeops.run_op("sqrt", np.float32([4]), place="npu")).item()
    except placeops.PlaceopsError as error:
        return str(error)
"""


@pytest.fixture
def opencl(missing):
    try:
        npu.configure(engine="opencl")
    except placeops.BackendUnavailableError as error:
        missing("opencl", error)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("sabotage", "reason"),
    [
        ("sys.modules['pyopencl'] = None", "pyopencl is not installed"),
        ("import pyopencl; pyopencl.get_platforms = list", "there is none"),
        (
            "import placeops.kernels.npu_sim.opencl.engine as e; e.c_source = lambda *_: 'no C'",
            "BUILD_PROGRAM_FAILURE",
        ),
    ],
)
def test_without_opencl_the_numpy_engine_runs_unless_opencl_was_chosen(opencl, sabotage, reason):
    code = f"{CALL}\n{sabotage}\nprint(call())"
    described = run_python(f"{code}\nprint(open_place(Place('npu')))", PLACEOPS_NPU_ENGINE="")
    assert described.startswith("2.0\nNumPy engine")
    assert reason in described
    assert reason in run_python(code, PLACEOPS_NPU_ENGINE="opencl")


def test_an_unknown_engine_is_refused():
    assert "auto, opencl, numpy" in run_python(f"{CALL}\nprint(call())", PLACEOPS_NPU_ENGINE="cuda")


def test_a_tensor_outlives_a_change_of_engine(opencl):
    old = placeops.to_place(np.float32([4]), "npu")
    npu.configure(engine="numpy")
    assert placeops.to_numpy(old) == 4
    with pytest.raises(placeops.InvalidArgumentError, match="engine changed"):
        placeops.run_op("sqrt", old)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("engine", "before", "in_child"),
    [
        (
            "opencl",
            "kept = placeops.to_place(np.float32([1]), 'npu'); call()",
            "Start it with 'spawn'",
        ),
        ("auto", "import pyopencl; pyopencl.get_platforms()[0].get_devices()", "2.0"),
        ("opencl", "", "2.0"),
        ("numpy", "call()", "2.0"),
    ],
)
def test_a_forked_child_works_or_says_why_not(opencl, engine, before, in_child):
    code = f"""{CALL}
{before}
if (child := os.fork()) == 0:
    signal.alarm(60)
    print(call())
    placeops.npu.configure(engine="numpy")
    sys.exit(call() != 2)
print("status", os.waitpid(child, 0)[1], call())
"""
    printed = run_python(code, PLACEOPS_NPU_ENGINE=engine)
    assert in_child in printed.rpartition("\n")[0]
    assert printed.endswith("status 0 2.0")


DAEMON_THREADS = f"""
import atexit, threading
atexit.register(lambda: print(last_call()))  # runs after any handler that the NPU adds
{CALL}
def work(started):
    x = placeops.to_place(np.ones((64, 64), np.float32), "npu")
    while True:
        placeops.to_numpy(placeops.run_op("sqrt", x))
        started.set()
def last_call():
    asked.set()
    last.join()
    return answers
def answer():
    asked.wait()
    answers.append(call())
asked, answers = threading.Event(), []
last = threading.Thread(target=answer, daemon=True)
last.start()
for started in [threading.Event() for _ in range(3)]:
    threading.Thread(target=work, args=[started], daemon=True).start()
    started.wait()
"""


def test_daemon_threads_serve_exit_handlers_and_then_do_not_crash_the_exit(opencl):
    assert run_python(DAEMON_THREADS, PLACEOPS_NPU_ENGINE="opencl") == "[2.0]"


def test_queued_work_is_finished_before_the_exit(opencl):
    code = """
        import numpy as np, placeops, pyopencl as cl
        from placeops.kernels.npu_sim.opencl.shutdown import at_exit
        x = placeops.to_place(np.ones((512, 512), np.float32), "npu")
        for _ in range(20):
            placeops.run_op("matmul", x, x)
        marker = cl.enqueue_marker(x.device.engine._queue)
        complete = cl.command_execution_status.COMPLETE
        at_exit(lambda: print(marker.command_execution_status == complete))
    """
    assert run_python(code, PLACEOPS_NPU_ENGINE="opencl") == "True"


DESCRIBE = f"{CALL}\nprint(call(), open_place(Place('npu')))"


@pytest.mark.slow
def test_an_unwritable_home_costs_only_the_cache(opencl, tmp_path, monkeypatch):
    monkeypatch.delenv("POCL_CACHE_DIR", raising=False)
    home = Path(os.devnull, "home")  # not even root can write there
    settings = {"HOME": home, "XDG_CACHE_HOME": "", "TMPDIR": tmp_path}
    described = run_python(DESCRIBE, PLACEOPS_NPU_ENGINE="", **settings)
    assert described.startswith("2.0 OpenCL engine")
    assert f"{home}/.cache/placeops/pocl cannot be written" in described
    assert list(tmp_path.iterdir()) == []


def test_an_unwritable_cache_folder_is_named_as_the_cause(opencl):
    folder = Path(os.devnull, "cache")
    described = run_python(DESCRIBE, PLACEOPS_NPU_ENGINE="", POCL_CACHE_DIR=folder)
    assert f"{folder} cannot be written" in described
    assert "install" not in described


@pytest.mark.parametrize("failing", ["launch", "enqueue_copy", "enqueue_migrate_mem_objects"])
def test_a_driver_that_runs_out_of_memory_late_raises_our_error(opencl, monkeypatch, failing):
    import pyopencl as cl

    def fail(*_):
        raise cl.MemoryError("MEM_OBJECT_ALLOCATION_FAILURE")

    x = placeops.to_place(np.float32([4]), "npu")
    engine = x.device.engine
    npu.NpuOpRunner("Abs", [x], [x]).run()
    with monkeypatch.context() as patch:
        patch.setattr(engine, "_in_host_memory", False)  # as a GPU, which allocates at first use
        npu.empty((54_321,), "int64")
        if failing == "launch":
            idle = next(
                x for form, (_, x) in engine._programs.items() if "float32 = abs" in str(form[0])
            )
            idle.append(fail)  # the failed launch takes it for good
        else:
            patch.setattr(cl, failing, fail)
        with pytest.raises(placeops.OutOfMemoryError, match="ALLOCATION_FAILURE"):  # noqa: PT012
            npu.NpuOpRunner("Abs", [x], [x]).run()
            placeops.to_numpy(x)
            npu.empty((12_345_678,), "bool")
    assert placeops.to_numpy(placeops.run_op("sqrt", x)) == 2


UNDER_OCLGRIND = """
import placeops
from placeops.kernels.npu_sim import memory
from placeops.kernels.npu_sim.opencl import engine
from placeops.registry import Place, get_backend
from placeops.registry.backends import open_place
from placeops.testing import assert_matches
from placeops.testing.samples import build_sample
from placeops.testing.samples import cases_for
memory._size_class = lambda size: max(size, 1)  # so that no overrun hides in a block's slack
source = engine.c_source
engine.c_source = lambda *kernel: source(*kernel).replace(*{fault!r})
assert "Oclgrind" in open_place(Place("npu"))
for kernel in placeops.list_kernels(device="npu"):
    op = placeops.get_op(kernel.op)
    for case in cases_for(op, kernel.dtype):
        if kernel.name == "default" and case.kind != "invalid" and op.name in ({ops} or [op.name]):
            sample = build_sample(op, case, kernel.dtype)
            small = sum(array.size for array in sample.inputs.values()) < 5000
            if small and sample.attrs.get("dtype", "float32") in get_backend("npu").dtypes:
                assert_matches(sample, sample.run(place="npu"))
"""


@pytest.fixture
def oclgrind(opencl, missing, tmp_path):
    if not shutil.which("oclgrind"):
        missing("oclgrind", "it is not on the PATH")

    def run(fault=("", ""), ops=()):
        """Returns the process and the log: Oclgrind exits with 0 whatever it finds."""
        log = tmp_path / "log"
        command = [
            "oclgrind",
            "--data-races",
            "--uniform-writes",
            "--log",
            log,
            sys.executable,
            "-c",
        ]
        settings = {"PLACEOPS_NPU_ENGINE": "opencl", "PYOPENCL_NO_CACHE": "1"}
        code = UNDER_OCLGRIND.format(fault=fault, ops=ops)
        done = subprocess.run(
            [*command, code],
            cwd=ROOT,
            env=os.environ | settings,
            capture_output=True,
            text=True,
            check=False,
        )
        return done, log.read_text()

    return run


@pytest.mark.thorough
@pytest.mark.parametrize(
    "ops",
    [
        ("matmul", "widening_matmul", "scatter_add", "slice"),
        pytest.param((), marks=pytest.mark.slow),
    ],
    ids=["some", "all"],
)
def test_the_kernels_run_clean_under_oclgrind(oclgrind, ops):
    done, log = oclgrind(ops=ops)
    assert log == ""
    assert done.returncode == 0, done.stderr


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        (("int k = 0; k < count; ++k) (at)", "int k = 0; k <= count; ++k) (at)"), "Invalid write"),
    ],
)
def test_oclgrind_sees_a_planted_fault(oclgrind, fault, finding):
    assert finding in oclgrind(fault, ops=("matmul",))[1]
