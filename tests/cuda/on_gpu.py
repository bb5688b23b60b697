"""Checks and times the CUDA back end on a real GPU, from a plain checkout, in under 8 minutes.

    python -m tests.cuda.on_gpu [PART ...]

It needs CuPy, NumPy, ml_dtypes and torch. The main call is checked first, and alone. Then the
checks run in processes of their own, on all cores, while the benchmark's kernels are compiled.
Last, the benchmark has the GPU to itself. Results are printed as they come.
"""

import argparse
import importlib
import os
import shutil
import signal
import sys
import time
import traceback
from collections import Counter, defaultdict
from pathlib import Path

import placeops
from benchmarks.gpu_workloads import GPU_ROWS
from placeops.registry import Place
from placeops.registry.backends import open_place
from placeops.testing import check_backend

from .processes import FAILED, OK, Job, run_jobs

PLACE = "gpu"
SANITIZERS = ("memcheck", "racecheck", "synccheck")
DEFAULT_PARTS = ("tests", "memcheck", "benchmark")
PARTS = ("tests", *SANITIZERS, "benchmark")
SECONDS, FIRST_SECONDS = 470, 55
MAIN_CALL = "checks.the_main_call"
UNSUPPORTED = "not supported here"

_THIS = [sys.executable, "-m", "tests.cuda.on_gpu"]
_BENCHMARK = [sys.executable, "-m", "benchmarks.gpu"]
_ONE_THREAD = ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"]
# Without precompiled headers, CuPy spends most of a kernel's compile time on parsing them.
_ENVIRONMENT = dict.fromkeys([*_ONE_THREAD, "CUPY_NVRTC_USE_PCH"], "1")
_LARGE_BYTES, _MOST_LARGE = 2**31, 2
_GRACE_SECONDS = 15
"""For the benchmark to finish a workload and print its summary."""
_BENCHMARK_SHARE = 0.35
_OUTPUT_LINES = 40
_OPS_PER_JOB = 6
"""Most ops take less time to check than a process takes to start CUDA."""


def check_modules():
    """Every *checks.py here and of the torch layer, by its name."""
    here = Path(__file__).parent
    paths = [*sorted(here.glob("*checks.py")), here.parent / "torch_layer" / "torch_checks.py"]
    return {x.stem: importlib.import_module(f"tests.{x.parent.name}.{x.stem}") for x in paths}


def find_checks(*lists):
    """Each function in these lists of those modules, once, by "module.function"."""
    found = {}
    for stem, module in check_modules().items():
        for check in (check for name in lists for check in getattr(module, name, ())):
            if check not in found.values():
                found[f"{stem}.{check.__name__}"] = check
    return found


def run_check(name, place):
    """One of `find_checks`, or all of an op's kernels on its cases. "op:dtype" takes one dtype."""
    if "." in name:
        find_checks("ANYWHERE", "ON_A_GPU")[name](place)
        return
    op, *dtypes = name.split(":")
    report = check_backend(place, [op], dtypes or None, complete=True, quick=True)
    assert report.ok, report
    if dtypes in ([], ["float32"]):
        report = check_backend(place, [op], ["float32"])
        assert report.ok or not report.results, report


def run_checks(names, place):
    """Run them all, whichever fail, and return the exit status."""
    status = 0
    for name in names:
        try:
            run_check(name, place)
        except Exception:
            print(f"{name} failed:\n{traceback.format_exc()}", flush=True)
            status = 1
    return status


def find_sanitizer():
    toolkit = Path(os.environ.get("CUDA_PATH", "/usr/local/cuda"), "bin")
    return shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)


def parallel_jobs(parts, sanitizer):
    """Tests come first: they matter most, and they fill the cache of compiled kernels."""
    jobs = []
    if "tests" in parts:
        # A `reference` kernel takes minutes, since each of CuPy's temporaries gets guard bands.
        kernels = [x for x in placeops.list_kernels(device=PLACE) if x.name == "reference"]
        slow = [f"{x.op}:{x.dtype}" for x in sorted(kernels, key=lambda x: x.dtype != "float32")]
        ops = [name for name in placeops.list_ops() if name not in {x.op for x in kernels}]
        batches = [[name] for name in (*slow, *find_checks("ON_A_GPU", "ANYWHERE"))]
        batches += [ops[at : at + _OPS_PER_JOB] for at in range(0, len(ops), _OPS_PER_JOB)]
        for names in batches:
            label = " ".join(names)
            jobs.append(Job("tests", label, [*_THIS, "--check", *names], "billion" in label))
    if "benchmark" in parts:
        for index, row in enumerate(GPU_ROWS):
            is_large = max(each.traffic() for each in row.workloads) > _LARGE_BYTES
            job = Job("compile", row.name, [*_BENCHMARK, "--compile", str(index)], is_large)
            # torch.compile takes minutes for a model, so those start at once.
            jobs.insert(0 if row.seconds[1] > _GRACE_SECONDS else len(jobs), job)
    # torch's pool would hide an overrun.
    names = [name for name in find_checks("ANYWHERE") if not name.startswith("torch_")]
    for tool in SANITIZERS:
        if sanitizer and tool in parts:
            # Libraries probe the driver with calls that may fail. Ours raise if they do.
            options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
            for name in names:
                # A graph is built only when addresses repeat, which takes the pool.
                pool = [] if name.startswith(("graph_", "index_")) else ["--no-pool"]
                jobs.append(Job(tool, name, [sanitizer, *options, *_THIS, *pool, "--check", name]))
    return jobs


def report(outcome):
    """Print an outcome, and return its verdict."""
    job, verdict, seconds, output = outcome
    if job.part in SANITIZERS and verdict == FAILED and "Device not supported" in output:
        verdict = UNSUPPORTED
    lines = [] if verdict in (OK, UNSUPPORTED) else output.splitlines()
    if len(lines) > 2 * _OUTPUT_LINES:  # a sanitizer's first error, and a traceback's end
        lines[_OUTPUT_LINES:-_OUTPUT_LINES] = ["..."]
    head = f"{verdict:12} {job.part:10} {seconds:4.0f} s  {job.name}"
    print("\n    ".join([head, *lines]), flush=True)
    return verdict


def run_parts(parts, seconds):
    """The exit status. A missed speed target or a missing sanitizer is not a failure."""
    start, sanitizer, tally = time.monotonic(), find_sanitizer(), defaultdict(Counter)
    if "tests" in parts:
        job = Job("tests", MAIN_CALL, [*_THIS, "--check", MAIN_CALL])
        for outcome in run_jobs([job], workers=1, seconds=min(seconds, FIRST_SECONDS)):
            # It is among the tests again, so its verdict here need not count.
            answer = {OK: "works", FAILED: "DOES NOT WORK"}.get(report(outcome), "took too long")
            print(f"The main call {answer}.", flush=True)
    share = 1 - _BENCHMARK_SHARE * ("benchmark" in parts)
    for outcome in run_jobs(
        parallel_jobs(parts, sanitizer),
        workers=len(os.sched_getaffinity(0)),
        seconds=start + seconds * share - time.monotonic(),
        most_large=_MOST_LARGE,
        environment=_ENVIRONMENT,
    ):
        tally[outcome.job.part][report(outcome)] += 1
    if "benchmark" in parts:
        left = start + seconds - time.monotonic()
        job = Job("benchmark", "table", [*_BENCHMARK, f"--seconds={left - _GRACE_SECONDS:.0f}"])
        for outcome in run_jobs([job], workers=1, seconds=left, live=True):
            tally["benchmark"][report(outcome)] += 1
    print(f"\nAfter {time.monotonic() - start:.0f} s:")
    for part in parts:
        counts = ", ".join(f"{count} {verdict}" for verdict, count in tally[part].items())
        print(f"{part:10} {counts or 'not run: compute-sanitizer was not found'}", flush=True)
    return int(any(set(tally[part]) - {OK, UNSUPPORTED} for part in parts))


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "parts",
        nargs="*",
        metavar="PART",
        help=f"any of {', '.join(PARTS)} (default: {', '.join(DEFAULT_PARTS)})",
    )
    parser.add_argument("--seconds", type=float, default=SECONDS, help="for the whole run")
    parser.add_argument("--check", nargs="+", metavar="NAME", help="as the results name them")
    parser.add_argument("--no-pool", action="store_true", help="so that a sanitizer sees overruns")
    options = parser.parse_args(arguments)
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown part {', '.join(unknown)}; choose from {', '.join(PARTS)}")
    try:
        print(open_place(Place(PLACE)), flush=True)
    except placeops.PlaceopsError as error:
        return str(error)
    if not options.check:
        return run_parts(options.parts or DEFAULT_PARTS, options.seconds)
    if options.no_pool:
        importlib.import_module("cupy").cuda.set_allocator(None)
    return run_checks(options.check, PLACE)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))  # which ends the children too
    sys.exit(main())
