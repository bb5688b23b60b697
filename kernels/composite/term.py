"""Lets a composite read like its formula: operators on a `Term` run primitives on its place."""

from collections.abc import Callable
from typing import Any

from placeops.registry import COMPLEX_DTYPES, Array, Context, Shape, compute_dtype

RESCALING = "abs div_no_nan reduce_max"
"""The primitives behind `Term.rescaled`."""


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
    __rsub__ = _operator("subtract", reflected=True)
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

    def exp(self) -> "Term":
        return self.apply("exp")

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


def composite(primitives: str) -> Callable[[Callable[..., Any]], "Composite"]:
    """Decorates a formula on Terms, which may use these primitives, `full_like` and `reshape`."""
    return lambda formula: Composite(formula, ("full_like", "reshape", *primitives.split()))


class Composite:
    """A kernel that gives its formula the inputs in at least float32, and rounds each output once.

    The formula may return an output in any shape of the right size, and None for all zeros.
    """

    def __init__(self, formula: Callable[..., Any], primitives: tuple[str, ...]) -> None:
        self.formula, self.primitives = formula, primitives

    def needs(self, dtype: str) -> list[tuple[str, str]]:
        wide = "float32" if dtype in ("float16", "bfloat16") else dtype
        pairs = [(name, wide) for name in self.primitives]
        if dtype != wide:
            pairs += [("cast", dtype), ("cast", wide)]
        if dtype in COMPLEX_DTYPES:
            pairs += [("conj", dtype), ("cast", "float32" if dtype == "complex64" else "float64")]
        return pairs

    def __call__(self, ctx: Context, /, *inputs: Array, **attrs: Any) -> Any:
        terms: list[Any] = [
            x if x is None else Term(ctx, x).cast(compute_dtype(x.dtype)) for x in inputs
        ]

        def finish(term: Term | None, meta: Any) -> Array:
            if meta is None:
                return None
            term = terms[0].constant(0, meta.shape) if term is None else term
            return term.reshape(*meta.shape).cast(meta.dtype).array

        result = self.formula(ctx, *terms, **attrs)
        if isinstance(ctx.outputs, tuple):
            return tuple(map(finish, result, ctx.outputs))
        return finish(result, ctx.outputs)
