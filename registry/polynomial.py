"""Polynomials with integer coefficients, which is all that arithmetic on sizes needs.

A variable is a Python expression, such as `s0` or `(s0 // 2)`. So equal polynomials print alike,
and evaluating one is evaluating its text.
"""

import itertools
import math
from collections.abc import Mapping
from typing import TypeAlias

Monomial: TypeAlias = tuple[str, ...]
"""Its variables in sorted order, each as often as its power. The constant term has none."""
Polynomial: TypeAlias = Mapping[Monomial, int]
"""The coefficient of each monomial. None is 0."""


def constant(number: int) -> Polynomial:
    return {(): number} if number else {}


def add(a: Polynomial, b: Polynomial, times: int = 1) -> Polynomial:
    """a + times * b."""
    total = dict(a)
    for monomial, coefficient in b.items():
        total[monomial] = total.get(monomial, 0) + times * coefficient
    return {monomial: x for monomial, x in total.items() if x}


def multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    total: Polynomial = {}
    for (left, x), (right, y) in itertools.product(a.items(), b.items()):
        total = add(total, {tuple(sorted(left + right)): x * y})
    return total


def exact_quotient(a: Polynomial, b: Polynomial) -> Polynomial | None:
    """a / b by long division, or None if that leaves a remainder."""
    quotient, divisor = {}, min(b, key=_graded_order)
    while a:
        rest = list(leading := min(a, key=_graded_order))
        for variable in divisor:
            if variable not in rest:
                return None
            rest.remove(variable)
        quotient[tuple(rest)], remainder = divmod(a[leading], b[divisor])
        if remainder:
            return None
        a = add(a, multiply(b, {tuple(rest): quotient[tuple(rest)]}), -1)
    return quotient


def divmod_by(a: Polynomial, divisor: int) -> tuple[Polynomial, Polynomial]:
    """The quotient and the remainder of each coefficient."""
    quotient = {monomial: x // divisor for monomial, x in a.items() if x // divisor}
    return quotient, add(a, quotient, -divisor)


def bounds(a: Polynomial, ranges: Mapping[str, tuple[int, int]]) -> tuple[int, int]:
    """Two numbers between which it lies, given those of each variable, which is never negative."""
    low = high = 0
    for monomial, x in a.items():
        ends = sorted(x * math.prod(ranges[name][end] for name in monomial) for end in (0, 1))
        low, high = low + ends[0], high + ends[1]
    return low, high


def text(a: Polynomial) -> str:
    terms = []
    for monomial in sorted(a, key=lambda each: (a[each] < 0, _graded_order(each))):
        size = abs(a[monomial])
        factors = monomial if monomial and size == 1 else (str(size), *monomial)
        terms += ["-" if a[monomial] < 0 else "+", "*".join(factors)]
    return " ".join(terms).removeprefix("+ ") or "0"


def _graded_order(monomial: Monomial) -> tuple[int, Monomial]:
    return -len(monomial), monomial
