"""Lists a job for each of OpInfo's entries, and reports on them."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from placeops.registry import (
    BackendUnavailableError,
    NotFoundError,
    Place,
    as_dtype,
    is_integer,
    reason_of,
    require,
    unknown_name,
)
from placeops.registry.internal import kernels_of_device, open_place, parse_place

from ..check import PathLike, runners_for
from ..files import read_known_failures
from ..reports.environment import describe_environment
from ..reports.report import Report
from ..runners.jobs import Job, Scope, as_list
from ..runners.sweep import Sweep

QUICK_SAMPLES = 6


class _Entries(Scope):
    def __init__(self, jobs: list[Job]) -> None:
        self._jobs = jobs

    def is_reported(self, job: Job) -> bool:
        return True

    def _all(self, seed: int, fuzzed: list[str], pattern: str = "*") -> Iterator[Job]:
        return (job._replace(seed=seed) for job in self._jobs)


class _Sweep(Sweep):
    def _declared(self) -> Iterator[str]:
        for x in kernels_of_device(parse_place(self.report.place).device):
            if x.tolerance.is_lossy:
                yield f"{x.op}/{x.dtype}/{x.name}: {x.tolerance}"


class _Report(Report):
    def notes(self) -> list[str]:
        """Names each entry that neither passed nor failed, under its reason."""
        labels = {"unsupported": "Refused", "skipped": "Not judged"}
        names: dict[str, dict[str, None]] = {}
        for x in sorted(self.results, key=lambda x: x.status):
            if x.status in labels:
                names.setdefault(f"{labels[x.status]}: {x.lines[0]}", {})[x.op] = None
        listing = [f"{reason}\n  {', '.join(each)}" for reason, each in names.items()]
        passed = Counter((x.dtype, x.case) for x in self.results if x.status == "passed")
        shares = [
            f"{' '.join(key)}: {passed[key]} of {count} entries passed ({passed[key] / count:.1%})"
            for key, count in Counter((x.dtype, x.case) for x in self.results).items()
        ]
        return [*(f"Held to what it declares: {x}" for x in self.declared), *listing, *shares]


def check_opinfo(
    place: str | Place,
    ops: Sequence[str] | None = None,
    dtypes: Sequence[Any] | None = None,
    *,
    cases: Sequence[str] | None = None,
    gradients: bool = False,
    seed: int = 0,
    quick: bool = False,
    complete: bool = False,
    known_failures: PathLike | None = None,
    imports: Sequence[str] = (),
    isolate: bool = False,
    timeout: float = 300,
    jobs: int = 1,
    fail_fast: bool = False,
    progress: Callable[[list[Any]], Iterable[Any]] = iter,
) -> Report:
    """As `check_backend`, where an op is an entry, and the dtype is by default float32.

    Args:
        gradients: Add the case "backward" for each entry that torch can differentiate.
        quick: Only a few samples of each entry, which the seed chooses.
    """
    require(is_integer(seed) and 0 <= seed < 2**32, f"seed must be in [0, 2^32), got {seed!r}.")
    try:
        from . import runner, suite
    except ImportError as error:
        raise BackendUnavailableError(
            f"OpInfo needs torch and expecttest; install placeops[torch].\n{reason_of(error)}"
        ) from error
    names = list(suite.ENTRIES) if ops is None else list(dict.fromkeys(as_list(ops)))
    for name in names:
        if name not in suite.ENTRIES:
            raise NotFoundError(unknown_name("OpInfo entry", name, suite.ENTRIES))
    work = [
        Job(name, dtype, "opinfo", case)
        for name in names
        for dtype in dict.fromkeys(as_dtype(each).name for each in as_list(dtypes or "float32"))
        for case in suite.cases_of(name, dtype)
        if gradients or cases or case == "forward"
    ]
    kind = functools.partial(runner.EntryRunner, most_samples=QUICK_SAMPLES if quick else None)
    runners = runners_for(place, imports, isolate, timeout, kind, jobs)
    scope, target = _Entries(work), parse_place(place)
    report = _Report(str(target), open_place(target), complete=complete)
    report.environment = describe_environment()
    sweep = _Sweep(report, scope, read_known_failures(known_failures), shrinks=False)
    sweep.run(scope.jobs(cases, seed=int(seed)), runners, progress, fail_fast=fail_fast)
    return report
