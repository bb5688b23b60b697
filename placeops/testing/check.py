"""`check_backend`: every kernel of a place on every case, and `replay` of a saved one."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from placeops.models import load
from placeops.registry import Place, is_integer, listed, require
from placeops.registry.internal import check_options, open_place, parse_place, shortest_name

from .calls import list_calls
from .cases.saved import load_case
from .files import read_known_failures
from .model.calls import ModelCalls
from .opsets import OPSETS
from .reports.environment import describe_environment
from .reports.report import Report, Result
from .runners.children import LocalRunner, spawned
from .runners.imports import import_modules
from .runners.isolation import RunnerHandle, require_timeout
from .runners.jobs import Job, ModelScope, RecordedScope, Scope, as_list
from .runners.runner import Runner
from .runners.sweep import Sweep
from .trials.memory import unavailable_checks

PathLike: TypeAlias = str | os.PathLike[str]


def runners_for(
    place: str | Place,
    imports: Sequence[str],
    isolate: bool,
    timeout: float,
    kind: Callable[[str], Runner] = Runner,
    jobs: int = 1,
) -> list[RunnerHandle]:
    """One for each job. `kind` makes a Runner from the place's name, and must pickle."""
    require(is_integer(jobs) and jobs > 0, f"jobs must be an integer >= 1, got {jobs!r}.")
    require(
        isolate or jobs == 1,
        "several jobs need child processes; use isolate=True, not --in-process.",
    )
    require_timeout(timeout)
    modules = [str(each) for each in as_list(imports)]
    import_modules(modules)
    name = str(parse_place(place))
    if isolate:
        return [spawned(name, modules, timeout, kind, jobs) for _ in range(jobs)]
    return [LocalRunner(kind(name))]


def check_backend(
    place: str | Place,
    ops: Sequence[str] | None = None,
    dtypes: Sequence[Any] | None = None,
    *,
    cases: Sequence[str] | None = None,
    calls: PathLike | None = None,
    model: PathLike | None = None,
    inputs: Mapping[str, Any] | None = None,
    precision: str | None = None,
    fallback: str | None = None,
    seed: int = 0,
    fuzz: int = 0,
    quick: bool = False,
    huge: bool = False,
    complete: bool = False,
    opset: int = 1,
    known_failures: PathLike | None = None,
    save_to: PathLike | None = None,
    imports: Sequence[str] = (),
    isolate: bool = False,
    timeout: float = 300,
    jobs: int = 1,
    fail_fast: bool = False,
    progress: Callable[[list[Any]], Iterable[Any]] = iter,
) -> Report:
    """Check every kernel variant of a place.

    Args:
        cases: Only the cases with these ids, which may hold * and ?.
        calls: A file from `record`, whose calls are checked in place of the ops' own cases.
        model: A file for `load`. Its calls are checked instead, in order, on the values that they
            get from `inputs`, or from seeded ones. Then the whole model is run several times.
        precision: As for `load`, for the model.
        fallback: As for `Model.run`. The whole model is then judged though kernels are missing.
        seed: Other values for the same cases.
        fuzz: How many random cases to add for each op and dtype.
        quick: Only the ops' own small cases, and none that is derived from them.
        huge: Add cases with over 2^31 elements, which take tens of GiB.
        complete: Whether a missing kernel is a failure.
        opset: Up to which set of built-in ops a kernel counts as missing.
        known_failures: A file of ids that are expected to fail.
        save_to: A folder for a shrunk input of each failure.
        imports: Modules or .py files that register back ends or ops.
        isolate: Run kernels in a child process, which may crash or take `timeout` seconds over a
            call. It knows only entry points and `imports`, not what this process has registered.
        jobs: How many child processes share the work, with `isolate`.
        fail_fast: Stop at the first failure.
        progress: Wraps the list of jobs, which are opaque, as a progress bar does.

    Raises:
        CheckInterrupted: At Ctrl-C or SIGTERM. It is a KeyboardInterrupt, with the `report` so far.
    """
    for name, value in (("seed", seed), ("fuzz", fuzz)):
        require(is_integer(value) and value >= 0, f"{name} must be an integer >= 0, got {value!r}.")
    require(opset in OPSETS, f"opset must be one of {listed(OPSETS)}, got {opset!r}.")
    if save_to is not None:
        nearest = next(
            each for each in (Path(save_to), *Path(save_to).absolute().parents) if each.exists()
        )
        require(
            nearest.is_dir() and os.access(nearest, os.W_OK), f"cannot write a folder at {save_to}."
        )
    require(calls is None or model is None, "check a model or recorded calls, not both.")
    for name, option in {
        "inputs are": inputs,
        "a precision is": precision,
        "a fallback is": fallback,
    }.items():
        require(model is not None or not option, f"{name} for a model, and none was given.")
    check_options(None, fallback)
    source: str | ModelCalls | None = None if calls is None else os.fspath(calls)
    if model is not None:
        import_modules([str(each) for each in as_list(imports)])  # their kernels decide the calls
        loaded = load(model, precision=precision)
        source = ModelCalls(model, loaded, inputs or {}, seed, str(parse_place(place)), fallback)
    kind = functools.partial(Runner, calls=source)
    runners = runners_for(place, imports, isolate, timeout, kind, jobs)
    known = read_known_failures(known_failures)
    require(source is None or not fuzz, "recorded calls cannot be fuzzed; use one or the other.")
    require(not (quick and huge), "a check cannot be both quick and huge.")
    limits = place, ops, dtypes, opset, "quick" if quick else "huge" if huge else "real"
    if isinstance(source, ModelCalls):
        scope: Scope = ModelScope(source, *limits)
    else:
        scope = Scope(*limits) if source is None else RecordedScope(list_calls(source), *limits)
    target = parse_place(place)
    report = Report(str(target), open_place(target), complete=complete or source is not None)
    report.missing = scope.missing() if cases is None else []
    report.unchecked = unavailable_checks(str(target))
    report.unchecked += scope.past_limits() if complete and cases is None else []
    if isinstance(source, ModelCalls) and (count := source.kernels(target.device).count(None)):
        report.unchecked.append(f"{count} of the model's calls, which have no kernel")
        report.unchecked += (
            [] if fallback else ["the whole model, which needs a fallback for those"]
        )
    report.environment = describe_environment()
    sweep = Sweep(report, scope, known, save_to=save_to, shrinks=save_to is not None)
    work = scope.jobs(cases, seed=int(seed), fuzz=int(fuzz))
    # A choice of cases need not reach every kernel.
    if sweep.run(work, runners, progress, fail_fast=fail_fast) and cases is None and not source:
        sweep.note_coverage()
    return report


def replay(
    path: PathLike,
    *,
    place: str | Place | None = None,
    variant: str | None = None,
    imports: Sequence[str] = (),
    isolate: bool = False,
    timeout: float = 300,
) -> Result:
    """Run a saved case again, by default on the place and variant that it failed on."""
    import_modules(map(str, as_list(imports)))
    saved = load_case(path)
    (runner,), sample = runners_for(place or saved.place, imports, isolate, timeout), saved.sample
    open_place(parse_place(place or saved.place))
    job = Job(
        shortest_name(sample.op),
        sample.dtype.name,
        variant or saved.variant,
        saved.id.rpartition("/")[2],
    )
    with contextlib.closing(runner):
        return runner.run(job, os.fspath(path))
