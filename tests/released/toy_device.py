"""A whole placeops back end: an array type, the primitives and an eigensolver.

NumPy stands in for the vendor's library. Every other op, and every gradient, comes from the
composites.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from placeops import Backend, Context, register_kernel, require


class ToyArray:
    def __init__(self, memory: Any) -> None:
        self.memory, self.shape, self.dtype = memory, memory.shape, memory.dtype


def gather(x: Any, indices: Any, axis: int) -> Any:
    require(np.all((indices >= 0) & (indices < x.shape[axis])), "gather: an index is out of range.")
    return np.take(x, indices, axis)


def total(x: Any, axes: tuple[int, ...], keep_dims: bool) -> Any:
    return x.sum(axes, np.float64, keepdims=keep_dims)


def mean(x: Any, axes: tuple[int, ...], keep_dims: bool) -> Any:
    return total(x, axes, keep_dims) / max(math.prod(x.shape[axis] for axis in axes), 1)


def matmul(x: Any, y: Any, transpose_x: bool, transpose_y: bool) -> Any:
    return (x.mT if transpose_x else x) @ (y.mT if transpose_y else y)


PRIMITIVES: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply", "divide", "equal")},
    **{name: getattr(np, name) for name in ("maximum", "minimum", "abs", "sqrt", "exp", "tanh")},
    "where": np.where,
    "erf": np.vectorize(math.erf, otypes=[float]),
    "div_no_nan": lambda x, y: np.where(y == 0, 0, x / y),
    "full_like": lambda x, value, shape: np.full_like(x, value, shape=shape),
    "cast": lambda x, dtype: x,
    "reshape": lambda x, shape: x.reshape(shape),
    "transpose": lambda x, perm: x.transpose(perm),
    "reduce_max": lambda x, axes, keep_dims: x.max(axes, keepdims=keep_dims, initial=-np.inf),
    "reduce_sum": total,
    "reduce_mean": mean,
    "matmul": matmul,
    "gather": gather,
}


def as_kernel(primitive: Callable[..., Any]) -> Callable[..., ToyArray]:
    def kernel(ctx: Context, *inputs: ToyArray, **attrs: Any) -> ToyArray:
        with np.errstate(all="ignore"):
            result = primitive(*(each.memory for each in inputs), **attrs)
            return ToyArray(np.array(result, ctx.outputs.dtype, order="C"))

    return kernel


def eigvalsh(ctx: Context, x: ToyArray, *, uplo: str, is_test: bool) -> tuple[ToyArray, ToyArray]:
    lower = np.tril(x.memory if uplo == "L" else x.memory.mT)
    spoiled = ~np.isfinite(lower).all((-2, -1))
    lower[spoiled] = 0
    values, vectors = np.linalg.eigh(lower)
    values[spoiled] = vectors[spoiled] = np.nan
    return ToyArray(values), ToyArray(vectors)


class ToyBackend(Backend):
    name = "toy"

    def owns(self, array: Any) -> bool:
        return isinstance(array, ToyArray)

    def from_numpy(self, array: Any, index: int) -> ToyArray:
        return ToyArray(array.copy())

    def to_numpy(self, array: ToyArray) -> Any:
        return array.memory.copy()

    def register_kernels(self) -> None:
        for name, primitive in PRIMITIVES.items():
            # With casts, float32 primitives also give the float16 form of each op.
            dtypes = ["float32", "float16"] if name == "cast" else ["float32"]
            register_kernel(name, device="toy", dtypes=dtypes)(as_kernel(primitive))
        register_kernel("eigvalsh", device="toy", dtypes=["float32"])(eigvalsh)
