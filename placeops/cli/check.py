"""Check every kernel of a place against float64 and finite differences."""

import argparse
import functools
import shlex
from pathlib import Path

from rich.console import Console
from rich.progress import track
from rich.text import Text

from placeops.registry import require
from placeops.testing import Report, Result, check_backend, save_html, save_json

from .ops import short_dtype
from .tables import table

_FAILURES_SHOWN = 20
_STYLES = {"passed": "green", "failed": "bold red", "known": "magenta"}


def add_process_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--timeout", type=float, default=300, metavar="SECONDS", help="for one call (%(default)s)")
    add("--in-process", action="store_true", help="use no child process, as for a debugger")
    add(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module or .py file that registers back ends or ops (repeatable)",
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--place", required=True, action="extend", nargs="+", help="one or more places")
    add("--op", action="extend", nargs="+", help="only these ops")
    add("--dtype", action="extend", nargs="+", help="only these dtypes")
    add("--case", action="extend", nargs="+", metavar="ID", help="only these cases; * and ? match")
    add("--seed", type=int, default=0, help="other values for the same cases")
    add("--fuzz", type=int, default=0, metavar="N", help="add N random cases per op and dtype")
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
    add("--json", metavar="FILE", help="write the results as JSON")
    add("--html", metavar="FILE", help="write the results as one HTML page")
    add_process_options(parser)


def _print_failure(result: Result, imports: list[str], console: Console) -> None:
    console.print(Text(result.id, "bold"), soft_wrap=True)
    console.print(f"  {result.check}: {result.message}", soft_wrap=True)
    if result.saved:
        options = [word for name in imports for word in ("--import", name)]
        console.print(
            f"  {shlex.join(['placeops', 'replay', *options, result.saved])}", soft_wrap=True
        )


def _print_report(report: Report, imports: list[str], console: Console) -> None:
    dtypes, rows = report.grid()
    grid = table("worst error / limit", *map(short_dtype, dtypes))
    for op, cells in rows.items():
        grid.add_row(
            op,
            *(Text(str(cell), _STYLES.get(cell.status, "dim")) if cell else "" for cell in cells),
        )
    console.print(f"{report.place}: {report.description}\n", grid, "")
    for result in report.failures[:_FAILURES_SHOWN]:
        _print_failure(result, imports, console)
    if len(report.failures) > _FAILURES_SHOWN:
        console.print(
            f"... and {len(report.failures) - _FAILURES_SHOWN} more; --json and --html list all."
        )
    for result in report.unserved if report.complete else []:
        console.print(f"No variant supports {result.id}", soft_wrap=True)
    for pattern in report.fixed:
        console.print(f"Listed as a known failure, but passes: {pattern}", soft_wrap=True)
    console.print(Text(report.summary(), "green" if report.ok else "bold red"), soft_wrap=True)


def run(options: argparse.Namespace, console: Console) -> int:
    for path in map(Path, filter(None, (options.json, options.html))):  # before the work, not after
        require(path.parent.is_dir() and not path.is_dir(), f"cannot write a file at {path}.")
    reports = []
    for place in options.place:
        report = check_backend(
            place,
            options.op,
            options.dtype,
            cases=options.case,
            seed=options.seed,
            fuzz=options.fuzz,
            complete=options.complete,
            opset=options.opset,
            known_failures=options.known_failures,
            save_to=options.save_to,
            imports=options.imports,
            isolate=not options.in_process,
            timeout=options.timeout,
            progress=functools.partial(
                track,
                description="Checking",
                console=console,
                transient=True,
                disable=not console.is_terminal,
            ),
        )
        _print_report(report, options.imports, console)
        reports.append(report)
        for path, save in ((options.json, save_json), (options.html, save_html)):
            if path:  # after each place, so that an error on the next loses nothing
                save(reports, path)
    return 0 if all(report.ok for report in reports) else 1
