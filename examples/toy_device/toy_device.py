"""A whole placeops back end: an array type, the primitives and an eigensolver.

NumPy stands in for the vendor's library. The composites give every other op, and every gradient.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from placeops import Backend, Context, get_op, register_kernel, require
from placeops.registry import DebugAllocator, as_dtype, is_float, is_integral, rounded

DTYPES = {"float32", "int32", "int64", "bool"}


class ToyArray:
    def __init__(self, memory: Any) -> None:
        self.memory, self.shape, self.dtype = memory, memory.shape, memory.dtype


def index(x: Any, indices: Any, axis: int) -> Any:
    require(np.all((indices >= 0) & (indices < x.shape[axis])), "an index is out of range.")
    return (*[slice(None)] * axis, indices)


def scatter_add(x: Any, indices: Any, updates: Any, axis: int) -> Any:
    np.add.at(out := x.copy(), index(x, indices, axis), updates)
    return out


def strided_slice(x: Any, axes: Any, starts: Any, ends: Any, strides: Any) -> Any:
    cuts = dict(zip(axes, map(slice, starts, ends, strides or [1] * len(axes)), strict=True))
    return x[tuple(cuts.get(axis, slice(None)) for axis in range(x.ndim))]


def cast(x: Any, dtype: str) -> Any:
    if is_integral(x.dtype) or not is_integral(as_dtype(dtype)):
        return x
    wide, ends = np.nan_to_num(x.astype(float)), np.iinfo(dtype)
    return np.where(wide >= ends.max, ends.max, np.maximum(wide, ends.min).astype(dtype))


def reduce_sum(x: Any, axes: tuple[int, ...], keep_dims: bool) -> Any:
    return x.sum(axes, float if is_float(x.dtype) else int, keepdims=keep_dims)


def reduce_max(x: Any, axes: tuple[int, ...], keep_dims: bool) -> Any:
    lowest = np.iinfo(x.dtype).min if is_integral(x.dtype) else is_float(x.dtype) and -np.inf
    return x.max(axes, keepdims=keep_dims, initial=lowest)


def power(x: Any, y: Any) -> Any:
    is_fraction = (y < 0) & is_integral(x.dtype)
    return np.where(is_fraction & (abs(x) != 1), 0, x ** np.where(is_fraction, y % 2, y))


PRIMITIVES: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply", "divide", "remainder")},
    **{name: getattr(np, name) for name in ("floor_divide", "maximum", "minimum", "equal", "less")},
    **{name: getattr(np, name) for name in ("abs", "floor", "sqrt", "exp", "log", "sin", "cos")},
    **{name: getattr(np, name) for name in ("tanh", "where", "concat", "real", "bitwise_and")},
    **{each.__name__: each for each in (scatter_add, cast, reduce_sum, reduce_max)},
    "pow": power,
    "slice": strided_slice,
    "erf": np.vectorize(math.erf, otypes=[float]),
    "div_no_nan": lambda x, y: np.where(y == 0, 0, x / y),
    "full_like": lambda x, value, shape: np.full_like(x, value, shape=shape),
    "reshape": lambda x, shape: x.reshape(shape),
    "transpose": lambda x, perm: x.transpose(perm),
    "gather": lambda x, indices, axis: x[index(x, indices, axis)],
    "reduce_mean": lambda x, **how: (sums := reduce_sum(x, **how)) * sums.size / max(x.size, 1),
    "argmax": lambda x, axis, keepdim, dtype: x.argmax(axis, keepdims=keepdim),
    "matmul": lambda x, y, transpose_x, transpose_y: (
        (x.mT if transpose_x else x) @ (y.mT if transpose_y else y)
    ),
}


def as_kernel(primitive: Callable[..., Any]) -> Callable[..., ToyArray]:
    def kernel(ctx: Context, *inputs: Any, **attrs: Any) -> ToyArray:
        arrays = ([a.memory for a in x] if isinstance(x, tuple) else x.memory for x in inputs)
        with np.errstate(all="ignore"):
            return ToyArray(rounded(primitive(*arrays, **attrs), ctx.outputs.dtype).copy())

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
    allows_threads = True

    def owns(self, array: Any) -> bool:
        return isinstance(array, ToyArray)

    def from_numpy(self, array: Any, index: int) -> ToyArray:
        return ToyArray(array.copy())

    def to_numpy(self, array: ToyArray) -> Any:
        return array.memory.copy()

    def strided_view(self, base: ToyArray, shape: Any, offset: int, strides: Any) -> ToyArray:
        return ToyArray(np.ndarray(shape, base.dtype, base.memory, offset, strides))

    def using_allocator(self, allocator: DebugAllocator) -> Any:
        return allocator.in_numpy()

    def register_kernels(self) -> None:
        for name, primitive in PRIMITIVES.items():
            op = get_op(f"placeops::{name}")  # a user's op may have taken the bare name
            # With casts, float32 primitives also give the 16-bit forms of each op.
            dtypes = [x for x in op.dtypes if x in DTYPES or name in ("cast", "real")]
            register_kernel(op, device="toy", dtypes=dtypes)(as_kernel(primitive))
        register_kernel("placeops::eigvalsh", device="toy", dtypes=["float32"])(eigvalsh)
