"""The results of a check, and their JSON form."""

import json
import math
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from placeops.registry import DTYPES, InvalidArgumentError, listed, reason_of
from placeops.registry.internal import brief

from ..files import read_text, require_format
from ..runners.jobs import WHOLE, Job
from .model_verdict import ModelVerdict

FORMAT_VERSION = 2
MOST_OUTPUT_ROWS = 12
STATUSES = ("skipped", "unsupported", "passed", "known", "failed")
"""The statuses of a result, the worst last."""


@dataclass
class Result:
    """One kernel on one case."""

    op: str
    dtype: str
    variant: str
    case: str
    seed: int
    status: str
    """passed, failed, known (a listed failure), unsupported (by the kernel's predicate), or
    skipped (a derived case that the reference could not do; `message` says why)."""
    ratio: float | None = None
    """The worst error over its limit; None if nothing finite was compared."""
    check: str = ""
    """The check that failed."""
    message: str = ""
    """What is wrong. Any further lines are indented by two spaces."""
    saved: str | None = None
    """The file for `placeops replay`."""
    traceback: str = ""
    """Where the kernel raised, if it did."""
    shape: list[int] | None = None
    """The shape of the wrong output."""
    error_map: list[str] | None = None
    """Where that output is wrong: a string for each row, with leading axes flattened. A cell is
    "." within its limit, a digit k up to 10^k times that (7 for the rest), or "!" if not finite."""
    effect: float | None = None
    """For a model's failing call: the outputs' error if all other calls were exact. For the
    whole model: their error, if its later calls have a fault of their own."""

    def __post_init__(self) -> None:
        if self.ratio is not None and not math.isfinite(self.ratio):
            self.ratio = None

    @property
    def job(self) -> Job:
        return Job(self.op, self.dtype, self.variant, self.case, self.seed)

    @property
    def ran(self) -> bool:
        """Was the kernel called? Refusing an invalid call takes none, and has no ratio."""
        return self.ratio is not None or self.status in ("failed", "known")

    @property
    def id(self) -> str:
        return self.job.id

    @property
    def lines(self) -> list[str]:
        """The message's lines, of which there is at least one, without their common indent."""
        return [line.removeprefix("  ") for line in self.message.splitlines()] or [""]

    def __str__(self) -> str:
        if not self.check:
            return f"{self.id} {self.status}"
        return f"{self.id} [{self.check}] " + "\n  ".join(self.lines + self.traceback.splitlines())


def extended(message: str, words: str) -> str:
    """The message with more words on its first line, which is all that a summary shows."""
    first, newline, rest = message.partition("\n")
    return first + words + newline + rest


def never_ran(results: Sequence[Result]) -> list[Job]:
    """The kernels that declined every case, or all that were derived from those that they took.

    Each is a job whose case is a pattern.
    """
    ran = {x.job[:4] for x in results if x.ran}
    declined = [x.job for x in results if x.status == "unsupported"]
    kernels, sized = {x[:3] for x in ran}, {x[:3] for x in ran if "+" in x[3]}
    idle = [Job(*x[:3], "*") for x in declined if x[:3] not in kernels]
    derived = (x for x in declined if (*x[:3], x.case.partition("+")[0]) in ran)
    return list(dict.fromkeys(idle + [Job(*x[:3], "*+*") for x in derived if x[:3] not in sized]))


@dataclass(repr=False)
class Report:
    """What a check found on one place. Printing it gives a summary and the failures."""

    place: str
    description: str
    results: list[Result] = field(default_factory=list)
    missing: list[tuple[str, str]] = field(default_factory=list)
    """Each (op, dtype) that has no kernel."""
    fixed: list[str] = field(default_factory=list)
    """Lines of the known-failure file whose cases all passed."""
    complete: bool = False
    """Whether what is missing counts as a failure."""
    finished: bool = True
    """False if the run stopped before its last case."""
    environment: dict[str, str] = field(default_factory=dict)
    """Versions, and the host's hardware. `description` has the device's."""
    never_ran: list[str] = field(default_factory=list)
    """Each op/dtype/variant whose `supports` declined every case. It ends in /*+* if the kernel
    took some of its op's own cases, and none that was derived from them."""
    unchecked: list[str] = field(default_factory=list)
    """The checks that this place could not get, each with its reason."""
    declared: list[str] = field(default_factory=list)
    """Each kernel that was held to limits of its own, as in "exp/float32/default: rtol=0.0001"."""
    verdict: ModelVerdict | None = None
    """For a model: each output's error beside a sound device's, and the error after each call."""

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.status == "failed"]

    @property
    def unserved(self) -> list[Result]:
        """Cases that every variant declined."""
        served = {(r.op, r.dtype, r.case) for r in self.results if r.status != "unsupported"}
        return [r for r in self.results if (r.op, r.dtype, r.case) not in served]

    @property
    def checked_something(self) -> bool:
        """Did any comparison pass? Refusing an invalid call needs no kernel, so does not count."""
        return any(r.status == "passed" and r.ratio is not None for r in self.results)

    @property
    def ok(self) -> bool:
        """Whether the run finished, compared something, and found no fault."""
        incomplete = self.complete and (self.missing or self.unserved)
        is_faulty = self.failures or self.never_ran or incomplete
        return self.finished and self.checked_something and not is_faulty

    def summary(self) -> str:
        whole = [x for x in self.results if (x.case, x.status) == (WHOLE, "passed")]
        counts = Counter(result.status for result in self.results if result not in whole)
        parts = [f"{counts['passed']} passed", f"{counts['failed']} failed"]
        extras = [
            (counts["known"], "known to fail"),
            (counts["unsupported"], "unsupported"),
            (counts["skipped"], "skipped"),
            (len(self.never_ran), "never ran"),
            (len(self.missing), "kernels missing"),
            (len(self.fixed), "known failures now pass"),
        ]
        parts += [f"{count} {label}" for count, label in extras if count]
        parts += ["and the whole model passed"] if whole else []
        verdict = "ok" if self.ok else "NOT OK"
        if not self.finished:
            verdict += ", stopped early"
        elif not (self.checked_something or self.failures):
            verdict += ", no kernel passed a case"
        return f"{self.place}: {verdict}; {', '.join(parts)}"

    def notes(self) -> list[str]:
        """What was declared or left unchecked, a line each."""
        skipped = Counter(each.message for each in self.results if each.status == "skipped")
        return [
            *(f"Held to what it declares: {each}" for each in self.declared),
            *(f"Never ran, since it supports no case: {each}" for each in self.never_ran),
            *(f"Not checked: {each}" for each in self.unchecked),
            *(f"Skipped {count}: {reason}" for reason, count in skipped.items()),
        ]

    def __str__(self) -> str:
        table = self.verdict.lines(MOST_OUTPUT_ROWS) if self.verdict else []
        return "\n".join([*map(str, self.failures), *table, *self.notes(), self.summary()])

    __repr__ = __str__  # so that `assert report.ok, report` reads well

    def grid(self) -> tuple[list[str], dict[str, list["Cell | None"]]]:
        """The dtypes, and for each op a cell per dtype; None where the op does not apply."""
        cells: dict[tuple[str, str], Cell] = {key: Cell("missing") for key in self.missing}
        for result in self.results:
            cells.setdefault((result.op, result.dtype), Cell(result.status)).add(result)
        present = {dtype for _, dtype in cells}
        dtypes = [each for each in DTYPES if each in present] + sorted(present - set(DTYPES))
        ops = sorted({op for op, _ in cells})
        return dtypes, {op: [cells.get((op, dtype)) for dtype in dtypes] for op in ops}


@dataclass
class Cell:
    """All results for one op and dtype."""

    status: str
    worst: float = 0.0
    failed: int = 0
    known: int = 0

    def add(self, result: Result) -> None:
        self.status = max(self.status, result.status, key=STATUSES.index)
        self.worst = max(self.worst, result.ratio or 0.0)
        self.failed += result.status == "failed"
        self.known += result.status == "known"

    def __str__(self) -> str:
        labels = {
            "passed": f"{self.worst:.2f}",
            "failed": f"{self.failed} failed",
            "known": f"{self.known} known",
        }
        return labels.get(self.status, self.status)


def save_json(reports: Iterable[Report], path: str | os.PathLike[str]) -> None:
    """Write every result, in the format that `load_json` and `placeops diff` read."""

    def as_data(report: Report) -> dict[str, Any]:
        results = [{"id": result.id, **asdict(result)} for result in report.results]
        return asdict(report) | {"ok": report.ok, "results": results}

    document = {"format": FORMAT_VERSION, "reports": [as_data(report) for report in reports]}
    Path(path).write_text(json.dumps(document, indent=1, allow_nan=False), encoding="utf-8")


def load_json(path: str | os.PathLike[str]) -> list[Report]:
    """Read what `save_json` or `placeops check --json` wrote."""

    def as_report(*, ok: bool, results: list[Any], missing: list[Any], **fields: Any) -> Report:
        rows = [
            Result(**{key: value for key, value in each.items() if key != "id"}) for each in results
        ]
        if unknown := {each.status for each in rows} - set(STATUSES):
            raise ValueError(f"{brief(unknown.pop())} is not a status; use {listed(STATUSES)}")
        if not all(isinstance(text, str) for x in rows for text in (x.message, x.traceback)):
            raise ValueError("a message or a traceback is not text")
        if not isinstance(fields.get("declared", []), list):
            raise ValueError("declared is not a list")
        if fields.get("verdict") is not None:
            fields["verdict"] = ModelVerdict.from_json(**fields["verdict"])
        return Report(results=rows, missing=[(op, dtype) for op, dtype in missing], **fields)

    text = read_text(path)
    try:
        document = json.loads(text)
        require_format(path, document, FORMAT_VERSION)
        return [as_report(**each) for each in document["reports"]]
    except InvalidArgumentError:
        raise
    except RecursionError:
        raise InvalidArgumentError(f"{path} is not a report: it is nested too deeply.") from None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InvalidArgumentError(
            f"{path} is not a readable report.\n{reason_of(error)}"
        ) from error
