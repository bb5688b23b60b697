"""The arguments of `check_function`, and its choice between a reference and an op."""

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from placeops.libraries import Library, LibraryBackend, parse_library
from placeops.registry import OpDef, get_op, is_integer, listed, require
from placeops.registry.internal import Tolerance, brief

from ..reports.environment import describe_environment
from ..reports.progress import show_progress
from ..reports.report import Report
from ..runners.children import LocalRunner, forked, why_not_fork
from ..runners.isolation import RunnerHandle, require_timeout
from ..runners.jobs import as_list
from ..runners.runner import Runner
from ..runners.sweep import declarations, keeping
from ..trials.memory import DebugMemory
from .against_op import check_as_op
from .against_reference import ExampleCheck
from .callee import Callee
from .example import Example
from .trial import FunctionRunner, Subject


def check_function(
    function: Callable[..., Any],
    /,
    *,
    reference: Callable[..., Any] | None = None,
    examples: Sequence[Any] | None = None,
    wrt: int | str | Sequence[int | str] | None = None,
    keep_sizes: Sequence[int] = (),
    skip: Sequence[str] = (),
    writes: int | str | Sequence[int | str] = (),
    op: str | OpDef | None = None,
    arrays: str | None = None,
    dtypes: Sequence[Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    precision: str | None = None,
    rounds_intermediates: bool = False,
    deterministic: bool = True,
    quick: bool = False,
    seed: int = 0,
    isolate: bool | None = None,
    timeout: float = 300,
    progress: Callable[[list[Any]], Iterable[Any]] = show_progress,
) -> Report:
    """Check a function against a `reference` on inputs derived from `examples`, or against an `op`.

    Either may be a torch module, and the function may be a C function from ctypes. With a
    reference, each failure has its shrunk `inputs`. A function may decline a shape, a layout or a
    scalar with NotImplementedError or AssertionError, but not other values of a call that it takes.

    Args:
        reference: Takes the same arguments. It is run in float64, on the examples' device.
        examples: Each is a tuple of arguments or a dict of keywords, with NumPy, CuPy, torch or JAX
            arrays. Sizes that are equal in an example stay equal.
        wrt: The arguments whose gradients to check, by position or name. By default, the torch
            tensors that require grad, a module's parameters included.
        keep_sizes: Sizes in the examples that must not change, such as a head's 64, or 1.
        skip: Names of derived cases to leave out, which may hold * and ?; or "threads", or
            a module's buffer that the function need not update.
        writes: The arguments that the function writes to. The reference writes them too, or
            returns them. Any other is scratch, and is not compared.
        op: A registered op, whose cases, reference and limits to use. The function takes its inputs
            in order, and any of its attributes by name. It returns the first outputs, or all.
        arrays: With `op`: "numpy" (the default), "cupy", "torch", "torch:cuda" or "jax".
        dtypes: With `op`: by default float32.
        rtol: It may be off by this share of each exact element.
        atol: It may be off by this much in each element.
        precision: What it rounds its operands to: "tf32", "float16" or "bfloat16".
        rounds_intermediates: It rounds a few intermediate values to its 16-bit input's dtype.
        deterministic: False if it need not give the same bits twice, as with atomic adds.
        quick: Leave out the long cases.
        seed: Other values for the same cases.
        isolate: Whether it runs in a forked child, where a crash or a hang costs only its case. By
            default it does if this process can be forked. False lets a debugger stop in it.
        timeout: The seconds that one call may take.
        progress: Wraps the list of cases, which are opaque, as a progress bar does.

    Raises:
        CheckInterrupted: At Ctrl-C or SIGTERM. It is a KeyboardInterrupt, with the `report` so far.
    """
    require(callable(function), f"check_function takes a function, got {brief(function)}.")
    require(
        (op is None) != (reference is None),
        "check_function takes either reference= and examples=, or op=.",
    )
    others: dict[str, Any] = {"arrays": arrays, "dtypes": dtypes}
    if op is not None:
        lists = {"keep_sizes": keep_sizes, "skip": skip, "writes": writes}
        others = {"examples": examples, "wrt": wrt} | {
            k: as_list(x) or None for k, x in lists.items()
        }
    stray = [name for name, value in others.items() if value is not None]
    require(not stray, f"{listed(stray)} cannot be used with {'op' if op else 'reference'}=.")
    require(is_integer(seed) and seed >= 0, f"seed must be an integer >= 0, got {brief(seed)}.")
    require_timeout(timeout)
    require(not isolate or hasattr(os, "fork"), "isolate=True needs a system that can fork.")
    tolerance = Tolerance(
        rtol=rtol, atol=atol, precision=precision, rounds_intermediates=rounds_intermediates
    )
    name, start = Callee(function).name, functools.partial(_started, isolate, timeout)
    if op is not None:
        definition = get_op(op)
        default = "float32" if "float32" in definition.dtypes else definition.dtypes[0]
        return check_as_op(
            function,
            definition,
            parse_library(arrays or "numpy"),
            as_list(default if dtypes is None else dtypes),
            {"name": name, "deterministic": deterministic, **vars(tolerance)},
            start,
            progress,
            quick=quick,
            seed=int(seed),
        )

    require(callable(reference), f"reference must be a function, got {brief(reference)}.")
    require(
        isinstance(examples, list | tuple) and examples,
        f"examples must be a list of one or more calls, as in [(x, w)]; got {brief(examples)}.",
    )
    assert examples is not None
    parsed = [Example(function, reference, each, int(seed)) for each in examples]
    sizes = {size for each in parsed for x in each.sample.inputs.values() for size in x.shape}
    require(
        all(is_integer(size) and size in sizes for size in as_list(keep_sizes)),
        f"keep_sizes must be among the examples' sizes, {listed(sorted(sizes))}; "
        f"got {brief(keep_sizes)}.",
    )
    patterns = as_list(skip)
    require(all(isinstance(x, str) for x in patterns), f"skip takes names, got {brief(skip)}.")
    library = parsed[0].library
    report = Report(str(library), library.describe(), environment=describe_environment())
    report.declared += [f"{name}: {x}" for x in [declarations(tolerance, deterministic)] if x]
    report.unchecked += ["long inputs, which quick=True leaves out"] * bool(quick)
    if library.using_allocator(DebugMemory(LibraryBackend("", library), library.index)) is None:
        report.unchecked.append(f"poison and guard, for the memory that {library.name} allocates")
        if library.name == "torch":
            report.unchecked.append("torch.compile's code past 8 shapes; both need a newer torch")
    chosen, checks = None if wrt is None else as_list(wrt), []
    for number, example in enumerate(parsed):
        subject = Subject(example, tolerance, deterministic)
        runner = start(FunctionRunner(subject), example.library, report)
        with keeping(report, [runner]):
            checks.append(ExampleCheck(example, f"example{number}", runner, report, patterns))
            checks[-1].run(chosen, as_list(writes), as_list(keep_sizes), quick, progress)
    if report.ok and not any(each.passed_other_inputs for each in checks):
        checks[-1].report_nothing_else()
    unused = [x for x in patterns if not any(x in each.used_patterns for each in checks)]
    if unused and report.finished:
        report.unchecked.append(f"what skip= means by {listed(unused)}: no case has such a name")
    return report


def _started(
    isolate: bool | None, timeout: float, runner: Runner, library: Library, report: Report
) -> RunnerHandle:
    """The runner in a forked child if it can be, and else in this process, with a watcher."""
    if isolate is not None:
        return forked(runner, timeout) if isolate else LocalRunner(runner)
    is_host = library.name in ("numpy", "torch") and library.kind in (None, "cpu")
    if not (reason := why_not_fork() if is_host else f"the arrays are {library}'s"):
        return forked(runner, timeout)
    line = f"in a child process, since {reason}; a crash or a hang is named on standard error"
    report.unchecked += [line] * (line not in report.unchecked)
    return LocalRunner(runner, timeout)
