"""Patterns are written as formulas: `x * Op("sigmoid", x)`, with `x = Var("x")`.

A sum matches in either order, and a product in any order and grouping, with its numbers multiplied
together. A number matches to within its dtype's rounding.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from placeops.registry import (
    FLOAT_DTYPES,
    LayoutAttr,
    OpDef,
    Trait,
    float_info,
    is_half,
    is_symbolic,
    size_hint,
)

from ..editor import Value, builtin_name, same_shape

_MAX_PRODUCT_DEPTH = 4


class CanonicalOp(NamedTuple):
    """A call in canonical form, where equivalent ops such as swish and silu have one name."""

    op: str
    inputs: Sequence[Any] = ()
    attrs: Mapping[str, Any] = {}


def canonical_op(value: Value) -> CanonicalOp:
    """The call that makes a value. Its `op` is empty unless that is built in, and not pinned."""
    if not ((call := value.producer) and (op := builtin_name(call))):
        return CanonicalOp("")
    inputs, attrs = value.editor.inputs(call), call.attrs
    if call.op.returns_view and Trait.VIEW in call.op.traits:  # every value is contiguous
        return CanonicalOp("reshape", inputs)
    if is_symbolic(dict(attrs)):
        return CanonicalOp(op, inputs, attrs)
    if op == "swish":
        return CanonicalOp("silu", inputs)
    if op in ("sum", "mean", "max"):
        axes = attrs["axis"] or range(inputs[0].ndim)
        return CanonicalOp(f"reduce_{op}", inputs, {"axes": axes, "keep_dims": attrs["keepdim"]})
    if op in ("clip", "hardtanh") and tuple(attrs.values()) in ((0, 6), (0, math.inf)):
        return CanonicalOp("relu6" if 6 in attrs.values() else "relu", inputs)
    if op == "maximum" and number_in(inputs[1]) == 0 and same_shape(inputs[0].shape, value.shape):
        return CanonicalOp("relu", inputs[:1])
    if op == "minimum" and number_in(inputs[1]) == 6 and same_shape(inputs[0].shape, value.shape):
        is_minimum = builtin_name(inputs[0].producer) == "minimum"  # which spares a recursion
        if not is_minimum and (inner := canonical_op(inputs[0])).op == "relu":  # ONNX's Clip
            return CanonicalOp("relu6", inner.inputs[:1])
    if op == "scale" and is_real(value) and (attrs["scale"] == 1 or attrs["bias"] == 0):
        plain, number = ("add", attrs["bias"]) if attrs["bias"] else ("multiply", attrs["scale"])
        if is_close(number_in(constant := value.editor.scalar(number, value.dtype)), number, value):
            return CanonicalOp(plain, [inputs[0], constant])
    return CanonicalOp(op, inputs, attrs)


def layout_attr(op: OpDef) -> str | None:
    return next((each.name for each in op.attrs if isinstance(each, LayoutAttr)), None)


def is_empty(value: Value) -> bool:
    """With the present sizes. Rules that ask are right for empty values too, but gain nothing."""
    return 0 in size_hint(value.shape)


def is_real(value: Value) -> bool:
    return value.dtype.name in FLOAT_DTYPES


def number_in(value: Value) -> float | None:
    """The number that a constant with one real element holds, or None for any other value."""
    is_number = value.constant and value.size == 1 and is_real(value)
    return float(value.constant.array().item()) if value.constant and is_number else None


def is_close(found: float | None, number: float, like: Value) -> bool:
    if found is None or not is_real(like):
        return False
    # Exporters write 1 / 6 as 0.1666667, which is almost two steps away in float32.
    steps = 0.5 if is_half(like.dtype) else 2
    return math.isclose(found, number, rel_tol=steps * float(float_info(like.dtype).eps))


def varies_along(value: Value, shape: Sequence[int], axes: Sequence[int]) -> bool:
    """Whether the value has the sizes of `shape` on these axes, and broadcasts along the rest."""
    wanted = tuple(size if axis in axes else 1 for axis, size in enumerate(shape))
    return same_shape((1,) * (len(shape) - value.ndim) + value.shape, wanted)


class Match(NamedTuple):
    names: Mapping[str, Any] = {}
    inner: tuple[Value, ...] = ()
    """The values that the matched calls make."""

    def bind(self, name: str, found: Any) -> Iterator["Match"]:
        if name not in self.names:
            yield Match({**self.names, name: found}, self.inner)
        elif self.names[name] == found:
            yield self

    def through(self, *values: Value) -> "Match":
        return Match(self.names, (*self.inner, *values))


Operand: TypeAlias = "Pattern | float"


class Pattern(ABC):
    @abstractmethod
    def match(self, value: Value, so_far: Match) -> Iterator[Match]:
        """Yield each way in which the pattern matches the value."""

    def __add__(self, other: Operand) -> "Pattern":
        return Op("add", self, other) | Op("add", other, self)

    def __sub__(self, other: Operand) -> "Pattern":
        return Op("subtract", self, other)

    def __mul__(self, other: Operand) -> "Pattern":
        return Product(self, other)

    def __truediv__(self, other: Operand) -> "Pattern":
        return Op("divide", self, other) if isinstance(other, Pattern) else self * (1 / other)

    def __or__(self, other: "Pattern") -> "Pattern":
        return Either(self, other)

    __radd__, __rmul__ = __add__, __mul__


class Var(Pattern):
    """Matches any value, which must be the same one wherever the name appears."""

    def __init__(self, name: str) -> None:
        self.name = name

    def match(self, value: Value, so_far: Match) -> Iterator[Match]:
        return so_far.bind(self.name, value)


class Number(Pattern):
    """Matches a constant that is this number. Given a name, it matches any number and binds it."""

    def __init__(self, number: float | str) -> None:
        self.number = number

    def match(self, value: Value, so_far: Match) -> Iterator[Match]:
        if (found := number_in(value)) is not None:
            yield from self.match_number(found, value, so_far)

    def match_number(self, found: float, like: Value, so_far: Match) -> Iterator[Match]:
        if isinstance(self.number, str):
            yield from so_far.bind(self.number, found)
        elif is_close(found, self.number, like):
            yield so_far


class Either(Pattern):
    def __init__(self, *choices: Pattern) -> None:
        self.choices = choices

    def match(self, value: Value, so_far: Match) -> Iterator[Match]:
        for choice in self.choices:
            yield from choice.match(value, so_far)


class Op(Pattern):
    """Matches a call of an op. Each attribute is given as a Var, or as the value it must have."""

    def __init__(self, op: str, /, *inputs: Operand, **attrs: Any) -> None:
        self.op, self.attrs = op, attrs
        self.inputs = [x if isinstance(x, Pattern) else Number(x) for x in inputs]

    def match(self, value: Value, so_far: Match) -> Iterator[Match]:
        op, inputs, attrs = canonical_op(value)
        if op != self.op:
            return
        matches = [so_far.through(value)]
        for name, wanted in self.attrs.items():
            found: Any = tuple(sorted(attrs[name])) if name == "axes" else attrs[name]
            if isinstance(wanted, Var):
                matches = [new for old in matches for new in old.bind(wanted.name, found)]
            elif is_symbolic(found) or not (
                found == wanted or (type(wanted) is float and is_close(found, wanted, value))
            ):
                return
        for each in matches:
            yield from _match_all(self.inputs, inputs, each)


class Product(Pattern):
    """Matches a product in any order and grouping. A named Number binds the whole coefficient."""

    def __init__(self, *operands: Operand) -> None:
        self.operands: list[Operand] = [
            y for x in operands for y in (x.operands if isinstance(x, Product) else [x])
        ]
        named = [x for x in self.operands if isinstance(x, Number)]
        numbers = (x for x in self.operands if not isinstance(x, Pattern))
        self.coefficient = named[0] if named else Number(math.prod(numbers))
        self.factors = [x for x in self.operands if isinstance(x, Pattern) and x not in named]

    def match(self, value: Value, so_far: Match) -> Iterator[Match]:
        for number, factors, inner in _factorings(value, len(self.factors), _MAX_PRODUCT_DEPTH):
            if len(factors) == len(self.factors):
                for each in self.coefficient.match_number(number, value, so_far.through(*inner)):
                    for order in dict.fromkeys(itertools.permutations(factors)):
                        yield from _match_all(self.factors, order, each)


def _match_all(
    patterns: Sequence[Pattern], values: Sequence[Value], so_far: Match
) -> Iterator[Match]:
    if not patterns:
        yield so_far
        return
    for each in patterns[0].match(values[0], so_far):
        yield from _match_all(patterns[1:], values[1:], each)


Factoring: TypeAlias = tuple[float, tuple[Value, ...], tuple[Value, ...]]


def _factorings(value: Value, most: int, depth: int) -> Iterator[Factoring]:
    """Each way to see a value as a number times at most so many factors, the deepest first."""
    if (number := number_in(value)) is not None:
        yield number, (), ()
        return
    if not most:
        return
    op, inputs, _ = canonical_op(value) if depth else CanonicalOp("")
    second = number_in(inputs[1]) if op in ("divide", "pow") else 2 if op == "square" else None
    if op == "multiply":
        for a, left, first in _factorings(inputs[0], most, depth - 1):
            for b, right, rest in _factorings(inputs[1], most - len(left), depth - 1):
                yield a * b, left + right, (value, *first, *rest)
    elif op == "divide" and second:
        for a, factors, inner in _factorings(inputs[0], most, depth - 1):
            yield a / second, factors, (value, *inner)
    elif op != "divide" and second in (2, 3) and second <= most:
        yield 1, (inputs[0],) * int(second), (value,)
    yield 1, (value,), ()


def matches(pattern: Pattern, value: Value | None) -> Iterator[Match]:
    """Yield each match of the pattern against a value."""
    return pattern.match(value, Match()) if value else iter(())
