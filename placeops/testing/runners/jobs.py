"""What a check runs: one job per kernel variant and case, each with an id that reproduces it."""

import fnmatch
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from placeops.registry import (
    SAME,
    Case,
    DTypeAttr,
    InvalidArgumentError,
    NotFoundError,
    OpDef,
    as_dtype,
    get_op,
    list_ops,
    listed,
    require,
    unknown_name,
)
from placeops.registry.internal import (
    Inferred,
    narrow_products,
    own_kernels,
    parse_place,
    shortest_name,
    stores,
    unmet,
    variants,
)

from ..cases import huge
from ..cases.derived import derived_cases
from ..cases.fuzz import random_case
from ..files import in_format_1
from ..model.calls import ModelCalls
from ..opsets import is_in_opset
from ..samples import cases_for

NO_CASES = "no-cases"
"""Stands in for the cases of an op that has none, and fails."""
CALL = "call-"
"""The prefix of a recorded call's name, before its number."""
WHOLE = "whole-model"
"""The case that runs all of a model. Its job has no op or kernel of its own."""
_GENERIC = ("reference", "composite")
_FUZZ = re.compile(r"fuzz-([0-9]{1,9})")
_SEEDED = re.compile(r"(.*)@([0-9]{1,18})")


class Job(NamedTuple):
    op: str
    dtype: str
    variant: str
    case: str
    seed: int = 0

    @property
    def id(self) -> str:
        return "/".join(self[:4]) + (f"@{self.seed}" if self.seed else "")

    def find_case(self) -> Case:
        op = get_op(self.op)
        if fuzzed := _FUZZ.fullmatch(self.case):
            return random_case(op, self.dtype, int(fuzzed[1]), self.seed)
        for case in cases_for(op, self.dtype):
            if case.name == self.case:
                return case
        raise NotFoundError(f"{op.name} declares no case for {self.dtype}, so nothing was checked.")


def as_list(names: Any) -> list[Any]:
    """An option's values as a list. It may have been given a single one."""
    return list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]


class Scope:
    """The ops and dtypes to check on a place."""

    def __init__(
        self,
        place: Any,
        ops: Sequence[str] | None,
        dtypes: Sequence[Any] | None,
        opset: int = 1,
        sizes: str = "real",
    ) -> None:
        """`sizes` is "quick", "real" or "huge", and each has the cases of the one before."""
        self.opset, self.sizes = opset, sizes
        self.device = parse_place(place).device
        self.ops = list(dict.fromkeys(map(get_op, list_ops() if ops is None else as_list(ops))))
        self.dtypes = None if dtypes is None else {as_dtype(each).name for each in as_list(dtypes)}

    def keys(self, pattern: str = "*") -> Iterator[tuple[OpDef, str, list[str]]]:
        """Each op that an id pattern may match and each dtype, with the names of its variants."""
        start = re.split(r"[*?]", pattern)[0]
        for op in self.ops:
            if not all(a == b for a, b in zip(f"{shortest_name(op)}/", start, strict=False)):
                continue
            for dtype in op.dtypes:
                if self.dtypes is None or dtype in self.dtypes:
                    kernels = variants(op, self.device, dtype) if self._can_store(op, dtype) else ()
                    yield op, dtype, [kernel.name for kernel in kernels]

    def is_required(self, op: OpDef, dtype: str) -> bool:
        """Must a complete device have it?"""
        return is_in_opset(op, dtype, self.opset) and not self._is_past_limits(op, dtype)

    def is_reported(self, job: Job) -> bool:
        """Does the report have it even if its kernel declines it?"""
        return self.is_required(get_op(job.op), job.dtype)

    def _is_past_limits(self, op: OpDef, dtype: str) -> bool:
        """Does the device lack it only for what it cannot store, or for its 16-bit matrix unit?"""
        if not (needs := unmet([(op, dtype)], self.device)):
            return not self._can_store(op, dtype)
        return all(narrow_products(x, self.device) or not self._can_store(*x) for x in needs)

    def _can_store(self, op: OpDef, dtype: str) -> bool:
        """Does the device store some dtype for each tensor that every call has?"""
        slots = (x for x in (*op.inputs, *op.outputs) if not (x.optional or x.dtype is SAME))
        choices = (x.dtype.allowed(as_dtype(dtype)) for x in slots)
        return stores(self.device, dtype) and all(
            any(stores(self.device, x) for x in each) for each in choices
        )

    def past_limits(self) -> list[str]:
        """A line for each stored dtype in which the device's limits excuse some ops."""
        excused: dict[str, list[str]] = {}
        for op, dtype, kernels in self.keys():
            is_asked = stores(self.device, dtype) and is_in_opset(op, dtype, self.opset)
            if is_asked and not (kernels or self.is_required(op, dtype)):
                excused.setdefault(dtype, []).append(shortest_name(op))
        return [
            f"{listed(ops)} in {dtype}, which the limits of {self.device} rule out"
            for dtype, ops in excused.items()
        ]

    def missing(self) -> list[tuple[str, str]]:
        lacking = ((op, dtype) for op, dtype, kernels in self.keys() if not kernels)
        return [(shortest_name(op), dtype) for op, dtype in lacking if self.is_required(op, dtype)]

    def _is_within_reach(self, op: OpDef, case: Case) -> bool:
        """Does the device store every further dtype that this case needs, and have the op in it?"""
        forward = op.forward or op
        if forward.also_needs is None or case.kind == "invalid":
            return True
        attrs = {x.name: x.check(case.arguments.get(x.name, x.default)) for x in op.attrs}
        if not all(
            stores(self.device, attrs[x.name]) for x in op.attrs if isinstance(x, DTypeAttr)
        ):
            return False
        further = [*forward.also_needs(**attrs)]
        if op.forward:  # whose cotangent has the dtype that the forward call made
            further += [attrs[x.name] for x in op.attrs if isinstance(x, DTypeAttr)]
        return all(own_kernels(forward, self.device, dtype) for dtype in further)

    def jobs(
        self, patterns: Sequence[str] | None = None, *, seed: int = 0, fuzz: int = 0
    ) -> list[Job]:
        """Every job, or those whose ids match one of the patterns."""
        if patterns is None:
            return list(self._all(seed, [f"fuzz-{k}" for k in range(fuzz)]))
        chosen: dict[Job, None] = {}
        require(
            all(isinstance(each, str) for each in as_list(patterns)),
            "cases must be ids such as 'mul/float32/default/odd'.\n"
            "For a call of your own, use assert_parity or assert_matches.",
        )
        for pattern in map(str.strip, as_list(patterns)):
            seeded = _SEEDED.fullmatch(pattern)
            text, own_seed = (seeded[1], int(seeded[2])) if seeded else (pattern, seed)
            extra = {f"fuzz-{k}" for k in range(fuzz)} | {each[0] for each in _FUZZ.finditer(text)}
            matching = [x for x in self._all(own_seed, sorted(extra), text) if matches(x, text)]
            if not matching:
                jobs = list(self._all(own_seed, sorted(extra), text)) or self._all(0, [])
                near = unknown_name("case", text, [job._replace(seed=0).id for job in jobs]).split(
                    "\n"
                )
                raise InvalidArgumentError(
                    "\n".join([near[0], "An id is op/dtype/variant/case.", *near[2:]])
                )
            chosen |= dict.fromkeys(matching)
        return list(chosen)

    def _all(self, seed: int, fuzzed: list[str], pattern: str = "*") -> Iterator[Job]:
        for op, dtype, kernels in self.keys(pattern):
            cases = [case for case in cases_for(op, dtype) if self._is_within_reach(op, case)]
            names = [*(case.name for case in cases), *fuzzed] if cases else [NO_CASES]
            runs = [(variant, name) for name in names for variant in kernels]
            own = [each for each in kernels if each not in _GENERIC]
            # A reference or composite gets the largest cases only where it stands in for a kernel.
            stand_in = [] if own or (self.device, *kernels) == ("cpu", "composite") else kernels[:1]
            # On cpu a built-in composite adds only its primitives, which get their own.
            sized = [
                x for x in kernels if not (op.builtin and (self.device, x) == ("cpu", "composite"))
            ]
            derived = derived_cases(op, dtype) if sized and self.sizes != "quick" else {}
            for name, each in derived.items():
                if each.base in cases:
                    runs += [(x, name) for x in (own + stand_in if each.is_large else sized)]
            if own and (self.sizes == "huge" or huge.PREFIX in pattern):
                runs += [(variant, name) for name in huge.huge_cases(op, dtype) for variant in own]
            yield from (Job(shortest_name(op), dtype, *run, seed) for run in runs)


class RecordedScope(Scope):
    """Recorded calls, in place of the ops' own cases. Each is needed, whatever its op's set."""

    def __init__(self, calls: Sequence[Inferred], *scope: Any) -> None:
        super().__init__(*scope)
        self.cases: dict[tuple[OpDef, str], list[str]] = {}
        for number, call in enumerate(calls):
            key = call.op.generic or call.op, call.dtype.name
            self.cases.setdefault(key, []).append(f"{CALL}{number}")
        self.ops = [op for op in self.ops if any(op is each for each, _ in self.cases)]

    def keys(self, pattern: str = "*") -> Iterator[tuple[OpDef, str, list[str]]]:
        return (key for key in super().keys(pattern) if key[:2] in self.cases)

    def is_required(self, op: OpDef, dtype: str) -> bool:
        return True

    def _all(self, seed: int, fuzzed: list[str], pattern: str = "*") -> Iterator[Job]:
        for op, dtype, kernels in self.keys(pattern):
            for name in self.cases[op, dtype]:
                yield from (Job(shortest_name(op), dtype, each, name, seed) for each in kernels)


class ModelScope(Scope):
    """A model's calls in order, each for the one kernel that would run it, and then the whole."""

    def __init__(self, model: ModelCalls, place: Any, ops: Any, dtypes: Any, *scope: Any) -> None:
        super().__init__(place, ops, dtypes, *scope)
        self.model, self._has_every_call = model, ops is None and dtypes is None

    def is_required(self, op: OpDef, dtype: str) -> bool:
        return True

    def missing(self) -> list[tuple[str, str]]:
        return self.model.needs(self.model.program)

    def _all(self, seed: int, fuzzed: list[str], pattern: str = "*") -> Iterator[Job]:
        pairs = zip(self.model.calls, self.model.kernels(self.device), strict=True)
        for number, (call, kernel) in enumerate(pairs):
            op, dtype = call.op.generic or call.op, call.dtype.name
            if kernel and op in self.ops and dtype in (self.dtypes or [dtype]):
                yield Job(shortest_name(op), dtype, kernel.name, f"{CALL}{number}", seed)
        if self._has_every_call and not self.missing():
            yield whole_model_job(self.model, seed)


def whole_model_job(model: ModelCalls, seed: int = 0) -> Job:
    dtype = model.calls[-1].dtype.name if model.calls else "float32"
    return Job("model", dtype, "replay", WHOLE, seed)


def matches(job: Job, pattern: str) -> bool:
    """Does a job match an id, which may hold wildcards? An id with no seed matches every seed."""
    ids = job.id, job._replace(seed=0).id
    return any(fnmatch.fnmatchcase(each, pattern.replace("[", "[[]")) for each in ids)


def is_listed(job: Job, pattern: str) -> bool:
    """Does a known failure's line cover it, even if a user's op has since taken its name?"""
    return matches(job, pattern) or matches(job._replace(op=in_format_1(job.op)), pattern)
