"""What a renderer is: formulas and templates are Python that writes a kernel through a `Code`.

Each operator on a `Value` writes one instruction. Inside `lanes()`, scalar code runs for each lane
of a vector: as one vector instruction in LLVM, and as a short loop in C.
"""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Operand: TypeAlias = "Value | float"
"""A number takes the dtype of the value beside it."""
COMPARISONS = ("<", "<=", "==", "!=")


def bits_of(dtype: str) -> int:
    return 8 * np.dtype(dtype).itemsize


def _operator(op: str, *, reflected: bool = False) -> Callable[["Value", Operand], "Value"]:
    def method(self: "Value", other: Operand) -> "Value":
        if not (self.is_float or isinstance(other, Value)) and (op, other) in (("+", 0), ("*", 1)):
            return self
        operands = (self.like(other), self) if reflected else (self, self.like(other))
        return self.code.apply(op, "bool" if op in COMPARISONS else self.dtype, *operands)

    return method


@dataclass(frozen=True, eq=False)
class Value:
    """A bool, an integer, a float32 or a float64. Operators mean what they do in C."""

    code: "Code"
    dtype: str
    text: str

    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", reflected=True)
    __lshift__, __rlshift__ = _operator("<<"), _operator("<<", reflected=True)
    __lt__, __gt__ = _operator("<"), _operator("<", reflected=True)
    __le__, __ge__ = _operator("<="), _operator("<=", reflected=True)
    __and__, __or__, __xor__, __rshift__ = map(_operator, ("&", "|", "^", ">>"))
    equals, differs = _operator("=="), _operator("!=")

    def __neg__(self) -> "Value":
        return self.code.apply("negate", self.dtype, self) if self.is_float else 0 - self

    def __invert__(self) -> "Value":
        return self ^ True

    def __abs__(self) -> "Value":
        return call("fabs", self)

    def __bool__(self) -> bool:
        raise TypeError("a Value is known only when its kernel runs; use `where` or `when`")

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    def like(self, other: Operand) -> "Value":
        return other if isinstance(other, Value) else self.code.constant(other, self.dtype)

    def to(self, dtype: str) -> "Value":
        """C's conversion. Integers wrap around, and a float must be in an integer's range."""
        return self if dtype == self.dtype else self.code.apply("convert", dtype, self)

    def view(self, dtype: str) -> "Value":
        """The same bits: a float's as an unsigned integer, or the reverse."""
        return self.code.apply(f"as_{dtype}", dtype, self)


def call(function: str, x: Value, *others: Operand) -> Value:
    """A function that the renderer spells, such as one of C's mathematics."""
    return x.code.apply(function, x.dtype, x, *map(x.like, others))


def where(condition: Value, x: Operand, y: Operand) -> Value:
    typed = x if isinstance(x, Value) else y
    assert isinstance(typed, Value)
    return condition.code.apply("select", typed.dtype, condition, typed.like(x), typed.like(y))


def smaller(a: Value, b: Operand) -> Value:
    return where(a < b, a, b)


def shortcut(is_easy: Value, easy: Value, hard: Callable[[], Value]) -> Value:
    """`where(is_easy, easy, hard())`, without the cost of `hard` unless some lane needs it."""
    result = easy.code.holding(easy)
    with easy.code.when(~is_easy):
        result.set(where(is_easy, easy, hard()))
    return result.get()


class Variable(NamedTuple):
    code: "Code"
    dtype: str
    text: str
    per_lane: bool
    copies: int
    """If not 0, there is one for each turn of `Code.unrolled`."""

    def get(self, flip: int = 0) -> Value:
        """In `lanes()`, lane k reads lane k ^ flip. Elsewhere it is lane 0."""
        return self.code.read(self, flip)

    def set(self, value: Operand) -> None:
        typed = value if isinstance(value, Value) else self.code.constant(value, self.dtype)
        self.code.write(self, typed)


class Code(ABC):
    """One kernel, as it is being written. It is a function of buffers, a table and a group."""

    spelled: Container[str]
    """The functions that `apply` knows. Some have a formula to fall back on."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.lane: Value | None = None
        """Its number, inside `lanes()`."""
        self.counter = "int64"
        """The dtype of sizes and offsets."""

    @property
    def in_lanes(self) -> bool:
        return self.lane is not None

    def constant(self, number: float, dtype: str) -> Value:
        if dtype.startswith("float"):
            with np.errstate(over="ignore"):
                exact = np.array(number, dtype)
            if not math.isfinite(number := exact.item()):
                word = f"uint{bits_of(dtype)}"
                return self.constant(exact.view(word).item(), word).view(dtype)
        return self.literal(number, dtype)

    def holding(self, value: Value, name: str = "t") -> Variable:
        """A new variable. In `lanes()` it is that lane's own, until the block ends."""
        variable = self.variable(name, value.dtype, per_lane=self.in_lanes)
        variable.set(value)
        return variable

    def lanes_if(self, wanted: bool) -> AbstractContextManager[Any]:
        return self.lanes() if wanted else contextlib.nullcontext(0)

    def divmod(self, n: Value, divisor: Sequence[Value]) -> tuple[Value, Value]:
        """Divides an index by what `magic` made, with a product (Granlund and Montgomery, 1994)."""
        size, (x, multiplier, shift) = (
            divisor[0],
            (x.to(f"u{self.counter}") for x in (n, *divisor[1:])),
        )
        if self.counter == "int64":
            high = call("mul_hi", x, multiplier)
        else:
            high = (x.to("uint64") * multiplier.to("uint64") >> 32).to("uint32")
        quotient = (high + x >> shift).to(self.counter)
        return quotient, n - quotient * size

    @abstractmethod
    def literal(self, number: float, dtype: str) -> Value: ...

    @abstractmethod
    def apply(self, op: str, dtype: str, *operands: Value) -> Value:
        """An operator of C, "negate", "convert", "select", "as_<dtype>" or a function."""

    @abstractmethod
    def argument(self, at: Operand) -> Value:
        """A word of the table, as an index."""

    def named(self, name: str, value: Value) -> Value:
        """The same value, under a name that helps whoever reads the source."""
        return value

    @abstractmethod
    def group(self) -> Value:
        """The number of the group that runs this, as an index."""

    @abstractmethod
    def variable(self, name: str, dtype: str, *, per_lane: bool, copies: int = 0) -> Variable: ...

    def tile(self, name: str, dtype: str, copies: int = 0) -> Variable:
        """A variable that only `load` writes."""
        return self.variable(name, dtype, per_lane=True, copies=copies)

    @abstractmethod
    def read(self, variable: Variable, flip: int) -> Value: ...

    @abstractmethod
    def write(self, variable: Variable, value: Value) -> None: ...

    @abstractmethod
    def load(self, tile: Variable, buffer: int, at: Value, step: Operand, count: Operand) -> None:
        """Lane k gets element `at + k * step`, if k < count. The other lanes may hold anything."""

    @abstractmethod
    def store(self, lanes: Variable, buffer: int, at: Value, step: Operand, count: Operand) -> None:
        """The reverse of `load`."""

    @abstractmethod
    def load_one(self, dtype: str, buffer: int, at: Value) -> Value: ...

    @abstractmethod
    def store_one(self, value: Value, buffer: int, at: Value) -> None: ...

    @abstractmethod
    def loop(
        self, start: Operand, stop: Operand, step: Operand = 1
    ) -> AbstractContextManager[Value]:
        """A block for each index of the range, which is the same in all lanes."""

    @abstractmethod
    def when(self, condition: Value) -> AbstractContextManager[None]:
        """A block that runs if the condition holds. If it does in one lane, all may run."""

    @abstractmethod
    def lanes(self) -> AbstractContextManager[Value]:
        """A block for each lane. It gives the lane's number, as an int32."""

    def prefetch(self, tile: Variable, buffer: int, at: Value) -> None:  # noqa: B027 - only a hint
        """Starts to bring a vector into the cache. It may lie beyond the buffer."""

    def unrolled(self, count: int) -> AbstractContextManager[Any]:
        """A loop whose turns each have their own copy of a variable, in registers."""
        assert count == 1
        return contextlib.nullcontext(0)

    def thread(self) -> Value:
        """The number of this thread within its group, as an int32."""
        return self.constant(0, "int32")

    def exchange(self, values: Sequence[Value], mask: Value) -> Sequence[Value]:
        """These values as the thread `thread() ^ mask` has them. The whole group must ask."""
        raise NotImplementedError("its groups have one thread")

    @abstractmethod
    def source(self, comment: str) -> str:
        """The finished text."""


def magic(size: int, bits: int = 64) -> tuple[int, int, int]:
    """A divisor as three signed words: n // size = (n + (n * multiplier >> bits)) >> shift."""
    shift = (size - 1).bit_length()
    multiplier = (2**shift - size << bits) // size + 1
    return size, multiplier - (multiplier >> bits - 1 << bits), shift
