"""What each reduction means: a state that takes terms, merges with another, and gives a result."""

import math
from collections.abc import Sequence
from typing import TypeAlias

from placeops.registry import DTYPES

from .code import Value, call, where
from .dialects import Machine
from .formats import convert, integer_range
from .formulas import add, maximum

State: TypeAlias = Sequence[Value]


class Reducer:
    """A wrapping sum of integers, and the base of the others. Terms are decoded."""

    def __init__(self, op: str, dtype: str) -> None:
        self.op, self.dtype = op, dtype

    def neutral(self) -> list[tuple[float, str]]:
        """The terms that change no state, each with its dtype."""
        return [(0, self.dtype)]

    def identity(self) -> list[tuple[float, str]]:
        return self.neutral()

    def add(self, state: State, *terms: Value) -> State:
        return self.merge(state, terms)

    def merge(self, a: State, b: State) -> State:
        return [add(a[0], b[0])]

    def settle(self, state: State) -> State:
        """Runs after every few terms."""
        return state

    def result(self, state: State, count: Value) -> Value:
        return state[0]


class _Maximum(Reducer):
    def neutral(self) -> list[tuple[float, str]]:
        is_float = self.dtype.startswith("float")
        return [(-math.inf if is_float else integer_range(self.dtype)[0], self.dtype)]

    def merge(self, a: State, b: State) -> State:
        return [maximum(a[0], b[0])]


class _PipelinedMaximum(_Maximum):
    """One more instruction, but no test for NaN that waits for the last term: a CPU would stall."""

    def add(self, state: State, *terms: Value) -> State:
        held = where(terms[0].differs(terms[0]), terms[0], state[0])
        return [where(terms[0] > held, terms[0], held)]


class _Any(Reducer):
    def merge(self, a: State, b: State) -> State:
        return [a[0] | b[0]]


class _ArgMax(_Maximum):
    """NaN is above every number, and of equals the first wins, in whatever order they come."""

    def neutral(self) -> list[tuple[float, str]]:
        return [*super().neutral(), (2**63 - 1, "int64")]

    def merge(self, a: State, b: State) -> State:
        def is_above(x: Value, y: Value) -> Value:
            return ~(x <= y) & y.equals(y)

        takes_b = is_above(b[0], a[0]) | (b[1] < a[1]) & ~is_above(a[0], b[0])
        return [where(takes_b, y, x) for x, y in zip(a, b, strict=True)]

    def result(self, state: State, count: Value) -> Value:
        return state[1]


class _WideSum(Reducer):
    """A sum of float32 in float64."""

    def identity(self) -> list[tuple[float, str]]:
        return [(0, "float64")]

    def add(self, state: State, *terms: Value) -> State:
        return [state[0] + terms[0].to("float64")]

    def result(self, state: State, count: Value) -> Value:
        return state[0] / count.to("float64") if self.op == "reduce_mean" else state[0]


class _CompensatedSum(Reducer):
    """The sum as high + low, where low collects each addition's exact error (Knuth's TwoSum).

    That doubles the precision with no wider arithmetic. The other two values are Kahan's sum of the
    terms times 2^-64, which cannot overflow. It gives the result when the first is not finite.
    """

    def identity(self) -> list[tuple[float, str]]:
        return self.neutral() * 4

    @staticmethod
    def _two_sum(a: Value, b: Value) -> tuple[Value, Value]:
        total = a + b
        taken = total - a
        return total, (a - (total - taken)) + (b - taken)

    @staticmethod
    def _shifted(high: Value, low: Value) -> tuple[Value, Value]:
        """Moves what it can from low to high, which keeps an infinite term."""
        total = high + low
        return total, where(abs(total) < math.inf, low - (total - high), 0)

    def add(self, state: State, *terms: Value) -> State:
        high, error = self._two_sum(state[0], terms[0])
        return [high, state[1] + error, state[2], call("fma", terms[0], 2.0**-64, state[3])]

    def merge(self, a: State, b: State) -> State:
        high, error = self._two_sum(a[0], b[0])
        return [high, (a[1] + b[1]) + error, *self._shifted(a[2], (a[3] + b[3]) + b[2])]

    def settle(self, state: State) -> State:
        """Keeps low small, or its own rounding errors would add up over a long run."""
        if self.dtype == "float64":  # in which no run is long enough for that to show
            return state
        high = state[0] + state[1]
        return [high, state[1] - (high - state[0]), *self._shifted(state[2], state[3])]

    def result(self, state: State, count: Value) -> Value:
        high, low, shrunk = state[0], state[1], state[2] + state[3]
        if self.op == "reduce_mean":  # the count may have more digits than the dtype
            n = count.to(self.dtype)
            inverse = 1 / n
            mean, rest = high * inverse, (count - n.to("int64")).to(self.dtype)
            low = (call("fma", -mean, n, high) + low - mean * rest) * inverse
            high, shrunk = mean, shrunk * inverse
        total = high + low
        return where(abs(total) < math.inf, total, shrunk * 2.0**64)


def reducer_for(op: str, dtype: str, machine: Machine) -> Reducer:
    """For terms of this dtype. Its own `dtype` is what they must first be converted to."""
    if dtype == "bool":
        return _Any(op, "int32")
    wide = DTYPES[dtype].accumulator
    if op == "argmax":
        return _ArgMax(op, wide)
    if op == "reduce_max":
        return (_PipelinedMaximum if machine.threads == 1 else _Maximum)(op, wide)
    if DTYPES[dtype].kind != "float":
        return Reducer(op, wide)
    is_wide = machine.has_fast_float64 and wide == "float32"
    return (_WideSum if is_wide else _CompensatedSum)(op, wide)


def result_of(reducer: Reducer, state: State, count: Value, dtype: str) -> Value:
    """Decoded. `count` is that of the terms, or 1 if there are none."""
    return convert(reducer.result(state, count), dtype)
