"""Runs many property cases in a child process, so that a crash or hang costs only its own case."""

import multiprocessing
import traceback
from collections import Counter
from dataclasses import dataclass, field

from . import places
from .properties import rerun_line, run_case

_REPORT_EVERY = 5000
_BLOCK = 50
"""Neighbouring cases share a place, since a change of the NPU's engine empties its pool."""


@dataclass
class Tally:
    outcomes: Counter = field(default_factory=Counter)
    kernels: set = field(default_factory=set)
    """Each (place, op, variant) that gave a right answer."""
    failures: list = field(default_factory=list)


def _place_of(number, names):
    return names[number // _BLOCK % len(names)]


def _work(numbers, names, prepare, pipe):
    prepare()
    current = None
    for number in numbers:
        if current != (current := _place_of(number, names)):
            place = places.enter(current)
        try:
            pipe.send(run_case(number, place))
        except AssertionError as error:
            pipe.send(("failed", str(error)))
        except Exception:
            pipe.send(("failed", f"while drawing the case\n{traceback.format_exc(-4).strip()}"))


def _outcomes(numbers, names, prepare, timeout):
    """One (outcome, detail) for each number, from as many children as it takes."""
    context = multiprocessing.get_context("spawn")
    while numbers:
        ours, theirs = context.Pipe(duplex=False)
        child = context.Process(target=_work, args=(numbers, names, prepare, theirs))
        child.start()
        theirs.close()
        try:
            while numbers:
                numbers = numbers[1:]
                if not ours.poll(timeout):
                    yield "failed", f"no answer within {timeout} seconds"
                    break
                yield ours.recv()
        except EOFError:
            child.join()
            yield "failed", f"the process died with status {child.exitcode}"
        finally:
            child.kill()
            child.join()
            ours.close()


def _nothing():
    pass


def run_cases(numbers, names, *, timeout=300, prepare=_nothing):
    tally = Tally()
    for number, (outcome, detail) in zip(
        numbers, _outcomes(numbers, names, prepare, timeout), strict=True
    ):
        name = _place_of(number, names)
        tally.outcomes[outcome] += 1
        if outcome == "right":
            tally.kernels.add((name, *detail))
        elif outcome == "failed":
            tally.failures.append(f"{detail}\n  {rerun_line(number, name)}")
            print(f"\n{tally.failures[-1]}", flush=True)
        if tally.outcomes.total() % _REPORT_EVERY == 0:
            print(f"{tally.outcomes.total():,} cases, {len(tally.failures)} failed", flush=True)
    return tally
