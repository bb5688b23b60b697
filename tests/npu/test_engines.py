"""Choosing an engine, forking, and the OpenCL kernels under Oclgrind."""

import os
import shutil
import subprocess
import sys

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


@pytest.mark.parametrize(
    ("sabotage", "reason"),
    [
        ("sys.modules['pyopencl'] = None", "pyopencl is not installed"),
        ("import pyopencl; pyopencl.get_platforms = list", "there is none"),
        (
            "import placeops.kernels.npu_sim.opencl.engine as e; e.source = lambda: 'no C'",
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


UNDER_OCLGRIND = """
import placeops
from placeops.kernels.npu_sim import memory
from placeops.kernels.npu_sim.opencl import engine
from placeops.registry import Place
from placeops.registry.backends import open_place
from placeops.testing import assert_matches
from placeops.testing.samples import build_sample
from placeops.testing.samples import cases_for
memory._size_class = lambda size: max(size, 1)  # so that no overrun hides in a block's slack
source = engine.source()
engine.source = lambda: source.replace(*{fault!r})
assert "Oclgrind" in open_place(Place("npu"))
for kernel in placeops.list_kernels(device="npu"):
    op = placeops.get_op(kernel.op)
    for case in cases_for(op, kernel.dtype):
        if kernel.name == "default" and case.kind != "invalid" and op.name in ({ops} or [op.name]):
            sample = build_sample(op, case, kernel.dtype)
            small = sum(array.size for array in sample.inputs.values()) < 5000
            if small and sample.attrs.get("dtype", "float32") in ("float16", "float32"):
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


def test_the_kernels_run_clean_under_oclgrind(oclgrind):
    done, log = oclgrind()
    assert log == ""
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        (("if (row + r < rows) store", "if (row + r <= rows) store"), "Invalid write"),
        (("panels + panel * terms * width", "panels + panel / 2 * terms * width"), "data race"),
    ],
)
def test_oclgrind_sees_a_planted_fault(oclgrind, fault, finding):
    assert finding in oclgrind(fault, ops=("matmul",))[1]
