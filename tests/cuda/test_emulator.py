"""The kernels under ASan and UBSan, and proof that the emulator sees the faults it is there for."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

from placeops import TensorMeta, to_numpy, to_place
from tests.cuda.schedules import module
from tests.support import ROOT

SCRIPT = """
from placeops import run_op, to_place
from tests.cuda import attention_checks, checks, emulator, linalg_checks, primitive_checks
from tests.cuda import row_checks, window_checks
from tests.cuda.schedules import module
from tests.support import both_ways, randn
emulator.settings.sanitize = {sanitize}
emulator.register()
Source, fault = module("sources").Source, {fault!r}
text = Source.text
Source.text = lambda source: text(source).replace(*fault)
place = emulator.PLACE
{check}
print(*{{source.file for source in emulator.driver.sources.values()}})
"""
CUDA = ROOT / "kernels" / "cuda"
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


def files(*patterns):
    return {str(path.relative_to(CUDA)) for each in patterns for path in CUDA.glob(f"{each}.cu")}


_ATTENTION = files("fused/attention/*", "fused/rowwise/attention_*")
_WINDOWS = files("fused/convolution/*", "fused/pool2d", "fused/interpolation")
_PRIMITIVES = files("primitives/*")
EVERY_FILE = {
    "attention": ("for check in attention_checks.PATHS: check(place)", _ATTENTION),
    "windows": ("for check in window_checks.ANYWHERE: check(place)", _WINDOWS),
    "primitives": ("for check in primitive_checks.LAYOUTS: check(place)", _PRIMITIVES),
    "the rest": (
        f"{LAYER_NORM}; row_checks.either_output_of_skip_layernorm(place)\n"
        "checks.fused_kernels_on_their_cases(place, ['float32'])",
        files("**/*") - _ATTENTION - _WINDOWS - _PRIMITIVES,
    ),
}


@pytest.mark.thorough
@pytest.mark.parametrize(("check", "expected"), EVERY_FILE.values(), ids=EVERY_FILE)
def test_every_file_is_clean_under_sanitizers(run_emulated, check, expected):
    done = run_emulated(check, sanitize=True)
    assert done.returncode == 0, done.stderr
    assert expected
    assert expected <= set(done.stdout.split())


@pytest.mark.slow
@pytest.mark.parametrize(
    "check",
    [
        "checks.fused_kernels_on_their_cases(place, ['complex64'])",
        "for check in row_checks.GEOMETRIES: check(place, ['float32'])",
        "attention_checks.attention_in_the_other_dtypes(place)",
        "window_checks.windows_in_the_other_dtypes(place)",
        "linalg_checks.spectral_norm_in_every_geometry(place, ['float32'])",
        "linalg_checks.eigvalsh_on_each_side_of_every_width(place, ['float32'])",
        "checks.fused_kernels_on_their_cases(place, ['float16', 'bfloat16'])",
        "checks.fused_kernels_on_their_cases(place, ['float64', 'complex128'])",
        "for check in row_checks.GEOMETRIES: check(place, ['float16', 'float64'])",
        "checks.views_at_any_address(place, ['float16', 'float32'])",
        "primitive_checks.casts_keep_special_values(place)",
    ],
)
def test_the_other_dtypes_and_geometries_are_clean_too(run_emulated, check):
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


@pytest.mark.thorough
def test_the_assembly_of_sm_80_is_run(run_emulated):
    fault = ("cvt.rn.bf16x2.f32 %0, %1, %2", "cvt.rn.bf16x2.f32 %0, %2, %1")
    done = run_emulated("both_ways(place, 'silu', [(8,)], 'bfloat16')", fault, sanitize=False)
    assert re.search(r"AssertionError: silu: out\[.*expected", done.stderr), done.stderr


@pytest.mark.thorough
def test_the_conversions_of_sm_75_give_the_same_bits(run_emulated):
    check = """
emulator.driver.ATTRIBUTES.update({75: 7, 76: 5})
primitive_checks.casts_round_once(place), primitive_checks.casts_keep_special_values(place)
for dtype in ("float16", "bfloat16"): both_ways(place, "softmax", [(3, 64)], dtype)
"""
    done = run_emulated(check, ("cvt.rn.bf16x2.f32", "not.on.sm75"), sanitize=False)
    assert done.returncode == 0, done.stderr


_PROBE = """
struct Probe {
  const float* x;
  float* out;
  int* arrivals;
};
KERNEL(probe, Probe, 32, 1) {
  if (threadIdx.x) return;
  args.arrivals[1 + atomicAdd(args.arrivals, 1)] = blockIdx.x;
  args.out[0] = args.x[0] * args.x[0] + args.x[1];
  args.out[1] = __fmul_rn(args.x[2], args.x[2]) + args.x[1];
}
"""


def test_products_are_contracted_and_blocks_are_shuffled(emulated):
    def kernel(schedule, x):
        out, arrivals = schedule.outputs
        schedule.zero(arrivals)
        source = module("sources").Source("probe", (), _PROBE)
        schedule.launch(source, "probe", 50, 32, x=x, out=out, arrivals=arrivals)

    x = to_place(np.float32([1 + 2**-13, -1, 1 + 2**-13]), emulated)
    results = TensorMeta((2,), "float32"), TensorMeta((51,), "int32")
    run = module("runtime.launch").Scheduled(kernel).prepared(0, [TensorMeta.of(x)], results, {})
    (out, first), (_, second) = (map(to_numpy, run(x)) for _ in range(2))
    assert out.tolist() == [2**-12 + 2**-26, 2**-12]
    assert sorted(first[1:]) == list(range(50)) != first[1:].tolist() != second[1:].tolist()
