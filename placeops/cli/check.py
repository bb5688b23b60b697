"""Check every kernel of a place, or a pair of KernelBench files, against float64."""

import argparse
import contextlib
import os
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

from rich.console import Console
from rich.text import Text

from placeops.models import load
from placeops.models.model import calls_on, limits_met, needs_of
from placeops.registry import HALF_DTYPES, listed, require
from placeops.registry.internal import parse_place
from placeops.testing import (
    CheckInterrupted,
    Report,
    Result,
    check_backend,
    save_html,
    save_json,
    save_junit,
    save_markdown,
)
from placeops.testing.kernelbench import check_files
from placeops.testing.opinfo import check_opinfo
from placeops.testing.reports.progress import show_progress
from placeops.testing.reports.report import MOST_OUTPUT_ROWS
from placeops.testing.reports.termination import Terminated, terminating_as_interrupt
from placeops.testing.runners.imports import import_modules
from placeops.testing.runners.jobs import WHOLE

from .ops import short_dtype
from .run import add_fallback_option, add_import_option, add_input_options, inputs_for
from .tables import table

Progress: TypeAlias = Callable[[list[Any]], Iterator[Any]]

_FAILURES_SHOWN = 20
_WRITERS: dict[str, Callable[[list[Report], Path], None]] = {
    "json": save_json,
    "html": save_html,
    "junit": save_junit,
    "markdown": save_markdown,
}
_NOT_FOR_OPINFO = ("calls", "model", "precision", "fallback", "fuzz", "huge")
_STYLES = {"passed": "green", "failed": "bold red", "known": "magenta"}


def _add_isolation_options(add: Callable[..., object]) -> None:
    add("--timeout", type=float, default=300, metavar="SECONDS", help="for one call (%(default)s)")
    add("--in-process", action="store_true", help="use no child process, as for a debugger")


def add_process_options(parser: argparse.ArgumentParser) -> None:
    _add_isolation_options(parser.add_argument)
    add_import_option(parser)


def _add_place_options(parser: Any) -> None:
    add = parser.add_argument
    add("--place", action="extend", nargs="+", help="one or more places")
    add("--op", action="extend", nargs="+", help="only these ops")
    add("--dtype", action="extend", nargs="+", help="only these dtypes")
    add("--case", action="extend", nargs="+", metavar="ID", help="only these cases; * and ? match")
    add("--calls", metavar="FILE", help="check the calls that placeops.testing.record saved")
    add("--model", metavar="FILE", help="check this saved model's calls, and then the whole")
    add_input_options(parser)
    add_fallback_option(parser)
    add("--opinfo", action="store_true", help="run torch's OpInfo suite through torch.compile")
    add("--gradients", action="store_true", help="with --opinfo, run the backward graphs too")
    add("--fuzz", type=int, default=0, metavar="N", help="add N random cases per op and dtype")
    add("--huge", action="store_true", help="add cases with over 2^31 elements")
    add("--complete", action="store_true", help="fail if a kernel is missing")
    add(
        "--opset",
        type=int,
        default=1,
        metavar="N",
        help="--complete asks for the built-in ops up to this set (%(default)s)",
    )
    add("--known-failures", metavar="FILE", help="ids that are expected to fail, one to a line")
    add(
        "--save-to",
        default="placeops-failures",
        metavar="DIR",
        help="for failing inputs (%(default)s)",
    )
    add("--jobs", type=int, default=1, metavar="N", help="child processes that share the work")
    add("--fail-fast", action="store_true", help="stop at the first failure")
    add_import_option(parser)


def _add_file_options(parser: Any) -> None:
    add, many = parser.add_argument, {"action": "extend", "nargs": "+", "default": []}
    add("--rtol", type=float, help="a relative tolerance that the kernel declares")
    add("--atol", type=float, help="an absolute tolerance that the kernel declares")
    add("--rounds-intermediates", action="store_true", help="it stores steps in 16 bits")
    add("--nondeterministic", action="store_true", help="it need not give the same bits twice")
    add("--keep-size", **many, type=int, metavar="N", help="never change these sizes")
    add("--skip", **many, metavar="CASE", help="leave out these cases; * and ? match")
    add("--full-size", action="store_true", help="do not scale a large example down")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "reference",
        nargs="?",
        metavar="REFERENCE.py",
        help="has Model, get_inputs and get_init_inputs",
    )
    add("kernel", nargs="?", metavar="KERNEL.py", help="has ModelNew; by default the same file")
    add("--seed", type=int, default=0, help="other values for the same cases")
    add(
        "--precision",
        choices=["tf32", *HALF_DTYPES],
        help="what KERNEL.py computes in, or what a --model's products run in",
    )
    add("--quick", action="store_true", help="only small cases")
    add("--json", metavar="FILE", help="write the results as JSON")
    add("--html", metavar="FILE", help="write the results as one HTML page")
    add("--junit", metavar="FILE", help="write the results as JUnit XML")
    add("--markdown", metavar="FILE", help="write a summary in Markdown")
    _add_isolation_options(add)
    _add_place_options(parser.add_argument_group("for a place"))
    _add_file_options(parser.add_argument_group("for files"))


def _require_one_mode(options: argparse.Namespace) -> None:
    require(
        options.place or options.reference,
        "check needs --place PLACE, or the files REFERENCE.py KERNEL.py.",
    )
    other = argparse.ArgumentParser()
    (_add_place_options if options.reference else _add_file_options)(other)
    stray = [
        "--import" if name == "imports" else f"--{name.replace('_', '-')}"
        for name, default in vars(other.parse_args([])).items()
        if getattr(options, name) != default
    ]
    mode = (
        f"a file such as {options.reference}" if options.reference else "--place, only with files"
    )
    require(not stray, f"{listed(stray)} cannot be used with {mode}.")


def _print_failure(result: Result, imports: list[str], console: Console, seen: set[str]) -> None:
    console.print(Text(result.id, "bold"), soft_wrap=True)
    console.print(f"  {result.check}: " + "\n    ".join(result.lines), soft_wrap=True)
    if result.traceback:
        lines = ["(the same traceback as above)"] if result.traceback in seen else None
        for line in lines or result.traceback.splitlines():
            console.print(Text(f"    {line}", "dim"), soft_wrap=True)
        seen.add(result.traceback)
    if result.saved:
        options = [word for name in imports for word in ("--import", name)]
        path = os.path.join(".", result.saved) if result.saved.startswith("-") else result.saved
        console.print(f"  {shlex.join(['placeops', 'replay', *options, path])}", soft_wrap=True)


def _print_report(report: Report, imports: list[str], console: Console) -> None:
    dtypes, rows = report.grid()
    grid = table("worst error / limit", *map(short_dtype, dtypes))
    for op, cells in rows.items():
        grid.add_row(
            op,
            *(Text(str(cell), _STYLES.get(cell.status, "dim")) if cell else "" for cell in cells),
        )
    console.print(f"{report.place}: {report.description}\n", grid, "")
    tracebacks: set[str] = set()
    for result in report.failures[:_FAILURES_SHOWN]:
        _print_failure(result, imports, console, tracebacks)
    if len(report.failures) > _FAILURES_SHOWN:
        console.print(
            f"... and {len(report.failures) - _FAILURES_SHOWN} more; --json and --html list all."
        )
    if report.complete and report.missing:
        lacking = (f"{op} for {dtype}" for op, dtype in report.missing[:_FAILURES_SHOWN])
        more = ", ..." * (len(report.missing) > _FAILURES_SHOWN)
        console.print(f"No kernel: {', '.join(lacking)}{more}", soft_wrap=True)
    for result in report.unserved if report.complete else []:
        console.print(f"No variant supports {result.id}", soft_wrap=True)
    for pattern in report.fixed:
        console.print(f"Listed as a known failure, but passes: {pattern}", soft_wrap=True)
    for line in report.verdict.lines(MOST_OUTPUT_ROWS) if report.verdict else []:
        console.print(Text(line, "bold red" if line.endswith("FAILED") else ""), soft_wrap=True)
    for note in report.notes():
        console.print(note, soft_wrap=True)
    console.print(Text(report.summary(), "green" if report.ok else "bold red"), soft_wrap=True)


@contextlib.contextmanager
def _progress() -> Iterator[Progress]:
    """Erases the bar on the way out, when an exception's frames may still hold its iterator."""
    with contextlib.ExitStack() as bars:
        yield lambda work: bars.enter_context(contextlib.closing(show_progress(work)))


def _announce_needs(place: str, options: argparse.Namespace, console: Console) -> dict[str, Any]:
    """Prints the kernels that a place lacks for the model, and returns the inputs it used."""
    model = load(options.model, precision=options.precision)
    inputs = inputs_for(model, options)
    import_modules(options.imports)
    target = parse_place(place)
    program, device = calls_on(model, inputs, target, options.fallback), target.device
    needs, limits = needs_of(program, device), limits_met(program, device)
    lacks = "; ".join(f"{op} for {dtype}" for op, dtype in needs) or "nothing"
    console.print(f"For this model, {place} lacks {lacks}. {limits}".rstrip(), soft_wrap=True)
    return inputs


def _check_files(options: argparse.Namespace, progress: Progress) -> Report:
    return check_files(
        options.reference,
        options.kernel,
        full_size=options.full_size,
        keep_sizes=options.keep_size,
        skip=options.skip,
        rtol=options.rtol,
        atol=options.atol,
        precision=options.precision,
        rounds_intermediates=options.rounds_intermediates,
        deterministic=not options.nondeterministic,
        seed=options.seed,
        quick=options.quick,
        isolate=False if options.in_process else None,
        timeout=options.timeout,
        progress=progress,
    )


def _check(place: str, options: argparse.Namespace, console: Console, progress: Progress) -> Report:
    if options.reference:
        return _check_files(options, progress)
    shared = {
        "cases": options.case,
        "seed": options.seed,
        "quick": options.quick,
        "complete": options.complete,
        "known_failures": options.known_failures,
        "imports": options.imports,
        "isolate": not options.in_process,
        "timeout": options.timeout,
        "jobs": options.jobs,
        "fail_fast": options.fail_fast,
        "progress": progress,
    }
    require(options.model or not (options.input or options.shape), "inputs are for a --model.")
    if options.opinfo:
        stray = [f"--{name}" for name in _NOT_FOR_OPINFO if getattr(options, name)]
        require(not stray, f"{listed(stray)} cannot be used with --opinfo.")
        return check_opinfo(place, options.op, options.dtype, gradients=options.gradients, **shared)
    require(not options.gradients, "--gradients is for --opinfo; kernels' are always checked.")
    inputs = _announce_needs(place, options, console) if options.model else None
    return check_backend(
        place,
        options.op,
        options.dtype,
        calls=options.calls,
        model=options.model,
        inputs=inputs,
        precision=options.precision,
        fallback=options.fallback,
        fuzz=options.fuzz,
        huge=options.huge,
        opset=options.opset,
        save_to=options.save_to,
        **shared,
    )


def run(options: argparse.Namespace, console: Console) -> int:
    _require_one_mode(options)
    with terminating_as_interrupt(with_ctrl_c=True) as termination:
        try:
            return _run(options, console)
        except KeyboardInterrupt:
            if termination.came:
                raise Terminated from None
            raise


def _run(options: argparse.Namespace, console: Console) -> int:
    files = [(Path(x), save) for name, save in _WRITERS.items() if (x := getattr(options, name))]
    for path, _ in files:  # before the work, not after
        require(path.parent.is_dir() and not path.is_dir(), f"cannot write a file at {path}.")
    # A place that is never reached shows in the files as unfinished.
    places = options.place or ["torch"]
    reports = [Report(place, "", finished=False) for place in places]
    for position, place in enumerate(places):
        interrupt = None
        try:
            with _progress() as progress:
                reports[position] = _check(place, options, console, progress)
        except KeyboardInterrupt as error:
            interrupt = error
            if isinstance(error, CheckInterrupted):
                reports[position] = error.report
        for path, save in files:  # before anything is printed, so that no later error loses it
            save(reports, path)
        # rich exits at a closed pipe, but the other places are still wanted in the files.
        with contextlib.suppress(SystemExit):
            _print_report(reports[position], options.imports, console)
            for first in reports[position].failures[:1] if options.model else ():
                lines = str(first).splitlines()
                finding = "\n".join(lines if first.case == WHOLE else lines[:1])
                console.print(f"What does the most harm: {finding}", soft_wrap=True)
        if interrupt:
            raise interrupt
        if options.fail_fast and reports[position].failures:
            break
    return 0 if all(report.ok for report in reports) else 1
