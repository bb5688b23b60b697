"""The long forms of the stress tests. pytest runs the quick ones."""

import argparse
import importlib.util
import itertools
import sys
import time

from placeops.registry.state import plan_cache

from . import depth as deep
from . import places, programs
from .campaign import run_cases
from .crowd import THREADS, run_crowd
from .huge import run_huge
from .soak import distinct_calls, soak

_MIB = 2**20
_STAGES, _REPEATS, _FORKS = 10, 10, 30
_ALLOWED_GROWTH = 16 * _MIB
"""Over a million calls, this is a leak of 20 bytes a call."""


def properties(options, names):
    tally = run_cases(range(options.first, options.first + options.cases), names)
    outcomes = ", ".join(f"{count:,} {outcome}" for outcome, count in tally.outcomes.most_common())
    print(f"{outcomes}; right answers came from {len(tally.kernels)} (place, op, variant)")
    return not tally.failures


def memory(options, names):
    """The simulated places get a fifth of the calls."""
    flat = True
    for name in names:
        place = places.enter(name)
        shapes = options.shapes // _STAGES // (1 if place in ("cpu", "gpu") else 5)
        calls = distinct_calls(place)
        filled = soak(place, calls, plan_cache.capacity, repeats=1)
        sizes = [soak(place, calls, shapes, _REPEATS) for _ in range(_STAGES)]
        print(
            f"{name}: {shapes * _STAGES * _REPEATS:,} calls over {shapes * _STAGES:,} shapes; "
            f"resident MiB with full caches: {filled / _MIB:.1f}, "
            f"after each tenth: {' '.join(f'{size / _MIB:.1f}' for size in sizes)}",
            flush=True,
        )
        flat &= max(sizes) - filled < _ALLOWED_GROWTH
    return flat


def huge(options, names):
    run_huge()
    return True


def depth(options, names):
    """Times are only printed. The counts of lines and bytes decide."""
    passed = True
    subjects = [x for x in deep.SUBJECTS if x != "onnx" or importlib.util.find_spec("onnx")]
    for name, subject in itertools.product(names, subjects):
        place, ops = places.enter(name), options.ops
        lines, peaks = (deep.growth(subject, ops, x, place) for x in deep.MAX_GROWTH)
        times = [deep.costs(subject, n, deep.cpu_seconds, place) for n in (ops, deep.FACTOR * ops)]
        print(f"{name}: {subject}, from {ops:,} to {deep.FACTOR * ops:,} ops")
        for stage in lines:
            print(
                f"  {stage:24} lines x{lines[stage]:<5.1f} bytes x{peaks[stage]:<5.1f} "
                f"CPU ms {1e3 * times[0][stage]:7.1f} to {1e3 * times[1][stage]:7.1f}",
                flush=True,
            )
        for ratios, limit in zip((lines, peaks), deep.MAX_GROWTH.values(), strict=True):
            passed &= max(ratios.values()) <= limit
    return passed


def forks(options, names):
    """OpenCL and CUDA cannot be used in a forked child."""
    passed = True
    for name in (x for x in names if x in ("cpu", "npu-numpy")):
        right = programs.run_forks(places.enter(name), _FORKS)
        print(f"{name}: {right} of {_FORKS} children were right")
        passed &= right == _FORKS
    return passed


def threads(options, names):
    for name in names:
        rounds = programs.run_threads(places.enter(name), 10)
        print(f"{name}: {rounds:,} runs of a captured function, its gradient and a model")
        print(f"{name}: {run_crowd(places.enter(name), 30):,} calls from {THREADS} threads")
    return True


PARTS = {part.__name__: part for part in (properties, memory, huge, depth, forks, threads)}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.stress", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default, all")
    add("--place", action="append", choices=places.NAMES, help="by default, all that run here")
    add("--cases", type=int, default=100_000, help="how many property cases (%(default)s)")
    add("--first", type=int, default=0, help="the number of the first property case")
    add("--shapes", type=int, default=100_000, help="for memory, with 10 calls each (%(default)s)")
    add("--ops", type=int, default=300, help="for depth, in the shallow networks (%(default)s)")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown part {min(unknown)!r}; choose from {', '.join(PARTS)}")
    if options.cases < 1 or options.first < 0 or options.shapes < 50:
        parser.error("--cases must be at least 1, --first at least 0, and --shapes at least 50")
    if options.ops < 50:
        parser.error("--ops must be at least 50")
    names, failed = options.place or places.usable(), False
    for name, part in PARTS.items():  # in this order, since threads leaves its registrations
        if name in options.parts or not options.parts:
            start = time.monotonic()
            passed = part(options, names)
            print(f"{name}: {'ok' if passed else 'FAILED'} in {time.monotonic() - start:.0f} s")
            failed |= not passed
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
