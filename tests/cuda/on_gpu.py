"""Checks and times the CUDA back end on a real GPU, from a plain checkout with nothing installed.

    python -m tests.cuda.on_gpu [PART ...]

It needs CuPy, NumPy, ml_dtypes, torch and compute-sanitizer. Each part is meant to take under ten
minutes, and is stopped if it does not.
"""

import argparse
import subprocess
import sys
import time
import traceback

import placeops
from placeops.registry import Place
from placeops.registry.backends import open_place

from . import checks, torch_checks

PLACE = "gpu"
PART_SECONDS = 570
THIS = [sys.executable, "-m", __spec__.name, "--checks"]
BENCH = [sys.executable, "-m", "benchmarks", "--table", "gpu", "--rounds", "3"]


def sanitizer(tool):
    return ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *THIS, "sanitized"]


PARTS = {
    "tests": [*THIS, "all"],
    **{tool: sanitizer(tool) for tool in ("memcheck", "racecheck", "synccheck")},
    "bench-group-norm": [*BENCH, "group_norm"],
    "bench-compiled-nchw": [*BENCH, "compiled NCHW"],
    "bench-compiled-nhwc": [*BENCH, "compiled NHWC"],
    "bench-others": [*BENCH, "cos_sim", "spectral_norm", "eigvalsh", "mul"],
    "bench-row-wise": [*BENCH, "layer_norm", "rms_norm", "softmax", "gelu", "silu"],
}


def run_checks(which, place=PLACE):
    if which == "all":
        chosen = [checks.every_kernel_passes_the_check, *checks.ANYWHERE, *checks.ON_A_GPU]
        chosen += torch_checks.ON_A_GPU
    else:
        chosen = [checks.every_launch_geometry, checks.views_at_any_address]
    failures = 0
    for check in chosen:
        try:
            check(place)
            print(f"ok      {check.__name__}", flush=True)
        except Exception:
            failures += 1
            print(f"FAILED  {check.__name__}\n{traceback.format_exc()}", flush=True)
    return failures


def run_part(command):
    try:
        return (
            "FAILED"
            if subprocess.run(command, timeout=PART_SECONDS, check=False).returncode
            else "ran clean"
        )
    except FileNotFoundError:
        return f"NOT RUN: no {command[0]}"
    except subprocess.TimeoutExpired:
        return "TIMED OUT"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"default: all of {', '.join(PARTS)}"
    )
    parser.add_argument("--checks", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown part {', '.join(unknown)}; choose from {', '.join(PARTS)}")
    try:
        print(open_place(Place(PLACE)), flush=True)
    except placeops.PlaceopsError as error:
        return str(error)
    if options.checks:
        if options.checks == "sanitized":  # a pool would hide an overrun inside its own blocks
            sys.modules["cupy"].cuda.set_allocator(None)
        return run_checks(options.checks)

    rows = []
    for part in options.parts or PARTS:
        start = time.monotonic()
        rows.append((part, run_part(PARTS[part]), time.monotonic() - start))
    print(
        "", *(f"{part:22}{verdict:32}{seconds:4.0f} s" for part, verdict, seconds in rows), sep="\n"
    )
    return int(any(verdict != "ran clean" for _, verdict, _ in rows))


if __name__ == "__main__":
    sys.exit(main())
