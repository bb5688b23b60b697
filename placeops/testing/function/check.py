"""The arguments of `check_function`, and its choice between a reference and an op."""

from collections.abc import Callable, Sequence
from typing import Any

from placeops.libraries import parse_library
from placeops.registry import OpDef, get_op, is_integer, listed, require
from placeops.registry.internal import brief

from ..reports.environment import describe_environment
from ..reports.report import Report
from ..runners.jobs import as_list
from .against_op import check_as_op
from .against_reference import ExampleCheck
from .example import Example
from .judge import Judge


def check_function(
    function: Callable[..., Any],
    /,
    *,
    reference: Callable[..., Any] | None = None,
    examples: Sequence[Any] | None = None,
    wrt: int | str | Sequence[int | str] | None = None,
    keep_sizes: Sequence[int] = (),
    skip: Sequence[str] = (),
    op: str | OpDef | None = None,
    arrays: str | None = None,
    dtypes: Sequence[Any] | None = None,
    rounds_intermediates: bool = False,
    deterministic: bool = True,
    quick: bool = False,
    seed: int = 0,
) -> Report:
    """Check a function against a `reference` on inputs derived from `examples`, or against an `op`.

    With a reference, each failure has its shrunk `inputs`. A function may decline a shape or a
    layout with NotImplementedError or AssertionError, but not other values of one that it takes.

    Args:
        reference: Takes the same arguments. It is run in float64, on the examples' device.
        examples: Each is a tuple of arguments or a dict of keywords, with NumPy, CuPy, torch or JAX
            arrays. Sizes that are equal in an example stay equal, and a size of 1 stays 1.
        wrt: The arguments whose gradients to check, by position or name. By default, the torch
            tensors that require grad.
        keep_sizes: Sizes in the examples that must not change, such as a head's 64.
        skip: Names of derived cases to leave out, which may hold * and ?.
        op: A registered op, whose cases, reference and limits to use. The function takes its inputs
            in order, and any of its attributes by name. It returns the first outputs, or all.
        arrays: With `op`: "numpy" (the default), "cupy", "torch", "torch:cuda" or "jax".
        dtypes: With `op`: by default float32.
        rounds_intermediates: It rounds a few intermediate values to its 16-bit input's dtype.
        deterministic: False if it need not give the same bits twice, as with atomic adds.
        quick: Leave out the long cases.
        seed: Other values for the same cases.
    """
    require(callable(function), f"check_function takes a function, got {brief(function)}.")
    require(
        (op is None) != (reference is None),
        "check_function takes either reference= and examples=, or op=.",
    )
    others: dict[str, Any] = {"arrays": arrays, "dtypes": dtypes}
    if op is not None:
        others = {
            "examples": examples,
            "wrt": wrt,
            "keep_sizes": keep_sizes or None,
            "skip": skip or None,
        }
    stray = [name for name, value in others.items() if value is not None]
    require(not stray, f"{listed(stray)} cannot be used with {'op' if op else 'reference'}=.")
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    name = name.strip("<>")
    if op is not None:
        definition = get_op(op)
        default = "float32" if "float32" in definition.dtypes else definition.dtypes[0]
        return check_as_op(
            function,
            definition,
            parse_library(arrays or "numpy"),
            as_list(default if dtypes is None else dtypes),
            {
                "name": name,
                "rounds_intermediates": rounds_intermediates,
                "deterministic": deterministic,
            },
            {"quick": quick, "seed": seed},
        )

    require(callable(reference), f"reference must be a function, got {brief(reference)}.")
    require(
        isinstance(examples, list | tuple) and examples,
        f"examples must be a list of one or more calls, as in [(x, w)]; got {brief(examples)}.",
    )
    require(is_integer(seed) and seed >= 0, f"seed must be an integer >= 0, got {brief(seed)}.")
    assert reference is not None and examples is not None  # noqa: PT018
    chosen = None if wrt is None else as_list(wrt)
    parsed = [Example(function, reference, each, chosen, int(seed)) for each in examples]
    sizes = {size for each in parsed for x in each.arrays.values() for size in x.shape}
    require(
        all(is_integer(size) and size in sizes for size in as_list(keep_sizes)),
        f"keep_sizes must be among the examples' sizes, {listed(sorted(sizes))}; "
        f"got {brief(keep_sizes)}.",
    )
    library = parsed[0].library
    report = Report(str(library), library.describe(), environment=describe_environment())
    passed_other_inputs = False
    for number, example in enumerate(parsed):
        judge = Judge(function, reference, example, rounds_intermediates, deterministic)
        check = ExampleCheck(judge, report, (name, f"example{number}"), as_list(skip))
        check.run(as_list(keep_sizes), quick=quick)
        passed_other_inputs |= check.passed_other_inputs
    if report.ok and not passed_other_inputs:
        check.report_nothing_else()
    if quick:
        report.unchecked.append("long inputs, which quick=True leaves out")
    return report
