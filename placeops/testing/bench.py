"""Times each variant of a call on a place, beside a copy of as many bytes and the checker."""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from placeops.registry import (
    InvalidArgumentError,
    NotFoundError,
    get_op,
    listed,
    reason_of,
    run_op,
    synchronize,
    to_place,
)
from placeops.registry.internal import (
    Inferred,
    as_input,
    no_kernel,
    open_place,
    parse_place,
    select,
    shortest_name,
    suggestion,
)

from .model.calls import ModelCalls
from .oracle.oracle import RECORDED, Oracle
from .reports.environment import describe_environment
from .runners.jobs import Job, whole_model_job
from .runners.runner import Runner
from .samples import Sample
from .timing import best_seconds
from .trials.kernel import KernelTrial
from .trials.verdict import judge

FORMAT_VERSION = 1


class Subject(NamedTuple):
    """A call to time."""

    call: Inferred
    sample: Callable[[], Sample]
    """Makes the call's inputs on demand, so that only one call's are held at a time."""
    repeats: int = 1
    """How many times a model makes this call."""


@dataclass
class Timing:
    """One variant on one call. A figure that was not measured is None."""

    variant: str
    chosen: bool
    """Is this the variant that `run_op` picks?"""
    status: str = "unchecked"
    """unchecked, passed, failed or unsupported. The next three fields are as in a Result."""
    ratio: float | None = None
    check: str = ""
    message: str = ""
    seconds: float | None = None
    bytes_per_second: float | None = None
    share_of_copy: float | None = None


@dataclass
class Measurement:
    subject: Subject
    timings: list[Timing]
    copy_seconds: float | None = None
    problem: str = ""
    """Why no variant could run the call, or empty."""

    @property
    def ok(self) -> bool:
        return not self.problem and all(each.status != "failed" for each in self.timings)


def bytes_moved(call: Inferred) -> int:
    """The bytes of each input read once and each output written once; 0 for a view."""
    named = zip(call.op.input_names, call.inputs, strict=True)
    metas = [*(x for name, x in named if name not in call.op.shape_only), *call.outputs]
    return 0 if call.op.returns_view else sum(x.size * x.dtype.itemsize for x in metas if x)


class Bench:
    def __init__(self, place: str, seconds: float, *, check: bool = True) -> None:
        """Each variant of each call is timed for about `seconds`."""
        self.place, self._seconds, self._check = parse_place(place), seconds, check
        self.description = open_place(self.place)
        self._copies: dict[int, float | None] = {}

    def time(self, call: Callable[[], object]) -> float:
        for _ in range(2):  # the first call compiles and checks, and the second may bind a replay
            call()
        return best_seconds(call, self._seconds, functools.partial(synchronize, self.place))

    def copy_seconds(self, size: int) -> float | None:
        """The time to read half of `size` bytes and write half, or None if no op there copies."""
        if size not in self._copies:
            x, times = np.ones(max(size // 8, 1), np.float32), []
            for name, wrap in (("concat", lambda x: [x]), ("abs", lambda x: x)):
                with contextlib.suppress(NotFoundError):
                    op = get_op(f"placeops::{name}")
                    run_op(op, wrap(x[:1]), place=self.place)  # it may have no float32 at all
                    times.append(
                        self.time(functools.partial(run_op, op, wrap(to_place(x, self.place))))
                    )
            self._copies[size] = min(times, default=None)
        return self._copies[size]

    def _variants(self, call: Inferred) -> dict[str, bool]:
        """The names of a call's kernels on the place, and whether each is the chosen one."""
        chosen, others = select(call, self.place.device, None, to_explain=True)
        kernels = (chosen, *(kernel for kernel, _ in others))
        return {each.name: each is chosen for each in kernels if each}

    def require_variants(self, subjects: Iterable[Subject], variants: Sequence[str]) -> None:
        """Refuses a name that is no variant of any call, so that a misspelt one is not ignored."""
        known = list(dict.fromkeys(x for each in subjects for x in self._variants(each.call)))
        for name in variants:
            if name not in known:
                raise NotFoundError(
                    f"{self.place} has no variant {name!r} for what is timed.\n"
                    f"It has: {listed(known) or 'none'}.{suggestion(name, known)}"
                )

    def measure(self, subject: Subject, variants: Sequence[str] = ()) -> Measurement:
        """Times and checks a call's variants: all by default, or those of the named that it has."""
        call, device = subject.call, self.place.device
        found = self._variants(call).items()
        timings = [Timing(*each) for each in found if not variants or each[0] in variants]
        if variants and not timings:
            return Measurement(subject, [])
        for each in timings:
            kernel, passed_over = select(call, device, each.variant)
            if kernel is None:
                each.status = "unsupported"
                each.message = {x.name: why for x, why in passed_over}.get(each.variant, "")
        supported = [each for each in timings if each.status != "unsupported"]
        if not supported:
            error = no_kernel(call, device, timings[0].variant if variants else None)
            return Measurement(subject, timings, problem=str(error))

        sample, size = subject.sample(), bytes_moved(call)
        copy = self.copy_seconds(size) if size else None
        for each in supported:
            self._time_variant(each, call, sample)
            if each.seconds and size:
                each.bytes_per_second = size / each.seconds
                each.share_of_copy = copy and copy / each.seconds
        # Last, since the float64 reference leaves BLAS's threads spinning.
        oracle = Oracle(sample, RECORDED)
        for each in supported:
            if self._check and each.status != "failed":
                self._judge(each, oracle)
        return Measurement(subject, timings, copy)

    def measure_model(self, model: ModelCalls) -> Timing:
        """Checks a whole model, and times it unless its results are wrong."""
        timing = Timing("replay", chosen=True)
        if self._check:
            result = Runner(str(self.place), calls=model).run(whole_model_job(model))
            timing = Timing(
                "replay", True, result.status, result.ratio, result.check, result.lines[0]
            )
        if timing.status != "failed":
            resident = {name: as_input(x, self.place) for name, x in model.inputs.items()}
            timing.seconds = self.time(
                functools.partial(model.model.run, resident, place=self.place)
            )
        return timing

    def _time_variant(self, timing: Timing, call: Inferred, sample: Sample) -> None:
        # Copies, since a faulty kernel may write to its inputs.
        inputs = [
            as_input(sample.inputs[name].copy(), self.place) if name in sample.inputs else None
            for name in call.op.input_names
        ]
        options = {**call.attrs, "place": self.place, "variant": timing.variant}
        if None in call.outputs:
            named = zip(call.op.output_names, call.outputs, strict=True)
            options["outputs"] = tuple(name for name, meta in named if meta)
        try:
            timing.seconds = self.time(functools.partial(run_op, call.op, *inputs, **options))
        except Exception as error:
            if isinstance(error, InvalidArgumentError):
                sample.run(place="cpu", variant=sample.oracle)  # raises if the input is at fault
            timing.status, timing.check, timing.message = "failed", "exception", reason_of(error)

    def _judge(self, timing: Timing, oracle: Oracle) -> None:
        sample = oracle.sample
        job = Job(shortest_name(sample.op), sample.dtype.name, timing.variant, "bench")
        result = judge(job, KernelTrial(str(self.place), timing.variant), oracle).result
        timing.status, timing.ratio = result.status, result.ratio
        timing.check, timing.message = result.check, result.lines[0]

    def save_json(
        self,
        measurements: Iterable[Measurement],
        model_seconds: float | None,
        path: str | os.PathLike[str],
    ) -> None:
        document = {
            "format": FORMAT_VERSION,
            "place": str(self.place),
            "description": self.description,
            "environment": describe_environment(),
            "model_seconds": model_seconds,
            "calls": list(map(_as_data, measurements)),
        }
        Path(path).write_text(json.dumps(document, indent=1, allow_nan=False), encoding="utf-8")


def _as_data(measurement: Measurement) -> dict[str, Any]:
    call = measurement.subject.call
    inputs = zip(call.op.input_names, call.inputs, strict=True)
    return {
        "op": shortest_name(call.op.generic or call.op),
        "dtype": call.dtype.name,
        "inputs": {name: {"shape": x.shape, "dtype": x.dtype.name} for name, x in inputs if x},
        # JSON has no infinity, NaN or complex numbers, so those become text.
        "attrs": json.loads(json.dumps(call.attrs, default=str), parse_constant=str),
        "repeats": measurement.subject.repeats,
        "bytes": bytes_moved(call),
        "copy_seconds": measurement.copy_seconds,
        "problem": measurement.problem,
        "variants": list(map(asdict, measurement.timings)),
    }
