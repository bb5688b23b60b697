"""Counts the wrong kernels that `check_function` flags, and the sound ones, beside
`torch.testing.assert_close` on the one example."""

import argparse
import fnmatch
import importlib
import os
import statistics
import textwrap
import time
import warnings
from typing import Any, NamedTuple

import torch

from placeops.testing import check_function

from ..tables import duration, print_header, print_row
from .entry import Entry
from .verdicts import Inputs, assert_close_objection, decide, decide_crash

_SETS = {
    "planted": ["planted_numpy", "planted_c", "planted_torch"],
    "torch": ["torch_modules"],
    "liger": ["liger"],
}
_JUDGES = ("check_function", "assert_close")
_ROW_KERNELS = {
    "softmax": "softmax in NumPy",
    "torch_rms_norm": "rms_norm with gradients in torch",
    "liger_rms_norm": "Liger's rms_norm",
}


class Score(NamedTuple):
    name: str
    is_wrong: bool
    objections: dict[str, str | None]
    """By judge. None is a pass."""
    seconds: float


def disputes(entry: Entry, failures: list[Any], doubts_example: bool) -> bool:
    """Does float64 uphold any objection to an entry that is presumed sound?"""
    decisions = {}
    for failure in failures:
        inputs = Inputs(failure.inputs, failure.cotangents, getattr(failure, "parameters", None))
        judge = decide_crash if failure.check == "crash" else decide
        decisions[f"{failure.case} ({failure.check})"] = judge(entry.build(), inputs)
    if doubts_example:
        subject = entry.build()
        decisions["example (assert_close)"] = decide(subject, Inputs(subject.example))
    for case, (is_real, reason) in decisions.items():
        verdict = "real bug" if is_real else "false alarm"
        print(f"{entry.name}, {case}: {verdict}: {reason}", flush=True)
    return any(each.is_real for each in decisions.values())


def score(entry: Entry, *, is_presumed: bool, seed: int, verbose: bool) -> Score:
    baseline = assert_close_objection(entry.build())
    kernel, reference, example, options = entry.build()
    start = time.perf_counter()
    try:
        report = check_function(
            kernel, reference=reference, examples=[example], seed=seed, **options
        )
    except Exception as error:
        # It counts against the checker either way: a miss, or a sound kernel turned away.
        print(f"{entry.name}: check_function raises {error!r:.300}", flush=True)
        failures, objection = [], None if entry.is_wrong else f"raises {type(error).__name__}"
    else:
        failures = report.failures
        cases = ", ".join(f"{each.case} ({each.check})" for each in failures)
        objection = None if report.ok else cases or "not ok, with no failure"
    seconds = time.perf_counter() - start
    if verbose:
        print(f"{entry.name}: {objection or 'ok'}, in {duration(seconds)}", flush=True)
        for failure in failures[:1]:
            print(textwrap.indent(failure.message, "    "), flush=True)
    is_wrong = disputes(entry, failures, baseline is not None) if is_presumed else entry.is_wrong
    return Score(
        entry.name, is_wrong, dict(zip(_JUDGES, (objection, baseline), strict=True)), seconds
    )


def print_scores(sets: dict[str, list[Score]]) -> None:
    print_header("set", "judge", "wrong kernels flagged", "sound kernels flagged")
    for name, scores in sets.items():
        groups = [[x for x in scores if x.is_wrong == is_wrong] for is_wrong in (True, False)]
        for judge in _JUDGES:
            flagged = [sum(x.objections[judge] is not None for x in group) for group in groups]
            print_row(
                name, judge, *(f"{n} of {len(x)}" for n, x in zip(flagged, groups, strict=True))
            )
    if sets.keys() - {"planted"}:
        print("\nOutside the planted set, the wrong kernels are those that a judge found.")

    print_header("set", "judge", "mistake", "kernel", "objection")
    for name, scores in sets.items():
        for judge in _JUDGES:
            for each in scores:
                objection = each.objections[judge]
                if each.is_wrong == (objection is None):
                    mistake = "miss" if each.is_wrong else "false alarm"
                    print_row(name, judge, mistake, each.name, (objection or "")[:120])

    print_header("check_function on", "median", "longest")
    for name, scores in sets.items():
        slowest = max(scores, key=lambda each: each.seconds)
        median = statistics.median(each.seconds for each in scores)
        print_row(name, duration(median), f"{duration(slowest.seconds)} ({slowest.name})")
    for each in (x for scores in sets.values() for x in scores if x.name in _ROW_KERNELS):
        print_row(_ROW_KERNELS[each.name], duration(each.seconds), "")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.checker", description=__doc__)
    parser.add_argument("--set", nargs="+", choices=list(_SETS), default=list(_SETS))
    parser.add_argument("--only", default="*", metavar="PATTERN", help="names, with * and ?")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="print each check's verdict")
    options = parser.parse_args()
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports triton
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", RuntimeWarning)  # kernels overflow, as they are meant to
    sets = {}
    for name in options.set:
        modules = [importlib.import_module(f".{each}", __package__) for each in _SETS[name]]
        scores = [
            score(entry, is_presumed=name != "planted", seed=options.seed, verbose=options.verbose)
            for module in modules
            for entry in module.ENTRIES
            if fnmatch.fnmatchcase(entry.name, options.only)
        ]
        if scores:
            sets[name] = scores
    if not sets:
        parser.error(f"no kernel's name matches {options.only!r}")
    print_scores(sets)


if __name__ == "__main__":
    main()
