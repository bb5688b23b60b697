"""Time each variant of an op, of recorded calls or of a model's calls, and check it."""

import argparse
import math
from pathlib import Path

from rich.console import Console

from placeops.models import load
from placeops.registry import as_dtype, get_op, listed, require
from placeops.registry.internal import Inferred, shortest_name
from placeops.testing.bench import Bench, Measurement, Subject, Timing
from placeops.testing.model.calls import ModelCalls
from placeops.testing.runners.imports import import_modules
from placeops.testing.timing import duration

from . import subjects
from .run import add_import_option, add_input_options, add_precision_option, inputs_for

_ROW = "  {:<14} {:>9} {:>9} {:>10}  {}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("op", nargs="*", default=[], metavar="OP", help="the op; or only these of a file's")
    add("--place", default="cpu")
    add("--calls", metavar="FILE", help="time the calls that placeops.testing.record saved")
    add("--model", metavar="FILE", help="time this saved model, and each of its distinct calls")
    add_input_options(parser)
    add_precision_option(parser)
    add("--attr", action="extend", nargs="+", default=[], metavar="NAME=VALUE", help="of the op")
    add("--dtype", help="the op's (float32); with --calls or --model, only this one")
    add("--variant", action="extend", nargs="+", default=[], help="only these variants")
    add("--seed", type=int, default=0, help="for the inputs that are not given")
    add("--seconds", type=float, default=0.2, help="for each variant of a call (%(default)s)")
    add("--no-check", action="store_true", help="leave out the checker")
    add("--json", metavar="FILE", help="write the results as JSON")
    add_import_option(parser)


def _validate(options: argparse.Namespace) -> None:
    require(not (options.calls and options.model), "time a model or recorded calls, not both.")
    require(options.model or not options.precision, "--precision is for a --model.")
    if options.calls or options.model:
        require(not options.attr, "--attr is for one op; a file's calls have their own.")
        require(
            options.model or not (options.shape or options.input),
            "recorded calls have their own inputs.",
        )
    else:
        require(
            len(options.op) == 1,
            "name one op, or give --calls or --model.\n"
            "For example: placeops bench softmax --shape 4096x768",
        )
    require(0 < options.seconds < math.inf, f"--seconds must be above 0, got {options.seconds}.")
    require(options.seed >= 0, f"seed must be an integer >= 0, got {options.seed}.")
    if options.json:  # before the work, not after
        path = Path(options.json)
        require(path.parent.is_dir() and not path.is_dir(), f"cannot write a file at {path}.")


def _name(call: Inferred) -> str:
    return shortest_name(call.op.generic or call.op)


def _only_asked(found: list[Subject], options: argparse.Namespace) -> list[Subject]:
    ops = [shortest_name(get_op(name)) for name in options.op]
    kept = [
        each
        for each in found
        if (not ops or _name(each.call) in ops)
        and (options.dtype is None or each.call.dtype == as_dtype(options.dtype))
    ]
    held = dict.fromkeys(f"{_name(each.call)} in {each.call.dtype.name}" for each in found)
    require(kept, f"there is no call to time.\nThe file has: {listed(held)}.")
    return kept


def _title(subject: Subject) -> str:
    """The call, with only the attributes that are not defaults."""
    call = subject.call
    words = [f"{x.dtype.name}{list(x.shape)}" for x in call.inputs if x]
    attrs = ((attr, call.attrs[attr.name]) for attr in call.op.attrs)
    words += [f"{attr.name}={value!r}" for attr, value in attrs if value != attr.default]
    return f"{_name(call)}({', '.join(words)})" + f", {subject.repeats} times" * (
        subject.repeats > 1
    )


def _verdict(timing: Timing) -> str:
    if timing.status == "failed":
        return f"FAILED [{timing.check}] {timing.message}"
    if timing.status == "unsupported":
        return timing.message
    return timing.status + ("" if timing.ratio is None else f", {timing.ratio:.2f} of the limit")


def _print(measurement: Measurement, console: Console) -> None:
    console.print(_title(measurement.subject), style="bold", soft_wrap=True)
    for each in measurement.timings:
        row = _ROW.format(
            each.variant + " *" * each.chosen,
            duration(each.seconds) if each.seconds else "",
            f"{each.bytes_per_second / 1e9:.3g}" if each.bytes_per_second else "",
            f"{each.share_of_copy:.1%}" if each.share_of_copy else "",
            _verdict(each),
        )
        console.print(row, style="red" if each.status == "failed" else None, soft_wrap=True)
    for line in measurement.problem.splitlines():
        console.print(f"  {line}", style="red", soft_wrap=True)


def _print_notes(done: list[Measurement], bench: Bench, console: Console) -> None:
    timings = [each for measurement in done for each in measurement.timings]
    if any(each.chosen for each in timings):
        console.print("\n* is the variant that run_op picks.")
    if any(each.bytes_per_second and not each.share_of_copy for each in timings):
        console.print(f"No copy was timed: {bench.place} has neither concat nor abs for float32.")


def run(options: argparse.Namespace, console: Console) -> int:
    _validate(options)
    import_modules(options.imports)
    bench = Bench(options.place, options.seconds, check=not options.no_check)
    whole = None
    if options.model:
        model = load(options.model, precision=options.precision)
        inputs = inputs_for(model, options)
        calls = ModelCalls(options.model, model, inputs, options.seed, str(bench.place))
        work = _only_asked(subjects.of_model(calls), options)
        if not (options.op or options.dtype or calls.needs(calls.program)):
            whole = calls
    elif options.calls:
        work = _only_asked(subjects.of_calls(options.calls, options.seed), options)
    else:
        work = subjects.of_op(options)
    if options.variant:
        bench.require_variants(work, options.variant)

    console.print(f"{bench.place}: {bench.description}", soft_wrap=True)
    timing = bench.measure_model(whole) if whole else Timing("", chosen=False)
    if timing.seconds:
        console.print(f"The whole model takes {duration(timing.seconds)}.")
    if whole:
        console.print(f"The whole model's results: {_verdict(timing)}", soft_wrap=True)
    console.print("\n" + _ROW.format("variant", "time", "GB/s", "of a copy", "checker"))
    done: list[Measurement] = []
    try:
        for subject in work:
            measurement = bench.measure(subject, options.variant)
            if measurement.timings or measurement.problem:
                done.append(measurement)
                _print(measurement, console)
    finally:  # what was measured before Ctrl-C is kept
        if options.json and done:
            bench.save_json(done, timing.seconds, options.json)
    _print_notes(done, bench, console)
    return 0 if timing.status != "failed" and all(each.ok for each in done) else 1
