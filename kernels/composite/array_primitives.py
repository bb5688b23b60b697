"""The primitives for any library with NumPy's functions, such as NumPy and CuPy."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from placeops.kernels.common import require_room_to_widen
from placeops.registry import Array, Shape, TensorMeta, compute_dtype, require


def require_indices(lowest: int, highest: int, size: int) -> None:
    culprit = lowest if lowest < 0 else highest
    require(0 <= culprit < size, f"gather: index {culprit} is out of range for an axis of {size}.")


class ArrayPrimitives:
    """Calling it gives a primitive's result as a new, contiguous array; for reshape, as a view."""

    def __init__(self, xp: Any) -> None:
        self.xp = xp

    def __call__(self, name: str, out: TensorMeta, *inputs: Array, **attrs: Any) -> Array:
        if name == "reshape":
            return inputs[0].reshape(out.shape)
        if name not in ("full_like", "transpose", "gather"):
            if self.xp is np:
                require_room_to_widen(*inputs, out)
            inputs = tuple(x.astype(compute_dtype(x.dtype), copy=False) for x in inputs)
        function: Callable[..., Array] = getattr(self, name, None) or getattr(self.xp, name)
        with np.errstate(all="ignore"):
            result = self.xp.asarray(function(*inputs, **attrs))
            return result.astype(out.dtype, order="C", copy=name in ("cast", "transpose"))

    def div_no_nan(self, x: Array, y: Array) -> Array:
        return self.xp.where(y == 0, 0, x / y)

    def erf(self, x: Array) -> Array:
        return np.vectorize(math.erf, otypes=[np.float64])(x)

    def full_like(self, x: Array, *, value: float, shape: Shape | None) -> Array:
        return self.xp.full(x.shape if shape is None else shape, value, compute_dtype(x.dtype))

    def cast(self, x: Array, *, dtype: str) -> Array:
        return x

    def transpose(self, x: Array, *, perm: Shape) -> Array:
        return x.transpose(perm)

    def extremes(self, indices: Array) -> tuple[int, int]:
        return int(indices.min()), int(indices.max())

    def gather(self, x: Array, indices: Array, *, axis: int) -> Array:
        if indices.size:
            require_indices(*self.extremes(indices), x.shape[axis])
        return self.xp.take(x, indices, axis)

    def reduce_sum(self, x: Array, *, axes: Shape, keep_dims: bool) -> Array:
        # In float64, since NumPy adds one by one along any axis but the last.
        return x.sum(axes, dtype=np.float64, keepdims=keep_dims)

    def reduce_mean(self, x: Array, *, axes: Shape, keep_dims: bool) -> Array:
        count = math.prod(x.shape[axis] for axis in axes)
        return self.reduce_sum(x, axes=axes, keep_dims=keep_dims) / max(count, 1)

    def reduce_max(self, x: Array, *, axes: Shape, keep_dims: bool) -> Array:
        if x.size == 0:
            return x.sum(axes, keepdims=keep_dims) - math.inf
        return x.max(axes, keepdims=keep_dims)

    def matmul(self, x: Array, y: Array, *, transpose_x: bool, transpose_y: bool) -> Array:
        left = x.swapaxes(-1, -2) if transpose_x else x
        return left @ (y.swapaxes(-1, -2) if transpose_y else y)
