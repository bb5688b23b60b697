"""Times each contender in a process of its own, in alternating rounds, and compares results."""

import contextlib
import multiprocessing
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from placeops.testing.timing import ROUND_SECONDS

KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**32 - 1)}
"""For glibc. Otherwise a large output is mapped afresh in each call, and its page faults can take
longer than the kernel: NumPy asks for huge pages, onnxruntime has an arena, and torch has neither.
"""

_OUT_OF_THE_RACE = 2
"""A peer this many times slower than the fastest peer sits out the later rounds. One round
can be unlucky, so after the first it takes the square.
"""
_MOST_OVERRUN = 3
"""Slow calls get fewer rounds, two at least, once they have taken this many times their share."""
_TOLERANCE = {"float64": 1e-7, "float32": 2e-3, "float16": 2e-2, "bfloat16": 0.1}
"""Of a result's norm. It tells another function from rounding, and is no test of accuracy."""
_PATIENCE_SECONDS = 600


class Contender:
    """A library in its own process, which is stopped between turns since thread pools spin."""

    def __init__(
        self, package: str, name: str, threads: int, environment: Mapping[str, str]
    ) -> None:
        self.name = name
        self._arguments = [f"{package}.{re.sub('[ .]', '_', name.lower())}", str(threads)]
        handicaps = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")  # of NumPy's BLAS
        self._environment = {
            **{key: value for key, value in os.environ.items() if key not in handicaps},
            **dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], str(threads)),
            "GLOG_minloglevel": "2",  # Paddle logs each of its passes
            **environment,
        }
        self._start()

    def _start(self) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.worker", *self._arguments, str(theirs.fileno())],
                cwd=Path(__file__).parents[1],
                env=self._environment,
                pass_fds=[theirs.fileno()],
            )

    def ask(self, method: str, *arguments: Any) -> Any:
        """Call a method of its Worker. After a crash or a hang, the next call gets a new one."""
        if self._pipe.closed:
            self._start()
        self._process.send_signal(signal.SIGCONT)
        try:
            self._pipe.send((method, arguments))
            if not self._pipe.poll(_PATIENCE_SECONDS):
                self.close()
                raise RuntimeError(f"no answer within {_PATIENCE_SECONDS} s")
            reply = self._pipe.recv()
        except (EOFError, OSError):
            self.close()
            raise RuntimeError("its process died") from None
        self._process.send_signal(signal.SIGSTOP)
        if isinstance(reply, Exception):
            raise reply
        return reply

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._pipe.close()


@contextlib.contextmanager
def contenders(
    package: str, names: Sequence[str], threads: int, environment: Mapping[str, str] | None = None
) -> Iterator[dict[str, Contender]]:
    """Each name is that of a module in the package, with underscores for dots and spaces."""
    with contextlib.ExitStack() as stack:
        started = {}
        for name in names:
            started[name] = Contender(package, name, threads, environment or {})
            stack.callback(started[name].close)
        for name, each in started.items():
            try:
                each.ask("ready")
            except RuntimeError:
                raise SystemExit(f"{name} did not start; is it installed? See --peers.") from None
        yield started


@dataclass
class Race:
    """By contender."""

    seconds: dict[str, float] = field(default_factory=dict)
    """Per call in the best round, since other load on the machine only ever adds time."""
    first_seconds: dict[str, float] = field(default_factory=dict)
    peak_memory: dict[str, int] = field(default_factory=dict)
    differences: dict[str, float] = field(default_factory=dict)
    """The largest between a peer's results and ours."""
    problems: dict[str, str] = field(default_factory=dict)
    """Why one did not run, or how a peer disagrees with us."""

    def ranked(self, peers: Sequence[str]) -> list[str]:
        """Those that ran, the fastest first."""
        return sorted(self.seconds.keys() & peers, key=self.seconds.__getitem__)

    def compare(self, name: str, ours: Sequence[Any], theirs: Sequence[Any], dtype: str) -> None:
        if problem := disagreement(ours, theirs, dtype):
            self.problems[name] = problem
        else:
            largest = max(float(abs(x - y).max()) for x, y in zip(ours, theirs, strict=True))
            self.differences[name] = max(largest, self.differences.get(name, 0))

    @contextlib.contextmanager
    def turn_of(self, name: str) -> Iterator[None]:
        """One that fails is out of this race, and the run goes on."""
        try:
            yield
        except NotImplementedError:  # it has no such op
            pass
        except RuntimeError as error:
            self.problems[name] = "it did not run. " + " ".join(str(error).split())[:160]
            self.seconds.pop(name, None)


def disagreement(ours: Sequence[Any], theirs: Sequence[Any], dtype: str) -> str:
    """Nothing, unless they are results of different functions."""
    if [x.shape for x in ours] != [x.shape for x in theirs]:
        return "its results have other sizes than ours"
    for x, y in zip(ours, theirs, strict=True):
        # Not by BLAS, whose threads would go on spinning, and take a core from the next contender.
        error, norm = (np.sqrt(np.square(each).sum()) for each in (x - y, x))
        if not error <= _TOLERANCE[dtype] * norm:
            return f"its result is {error:.2g} from ours, whose norm is {norm:.2g}"
    return ""


def race(
    job: Any,
    entrants: Sequence[Contender],
    peers: Sequence[str],
    rounds: int,
    seconds: float = ROUND_SECONDS,
    *,
    elements: int | None = 2**16,
    with_memory: bool = False,
) -> Race:
    """Ours is the first entrant. A peer that disagrees with it is noted, and still timed."""
    result, samples = Race(), {}
    times, ours = result.seconds, entrants[0].name
    for each in entrants:
        with result.turn_of(name := each.name):
            result.first_seconds[name], samples[name] = each.ask("prepare", job, elements)
            if with_memory:
                result.peak_memory[name] = each.ask("peak_memory")
            elif rounds:
                each.ask("settle")
            times[name] = np.inf
        if ours not in times:
            return result
    for name in times.keys() & peers:
        result.compare(name, samples[ours], samples[name], job.least_dtype)
    limit = np.inf
    for done in range(rounds):
        for each in entrants:
            name = each.name
            if name not in times or (name in peers and times[name] > limit):
                continue
            if done < 2 or done * times[name] < _MOST_OVERRUN * rounds * seconds:
                with result.turn_of(name):
                    times[name] = min(each.ask("time", seconds), times[name])
        fastest = min((times[x] for x in result.ranked(peers)), default=np.inf)
        limit = _OUT_OF_THE_RACE ** (1 if done else 2) * fastest
    return result
