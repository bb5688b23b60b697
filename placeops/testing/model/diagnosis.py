"""Says what is behind a model's failures. It drives a runner, whose process may die at any try."""

import bisect
import contextlib
import itertools
import math
import sys
from collections.abc import Callable
from typing import Any

from ..reports.model_verdict import ModelVerdict
from ..reports.report import Report, Result, extended
from ..runners.isolation import HUNG, ChildLostError, RunnerHandle
from ..runners.jobs import CALL, WHOLE
from .trial import FIRST, MOST_LOST, RANGE, Probe

_MOST_MEASURED = 32
"""Each effect costs a run of the model in float64."""
_NOT_FINITE = sys.float_info.max
"""JSON has no infinity."""

Ask = Callable[..., Any]


def _asking(runner: RunnerHandle, result: Result) -> Ask:
    """Calls a method of the runner's ModelTrial, and gives None if that raises or crashes."""

    def ask(method: str, *arguments: Any) -> Any:
        with contextlib.suppress(ChildLostError):
            return runner.call("ask_model", result.job, method, *arguments)
        return None

    return ask


def add_verdict(report: Report, runner: RunnerHandle, whole: Result) -> None:
    """Adds what the runner measured for the whole model, and the cause of its failure."""
    if HUNG in whole.message or whole.check == "exception":
        return  # each further try would wait as long, or raise again
    ask = _asking(runner, whole)
    report.verdict = verdict = ask("verdict") or ModelVerdict()
    report.unchecked += ask("unchecked") or []
    if whole.check == "crash" or (ask("failed_at") or 0) > 1:
        whole.message += _cause(ask, verdict)
        errors = [x.error for x in verdict.outputs if not x.passed and x.calls != FIRST]
        whole.effect = max((_NOT_FINITE if x is None else x for x in errors), default=_NOT_FINITE)
    elif whole.check == "values" and ask("passes_op_by_op"):
        whole.message += "\n  Op by op it is right, so look in the back end's passes."
    verdict.along = ask("along") or []
    lost = (x for x in verdict.along if x.sound_error is None or x.sound_error > MOST_LOST)
    if whole.check == RANGE and (first := next(lost, None)):
        whole.message += f"\n  The loss first shows at {first.op}, in {first.node}."


def _cause(ask: Ask, verdict: ModelVerdict) -> str:
    """Bisects the number of steps that `compile_program` gets."""
    call = ask("failed_at")  # None after a crash

    def probe(count: int) -> Probe:
        return ask("probe", count, call) or Probe(True, [])

    fails, steps = probe(0)
    if fails:
        found = call and ask("diverging_call", call)
        return f"\n  {found}" if found else "\n  It also fails with no step compiled."
    count = bisect.bisect(range(len(steps) + 1), False, lo=1, key=lambda k: probe(k).fails)
    if count > len(steps):
        return "\n  It did not fail again, so it depends on chance or on what ran before."
    step, verdict.miscompiled = steps[count - 1]
    return (
        f"\n  The fault is in compile_program. It shows once that gets {step}, "
        f"from {verdict.miscompiled}."
    )


def rank_failures(report: Report, runner: RunnerHandle) -> None:
    """Measures each failing call's effect on the outputs, and puts the worst first."""
    calls = [each for each in report.failures if each.case != WHOLE]
    by_kernel: dict[tuple[str, ...], list[Result]] = {}
    for each in sorted(calls, key=lambda each: -(each.ratio or math.inf)):
        if each.check == "values":
            by_kernel.setdefault(each.job[:3], []).append(each)
    # Kernels take turns, so that one's many failures do not hide another's few.
    turns = [x for row in itertools.zip_longest(*by_kernel.values()) for x in row if x]
    effects: dict[str, float] = {}
    least: dict[tuple[str, ...], float] = {}
    for each in turns[: max(_MOST_MEASURED, len(by_kernel))]:
        if (effect := _asking(runner, each)("effect", int(each.case.removeprefix(CALL)))) is None:
            continue
        effects[each.id] = effect
        least[each.job[:3]] = min(effect, least.get(each.job[:3], math.inf))
        each.effect = effect if effect < math.inf else None
        words = f"an error of {effect:.2g}" if effect < math.inf else "NaN or infinity"
        each.message = extended(each.message, f". Alone, it gives the outputs {words}")

    def harm(result: Result) -> float:
        """A crash or a fault of memory has no bound."""
        if result.status != "failed":
            return -1
        if result.case == WHOLE:  # which has an effect only for a fault that no call shows
            return -1 if result.effect is None else result.effect
        return effects.get(result.id, least.get(result.job[:3], math.inf))

    report.results.sort(key=lambda each: (-harm(each), each.id not in effects))
