"""The kernels under ASan and UBSan, and proof that the emulator sees the faults it is there for."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT

SCRIPT = """
from tests.cuda import checks, emulator
emulator.settings.sanitize = {sanitize}
emulator.register()
import emulated_cuda.fused.sources as sources
original = sources.Instance.source
def planted(instance):
    return original(instance).replace(*{fault!r})
sources.Instance.source = planted
place = emulator.PLACE
{check}
"""
GROUP_NORM = (
    "checks.both_ways(place, 'group_norm', [(2, 200, 16)], 'float32', groups=2, data_layout='NLC')"
)
COS_SIM = "checks.both_ways(place, 'cos_sim', [(3, 8), (3, 8)], 'float32')"
MISALIGNED = """
x = checks.to_place(checks.randn(13), place)[1:].reshape(3, 4)
import emulated_cuda.fused.launch as launch
launch.vector_widths = lambda dtype: (4,)
checks.run_op('cos_sim', x, x)
"""


@pytest.fixture
def run_emulated(emulated, missing):
    def run(check, fault=("", ""), *, sanitize):
        environment = dict(os.environ)
        if sanitize:
            runtimes = [
                subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
                for name in ("libasan.so", "libstdc++.so")
            ]
            if not all(map(os.path.isabs, runtimes)):
                missing("sanitizers", "g++ has no libasan")
            environment["LD_PRELOAD"] = ":".join(runtimes)
            environment["ASAN_OPTIONS"] = "detect_leaks=0:detect_stack_use_after_return=0"
        script = SCRIPT.format(sanitize=sanitize, fault=fault, check=check)
        command = [sys.executable, "-c", script]
        return subprocess.run(
            command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False
        )

    return run


@pytest.mark.parametrize(
    "dtypes", [["float16"], ["bfloat16"], ["float32", "complex64"], ["float64", "complex128"]]
)
def test_the_cases_run_clean_under_sanitizers(run_emulated, dtypes):
    done = run_emulated(f"checks.fused_kernels_on_their_cases(place, {dtypes})", sanitize=True)
    assert done.returncode == 0, done.stderr


def test_every_geometry_and_address_runs_clean_under_sanitizers(run_emulated):
    done = run_emulated(
        "checks.every_launch_geometry(place); checks.views_at_any_address(place)", sanitize=True
    )
    assert done.returncode == 0, done.stderr


def test_a_planted_overrun_is_caught(run_emulated):
    """The extra store changes no result, so only ASan can see it."""
    fault = ("if (number < rows && team.rank() == 0)", "if (number <= rows && team.rank() == 0)")
    assert "heap-buffer-overflow" in run_emulated(COS_SIM, fault, sanitize=True).stderr


def test_a_misaligned_vector_load_is_caught(run_emulated):
    assert "misaligned address" in run_emulated(MISALIGNED, sanitize=True).stderr


@pytest.mark.parametrize(
    "fault",
    [
        ("__syncthreads();  // the last call may still be reading", ""),
        ("= value;\n  __syncthreads();", "= value;"),
    ],
    ids=["before reusing scratch", "before reading it"],
)
def test_a_planted_missing_barrier_is_caught(run_emulated, fault):
    both_schedules = f"for emulator.settings.reversed in (False, True): {GROUP_NORM}"
    done = run_emulated(both_schedules, fault, sanitize=False)
    assert "AssertionError: group_norm: " in done.stderr


def test_a_barrier_that_some_threads_skip_is_caught(run_emulated):
    fault = ("if (warps == 1) return value;", "if (threadIdx.x == 77) return value;")
    assert "diverged" in run_emulated(GROUP_NORM, fault, sanitize=False).stderr
