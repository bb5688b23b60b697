"""Symbolic sizes: integers that a trace leaves open, and the guards under which that trace holds.

A Size has a polynomial in symbols, and a hint: its value in the call that is being traced. Sums,
products and floor division stay symbolic. Anything else is answered from the hint, and leaves a
guard, so code that takes a Size for an int is never wrong. It only holds for fewer shapes.
"""

import functools
import math
import numbers
import operator
import re
import traceback
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from . import polynomial
from .polynomial import Polynomial
from .scoped import ScopedValue

SYMBOL_RANGE = range(2, 2**31)
"""The values of a symbol. 0 and 1 are never symbolic, since almost every op branches on them."""
_MAX_TEXT = 600
"""A longer expression gives way to its value. Nested remainders double the length at each step."""
_RELATIONS = {"==": operator.eq, "!=": operator.ne, ">=": operator.ge, "<=": operator.le}
_OWN_FOLDERS = tuple(
    f"{path.parents[1] / name}/"
    for path in (Path(__file__), Path(__file__).resolve())
    for name in ("registry", "opdefs", "kernels", "program", "placeops")
)

_current = ScopedValue["ShapeEnv"]()
_prints_symbols = ScopedValue[bool]()


class Guard(NamedTuple):
    """A condition on the symbols, such as `s0 >= 8`, and the line or node that asked for it."""

    expression: str
    relation: str
    number: int
    origin: str

    def __str__(self) -> str:
        return f"{self.expression} {self.relation} {self.number}"


class Sizes(dict[str, Any]):
    """The value of each symbol, which may itself be a Size, and so of any expression in them."""

    def __missing__(self, expression: str) -> Any:
        value = self[expression] = eval(_compiled(expression), {"__builtins__": {}}, self)
        return value

    def of(self, size: Any) -> Any:
        return self[size.text] if type(size) is Size else size

    def satisfy(self, guard: Guard) -> bool:
        return bool(_RELATIONS[guard.relation](self[guard.expression], guard.number))


@functools.lru_cache(maxsize=4096)
def _compiled(expression: str) -> Any:
    if expression.isidentifier():
        raise KeyError(expression)
    return compile(expression, "<size>", "eval")


class ShapeEnv:
    """The symbols and guards of one trace. Where it is current, its Sizes are symbolic.

    Anywhere else, as in another thread or an inner trace with symbols of its own, they are read as
    integers. After its own `with` block they are just their hints.
    """

    def __init__(self) -> None:
        self.symbols: dict[str, Size] = {}
        self.guards: dict[Hashable, Guard] = {}
        self.cache: dict[Hashable, Any] = {}
        """For what was computed from its Sizes, and holds only under its guards."""
        self.origin: object = None
        """What new guards name, in place of the caller's line."""
        self.is_open = False
        self.ranges: dict[str, tuple[int, int]] = {}
        """The least and the greatest value of each variable."""
        self._quotients: dict[str, tuple[Polynomial, int]] = {}

    def __enter__(self) -> "ShapeEnv":
        self.is_open = True
        return self

    def __exit__(self, *error: object) -> None:
        self.is_open, self.origin = False, None
        self.symbols, self.cache = {}, {}  # which would be cycles

    def as_current(self) -> AbstractContextManager[object]:
        return _current.bind(self)

    @staticmethod
    def current() -> "ShapeEnv | None":
        return _current.get()

    def symbol(self, name: str, hint: int) -> Any:
        """The Size of this name, which must be an identifier."""
        if name not in self.symbols:
            self.ranges[name] = SYMBOL_RANGE[0], SYMBOL_RANGE[-1]
            self.symbols[name] = Size(self, {(name,): 1}, hint)
        return self.symbols[name]

    def size(self, terms: Polynomial, hint: int) -> Any:
        return Size(self, terms, hint) if any(terms) else hint

    def quotient(self, terms: Polynomial, divisor: int) -> Polynomial:
        """terms // divisor, for a divisor above 0."""
        whole, rest = polynomial.divmod_by(terms, divisor)
        if not any(rest):
            return whole
        # The variables' common factor cancels: (4 s + 3) // 8 is s // 2.
        common = math.gcd(divisor, *(x for monomial, x in rest.items() if monomial))
        rest, divisor = polynomial.divmod_by(rest, common)[0], divisor // common
        for monomial, x in rest.items():
            if x == 1 and len(monomial) == 1 and monomial[0] in self._quotients:
                # (a // b + c) // d is (a + b c) // (b d), which keeps strided layers short.
                inner, by = self._quotients[monomial[0]]
                merged = polynomial.add(inner, polynomial.add(rest, {monomial: -1}), by)
                return polynomial.add(whole, self.quotient(merged, by * divisor))
        name = f"({_operand(rest)} // {divisor})"
        self._quotients[name] = rest, divisor
        low, high = polynomial.bounds(rest, self.ranges)
        self.ranges[name] = low // divisor, high // divisor
        return polynomial.add(whole, {(name,): 1})

    def assume(self, terms: Polynomial, relation: str) -> None:
        """Guard that `terms relation 0`, which is true of the hints, unless it is always true."""
        number = -terms.get((), 0)
        terms = {monomial: x for monomial, x in terms.items() if monomial}
        if not (terms and self.is_open):
            return
        factor = math.gcd(*terms.values()) * (1 if terms[min(terms)] > 0 else -1)
        if relation == "!=" and number % factor:
            return
        terms = {monomial: x // factor for monomial, x in terms.items()}
        relation = "<=" if relation == ">=" and factor < 0 else relation
        number = -(-number // factor) if relation == ">=" else number // factor
        low, high = polynomial.bounds(terms, self.ranges)
        if relation == "!=" and number == low:  # as a bound, it merges with others
            relation, number = ">=", low + 1
        is_proved = {">=": number <= low, "<=": number >= high, "!=": not low <= number <= high}
        if not is_proved.get(relation):
            self.add(Guard(polynomial.text(terms), relation, number, ""))

    def add(self, guard: Guard) -> None:
        """Of the bounds on one side of an expression, only the tightest is kept."""
        key = guard[:3] if guard.relation == "!=" else guard[:2]
        known = self.guards.get(key)
        if not known or (
            known.number != guard.number and _RELATIONS[guard.relation](guard.number, known.number)
        ):
            self.guards[key] = guard._replace(origin=guard.origin or str(self.origin or _caller()))


def _caller() -> str:
    for frame, line in traceback.walk_stack(None):
        if not frame.f_code.co_filename.startswith(_OWN_FOLDERS):
            return f"{Path(frame.f_code.co_filename).name}:{line}"
    return ""


def _operand(terms: Polynomial) -> str:
    return text if (text := polynomial.text(terms)).isidentifier() else f"({text})"


def _on_value(function: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    """An operator of int that has no symbolic form."""

    def method(self: "Size", other: Any, *rest: Any) -> Any:
        if not isinstance(other, numbers.Number):
            return NotImplemented
        pair = int(self), _value(other)
        return function(*(pair[::-1] if reflected else pair), *rest)

    return method


def _symbolic(function: Callable[..., Any], rule: Callable[..., Any]) -> tuple[Any, Any]:
    """An operator and its reflection. `rule` gets the ShapeEnv, and both operands as Sizes."""

    def operate(a: Any, b: Any) -> Any:
        a, b = localized(a), localized(b)
        if type(a) is not Size and type(b) is not Size:
            return function(a, b) if _are_numbers(a, b) else NotImplemented
        if not all(isinstance(x, int) for x in (a, b)):  # NumPy's integers have a dtype
            return function(_value(a), _value(b)) if _are_numbers(a, b) else NotImplemented
        env = (a if type(a) is Size else b).env
        return rule(env, *(x if type(x) is Size else _fixed(env, int(x)) for x in (a, b)))

    return operate, lambda a, b: operate(b, a)


def _are_numbers(a: object, b: object) -> bool:
    return isinstance(a, numbers.Number) and isinstance(b, numbers.Number)


def _fixed(env: ShapeEnv, number: int) -> "Size":
    return Size(env, polynomial.constant(number), number)


def _sum(env: ShapeEnv, a: "Size", b: "Size", sign: int = 1) -> Any:
    return env.size(polynomial.add(a.terms, b.terms, sign), a.hint + sign * b.hint)


def _product(env: ShapeEnv, a: "Size", b: "Size") -> Any:
    return _unless_long(env.size(polynomial.multiply(a.terms, b.terms), a.hint * b.hint))


def _floor_quotient(env: ShapeEnv, a: "Size", b: "Size") -> Any:
    if b.hint == 0:
        raise ZeroDivisionError("integer division or modulo by zero")
    hint = a.hint // b.hint
    if not any(b.terms):
        terms = a.terms if b.hint > 0 else polynomial.add({}, a.terms, -1)
        return _unless_long(env.size(env.quotient(terms, abs(b.hint)), hint))
    if b <= 0:
        return -a // -b
    if (exact := polynomial.exact_quotient(a.terms, b.terms)) is not None:
        return env.size(exact, hint)
    if a < 0:  # no variable may be negative
        return -((b - 1 - a) // b)
    expression = f"({_operand(a.terms)} // {_operand(b.terms)})"
    env.ranges[expression] = 0, polynomial.bounds(a.terms, env.ranges)[1]
    return _unless_long(Size(env, {(expression,): 1}, hint))


def _remainder(env: ShapeEnv, a: "Size", b: "Size") -> Any:
    return a - b * _floor_quotient(env, a, b)


def _unless_long(size: Any) -> Any:
    return int(size) if type(size) is Size and len(size.text) > _MAX_TEXT else size


def _is_equal(env: ShapeEnv, a: "Size", b: "Size") -> bool:
    env.assume(polynomial.add(a.terms, b.terms, -1), "==" if a.hint == b.hint else "!=")
    return a.hint == b.hint


def _is_at_least(env: ShapeEnv, a: "Size", b: "Size") -> bool:
    high, low, gap = (a, b, 0) if a.hint >= b.hint else (b, a, 1)
    difference = polynomial.add(high.terms, low.terms, -1)
    env.assume(polynomial.add(difference, polynomial.constant(-gap)), ">=")
    return not gap


def _comparison(function: Callable[..., Any], rule: Callable[..., bool]) -> Callable[..., Any]:
    compare = _symbolic(function, rule)[0]

    def method(self: "Size", other: Any) -> Any:
        is_decided = other is self or (type(other) is int and other < self.low)
        if is_decided or (type(other) is float and not math.isfinite(other)):
            return function(self.hint, self.hint if other is self else other)
        is_whole = isinstance(other, np.integer) or (type(other) is float and other % 1 == 0)
        return compare(self, int(other) if is_whole else other)

    return method


class Size:
    """A size that may differ between the calls that one trace serves. Use it as an int."""

    __slots__ = ("_text", "env", "hint", "low", "terms")

    def __init__(self, env: ShapeEnv, terms: Polynomial, hint: int) -> None:
        self.env, self.terms, self.hint, self._text = env, terms, hint, ""
        self.low = polynomial.bounds(terms, env.ranges)[0]

    @property
    def text(self) -> str:
        """Its expression. Sizes with the same one are always equal."""
        self._text = self._text or polynomial.text(self.terms)
        return self._text

    def mentions(self, symbol: str) -> bool:
        return symbol in re.findall(r"\w+", self.text)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For isinstance. It is no subclass, since C code would read that with no guard."""
        return int

    __add__, __radd__ = _symbolic(operator.add, _sum)
    __sub__, __rsub__ = _symbolic(operator.sub, functools.partial(_sum, sign=-1))
    __mul__, __rmul__ = _symbolic(operator.mul, _product)
    __floordiv__, __rfloordiv__ = _symbolic(operator.floordiv, _floor_quotient)
    __mod__, __rmod__ = _symbolic(operator.mod, _remainder)
    __divmod__, __rdivmod__ = _symbolic(
        divmod, lambda *pair: (_floor_quotient(*pair), _remainder(*pair))
    )

    __eq__ = _comparison(operator.eq, _is_equal)
    __ne__ = _comparison(operator.ne, lambda *pair: not _is_equal(*pair))
    __ge__ = _comparison(operator.ge, _is_at_least)
    __lt__ = _comparison(operator.lt, lambda *pair: not _is_at_least(*pair))
    __le__ = _comparison(operator.le, lambda env, a, b: _is_at_least(env, b, a))
    __gt__ = _comparison(operator.gt, lambda env, a, b: not _is_at_least(env, b, a))

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> Any:
        return 0 - self

    def __invert__(self) -> Any:
        return -1 - self

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __pos__(self) -> Any:
        return localized(self)

    __floor__ = __ceil__ = __trunc__ = __pos__

    def __pow__(self, exponent: Any, *modulus: Any) -> Any:
        if type(exponent) is int and 0 <= exponent <= 4 and not modulus:
            return math.prod([self] * exponent)
        return _on_value(pow)(self, exponent, *modulus)

    # What reads its value

    def __index__(self) -> int:
        self.env.assume(polynomial.add(self.terms, polynomial.constant(-self.hint)), "==")
        return self.hint

    __int__ = __index__
    __rpow__ = _on_value(pow, reflected=True)
    __truediv__ = _on_value(operator.truediv)
    __rtruediv__ = _on_value(operator.truediv, reflected=True)
    __and__ = __rand__ = _on_value(operator.and_)
    __or__ = __ror__ = _on_value(operator.or_)
    __xor__ = __rxor__ = _on_value(operator.xor)
    __lshift__, __rlshift__ = _on_value(operator.lshift), _on_value(operator.lshift, reflected=True)
    __rshift__, __rrshift__ = _on_value(operator.rshift), _on_value(operator.rshift, reflected=True)

    def __hash__(self) -> int:
        return hash(int(self))

    def __round__(self, digits: Any = None) -> Any:
        return +self if digits is None else round(int(self), digits)

    def __format__(self, spec: str) -> str:
        return self.text if _prints_symbols.get() else format(int(self), spec)

    def __repr__(self) -> str:
        return format(self)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return int, (int(self),)

    def __getattr__(self, name: str) -> Any:
        return getattr(int(self) if hasattr(int, name) else 0, name)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(int(self), dtype)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """NumPy must get Python's integers: as int64 arrays they would widen a float32."""
        return function(*map_sizes(int, args), **map_sizes(int, kwargs))

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return self.__array_function__(getattr(ufunc, method), (), args, kwargs)


def _value(number: Any) -> Any:
    return int(number) if type(number) is Size else number


def localized(number: Any) -> Any:
    """A Size of another trace than the current one becomes an int. All else is left as it is."""
    return int(number) if type(number) is Size and number.env is not _current.get() else number


def map_sizes(function: Callable[[Size], Any], tree: Any) -> Any:
    """Apply a function to each Size in nested tuples, lists and dicts."""
    kind = type(tree)
    if kind is tuple or kind is list:
        return kind([x if type(x) is int else map_sizes(function, x) for x in tree])
    if kind is dict:
        return {name: map_sizes(function, each) for name, each in tree.items()}
    return function(tree) if kind is Size else tree


def is_symbolic(tree: Any) -> bool:
    """Is it a Size, or do its nested tuples, lists and dicts hold one?"""
    kind = type(tree)
    if kind is tuple or kind is list or kind is dict:
        for each in tree.values() if kind is dict else tree:
            if type(each) is not int and is_symbolic(each):
                return True
    return kind is Size


def size_hint(sizes: Any) -> Any:
    """A size or a shape in the call that is being traced, with no guard.

    Use it only for a choice that is right either way, such as which of two forms is faster.
    """
    return map_sizes(operator.attrgetter("hint"), sizes)


def always_equal(a: Any, b: Any) -> bool:
    """Are two sizes or shapes equal in every call? Unlike `==`, this adds no guard.

    Use it for a shortcut, so that sizes that are equal by accident do not decide it.
    """
    if type(a) is int is type(b):
        return bool(a == b)
    text = operator.attrgetter("text")
    return bool(map_sizes(text, a) == map_sizes(text, b))


def printing_symbols() -> AbstractContextManager[object]:
    """A block in which a Size prints as its expression, with no guard: for messages and keys."""
    return _prints_symbols.bind(True)
