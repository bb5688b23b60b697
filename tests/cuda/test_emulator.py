"""The kernels under ASan and UBSan, and proof that the emulator sees the faults it is there for."""

import os
import re
import subprocess
import sys

import pytest

from tests.support import ROOT

SCRIPT = """
from placeops import run_op, to_place
from tests.cuda import checks, emulator, linalg_checks, primitive_checks, row_checks, window_checks
from tests.cuda.schedules import module
from tests.support import both_ways, randn
emulator.settings.sanitize = {sanitize}
emulator.register()
Source, fault = module("sources").Source, {fault!r}
text = Source.text
Source.text = lambda source: text(source).replace(*fault)
place = emulator.PLACE
{check}
"""
LAYER_NORM = "both_ways(place, 'layer_norm', [(3, 4000)] + [(4000,)] * 2, 'float32')"
COS_SIM = "run_op('cos_sim', randn(3, 8), randn(3, 8), place=place)"
MISALIGNED = """
module("fused.cos_sim").vector_width = lambda *_: 4
x = to_place(randn(13), place)[1:].reshape(3, 4)
run_op('cos_sim', x, x)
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


def slow(check):
    return pytest.param(check, marks=pytest.mark.slow)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "check",
    [
        slow("checks.fused_kernels_on_their_cases(place, ['float32', 'complex64'])"),
        LAYER_NORM,
        slow("for check in row_checks.GEOMETRIES: check(place, ['float32'])"),
        slow("for check in primitive_checks.LAYOUTS: check(place)"),
        slow("window_checks.windows_on_every_path(place)"),
        slow("linalg_checks.spectral_norm_in_every_geometry(place, ['float32'])"),
        slow("linalg_checks.eigvalsh_on_each_side_of_every_width(place, ['float32'])"),
        slow("checks.fused_kernels_on_their_cases(place, ['float16', 'bfloat16'])"),
        slow("checks.fused_kernels_on_their_cases(place, ['float64', 'complex128'])"),
        slow("for check in row_checks.GEOMETRIES: check(place, ['float16', 'float64'])"),
        slow("checks.views_at_any_address(place, ['float16', 'float32'])"),
        slow("primitive_checks.casts_keep_special_values(place)"),
    ],
)
def test_clean_under_sanitizers(run_emulated, check):
    done = run_emulated(check, sanitize=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.thorough
def test_a_planted_overrun_is_caught(run_emulated):
    """The extra store changes no result, so only ASan can see it."""
    fault = (
        "if (slice.is_leader) out[",
        "out[geometry.rows.value] = T(0); if (slice.is_leader) out[",
    )
    assert "heap-buffer-overflow" in run_emulated(COS_SIM, fault, sanitize=True).stderr


def test_a_misaligned_vector_load_is_caught(run_emulated):
    assert "misaligned address" in run_emulated(MISALIGNED, sanitize=True).stderr


@pytest.mark.parametrize(
    ("check", "fault"),
    [
        (
            "both_ways(place, 'softmax', [(200, 32)], 'float32', axis=0)",
            ("__syncthreads();  // the last call may still be reading", ""),
        ),
        (LAYER_NORM, ("= value;\n  __syncthreads();", "= value;")),
    ],
    ids=["before reusing scratch", "before reading it"],
)
def test_a_planted_missing_barrier_is_caught(run_emulated, check, fault):
    both_schedules = f"for emulator.settings.reversed in (False, True): {check}"
    done = run_emulated(both_schedules, fault, sanitize=False)
    assert re.search(r"AssertionError: \w+: \w+\[.*expected", done.stderr), done.stderr


def test_a_barrier_that_some_threads_skip_is_caught(run_emulated):
    fault = ("if (warps == 1) return value;", "if (threadIdx.x == 77) return value;")
    assert "diverged" in run_emulated(LAYER_NORM, fault, sanitize=False).stderr
