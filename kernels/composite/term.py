"""Lets a composite read like its formula: operators on a `Term` run primitives on its place."""

import functools
from collections.abc import Callable
from typing import Any

from placeops.registry import Array, Context, Shape, compute_dtype


def _operator(primitive: str, *, reflected: bool = False) -> Callable[..., "Term"]:
    def method(self: "Term", other: "Term | float") -> "Term":
        other = other if isinstance(other, Term) else self.constant(other)
        return other.apply(primitive, self) if reflected else self.apply(primitive, other)

    return method


class Term:
    __slots__ = ("array", "ctx")

    def __init__(self, ctx: Context, array: Array) -> None:
        self.ctx, self.array = ctx, array

    @property
    def shape(self) -> Shape:
        return tuple(self.array.shape)

    def apply(self, primitive: str, *others: "Term", **attrs: Any) -> "Term":
        arrays = (each.array for each in others)
        return Term(self.ctx, self.ctx.run_op(primitive, self.array, *arrays, **attrs))

    __add__, __sub__ = _operator("add"), _operator("subtract")
    __mul__, __truediv__ = _operator("multiply"), _operator("divide")
    __rtruediv__ = _operator("divide", reflected=True)
    over = _operator("div_no_nan")
    """Division that gives 0 for a divisor of 0."""
    at_least, at_most = _operator("maximum"), _operator("minimum")
    equals = _operator("equal")

    def constant(self, value: float, shape: Shape = ()) -> "Term":
        return self.apply("full_like", value=float(value), shape=shape)

    def reshape(self, *shape: int) -> "Term":
        return self if shape == self.shape else self.apply("reshape", shape=shape)

    def cast(self, dtype: Any) -> "Term":
        return self if dtype == self.array.dtype else self.apply("cast", dtype=dtype.name)

    def sqrt(self) -> "Term":
        return self.apply("sqrt")

    def sum(self, *axes: int) -> "Term":
        return self.apply("reduce_sum", axes=axes, keep_dims=True)

    def mean(self, *axes: int) -> "Term":
        return self.apply("reduce_mean", axes=axes, keep_dims=True)

    def max(self, *axes: int) -> "Term":
        return self.apply("reduce_max", axes=axes, keep_dims=True)

    def matmul(self, other: "Term", **transposes: bool) -> "Term":
        return self.apply("matmul", other, **transposes)

    def rescaled(self, *axes: int) -> tuple["Term", "Term"]:
        """self / peak, whose squares neither overflow nor vanish, and that largest magnitude."""
        peak = self.apply("abs").max(*axes)
        return self.over(peak), peak


def composite(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Give a kernel its inputs as Terms in at least float32, and round each output once.

    The kernel may return an output in any shape of the right size, and None for all zeros.
    """

    @functools.wraps(kernel)
    def run(ctx: Context, /, *inputs: Array, **attrs: Any) -> Any:
        terms: list[Any] = [
            x if x is None else Term(ctx, x).cast(compute_dtype(x.dtype)) for x in inputs
        ]

        def finish(term: Term | None, meta: Any) -> Array:
            if meta is None:
                return None
            term = terms[0].constant(0, meta.shape) if term is None else term
            return term.reshape(*meta.shape).cast(meta.dtype).array

        result = kernel(ctx, *terms, **attrs)
        if isinstance(ctx.outputs, tuple):
            return tuple(map(finish, result, ctx.outputs))
        return finish(result, ctx.outputs)

    return run
