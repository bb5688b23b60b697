"""Checks on the user's own data."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from placeops.registry import (
    Array,
    NotFoundError,
    Place,
    PlaceopsError,
    place_of,
    require,
    to_numpy,
)
from placeops.registry.internal import CallStack, Observer, Tolerance, observe, parse_place

from .compare import Expectation, require_within_limits
from .oracle.advice import advice
from .oracle.differences import FiniteDifferences
from .oracle.inherited import Declared, declared_by, tolerance_of
from .runners.jobs import as_list
from .samples import Sample, call_of, random_gradient_sample


def _tolerance(sample: Sample, place: str | Place, variant: str | None) -> Declared:
    return tolerance_of(call_of(sample), parse_place(place), variant)


def assert_parity(
    op: str,
    /,
    *inputs: Any,
    places: Sequence[str | Place],
    variant: str | None = None,
    **arguments: Any,
) -> None:
    """Assert that each place's result is within the derived limits of the float64 reference."""
    __tracebackhide__ = True
    places = as_list(places)
    require(places, "places must be a list of at least one place.")
    given = Sample.of(op, *inputs, **arguments)
    usual, findings = Expectation(given), []
    for place in places:
        sample = given.as_stored(parse_place(place).device)
        expectation = usual if sample is given else Expectation(sample)
        outputs = sample.run(place=place, variant=variant)
        deviations = expectation.deviations(outputs, _tolerance(sample, place, variant))
        findings += [
            f"{sample.op.name} on {place}: {each}" for each in deviations if each.ratio > 1
        ]
    if findings:
        raise AssertionError("\n".join(findings))


def check_grad(
    op: str,
    /,
    *inputs: Any,
    place: str | Place | None = None,
    variant: str | None = None,
    **arguments: Any,
) -> None:
    """Assert that an op's gradient, for a random cotangent, matches float64 and finite differences.

    It takes the forward call's arguments, and runs the grad op on `place`, or where they live.
    """
    __tracebackhide__ = True
    origin = Sample.of(op, *inputs, **arguments)
    if origin.op.gradient is None:
        raise NotFoundError(f"{origin.op.name}: this op declares no gradient.")
    if place is None:
        given = (each for each in (*inputs, *arguments.values()) if getattr(each, "shape", ()))
        place = next(map(place_of, given), "cpu")
    sample = random_gradient_sample(origin, np.random.default_rng(0))
    sample = sample.as_stored(parse_place(place).device)
    expectation, gradients = Expectation(sample), sample.run(place=place, variant=variant)
    differences, tolerance = FiniteDifferences(expectation), _tolerance(sample, place, variant)
    values = expectation.deviations(gradients, tolerance)
    require_within_limits(f"{sample.op.name} on {place}", values)
    slopes = differences.deviations(gradients, tolerance)
    require_within_limits(f"{sample.op.name} on {place}, against finite differences", slopes)


class DivergenceError(PlaceopsError, AssertionError):
    """A live call is beyond its limit. `sample` holds its inputs."""

    sample: Sample


class Shadow(Observer):
    """What `shadow` yields.

    `checked` counts calls compared; `skipped` has ops with no reference.
    """

    checked: int
    skipped: set[str]

    def __init__(self) -> None:
        self.checked, self.skipped = 0, set()
        self.raised_in: str | None = None
        """The innermost op of the first exception."""
        self._stack = CallStack[str]()
        self._diverged: tuple[Expectation, dict[str, Array], Declared] | None = None

    def on_call(self, plan: Any, inputs: tuple[Array, ...], proceed: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        op = plan.call.op
        with observe(None):  # copied first, in case the kernel writes to them
            given = {
                name: np.zeros(x.shape, x.dtype) if name in op.shape_only else to_numpy(x).copy()
                for name, x in zip(op.input_names, inputs, strict=False)
                if x is not None
            }
        try:
            result = self._stack.run(op.name, proceed)
        except Exception:
            self.raised_in = self.raised_in or op.name
            raise
        with observe(None):
            sample = Sample(op, given, plan.call.attrs).as_stored(plan.ctx.place.device)
            self._compare(sample, plan, result)
        return result

    def _compare(self, sample: Sample, plan: Any, result: Any) -> None:
        __tracebackhide__ = True
        try:
            expectation = Expectation(sample)
        except NotFoundError:
            self.skipped.add(sample.op.name)
            return
        self.checked += 1
        outputs = {name: x for name, x in sample.op.unpack(result).items() if x is not None}
        tolerance = declared_by(plan.kernel, sample.op, plan.ctx.place)
        if beyond := [x for x in expectation.deviations(outputs, tolerance) if x.ratio > 1]:
            self._diverged = expectation, outputs, tolerance
            within = self._stack.frames()
            inside = f", inside {' > '.join(within)}" if within else ""
            shapes = ", ".join(f"{name} {array.shape}" for name, array in sample.inputs.items())
            error = DivergenceError(
                f"{sample.op.name} diverges at call {self.checked}{inside}.\n"
                f"It ran {plan.kernel}, with {shapes}.\n{max(beyond, key=lambda each: each.ratio)}"
            )
            error.sample = sample
            raise error


@contextlib.contextmanager
def shadow() -> Iterator[Shadow]:
    """Compare each call that this thread makes with the reference, and raise at the first that
    diverges. Each is judged on its own inputs, so errors that were passed on do not count."""
    watcher = Shadow()
    with observe(watcher):
        yield watcher


def advice_under(sample: Sample, place: Place) -> str:
    """What to declare for a composite that fails: it has no declarations but those of its ops."""
    with contextlib.suppress(Exception), observe(None), shadow() as watcher:
        sample.run(place=place, variant="composite")
    if watcher._diverged and isinstance(tolerance := watcher._diverged[2], Tolerance):
        expectation, outputs, _ = watcher._diverged
        on_host = {name: to_numpy(x) for name, x in outputs.items()}
        subject = f"Its {expectation.sample.op.name} for {expectation.sample.dtype}"
        return advice(expectation, on_host, tolerance, subject)
    return (
        "A composite inherits the errors that its kernels declare, and no call of those is wrong."
    )
