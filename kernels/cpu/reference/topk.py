import numpy as np

from placeops.registry import Array, Context, compute_dtype


def topk(
    ctx: Context, x: Array, *, k: int, axis: int, largest: bool, sorted: bool, dtype: str
) -> tuple[Array, Array]:
    keys = x.astype(compute_dtype(x.dtype), copy=False)
    # Read backwards, a stable sort of the reversed array is a stable descending one.
    order = np.argsort(np.flip(keys, axis) if largest else keys, axis, kind="stable")
    order = x.shape[axis] - 1 - np.flip(order, axis) if largest else order
    indices = np.ascontiguousarray(order.take(np.arange(k), axis), dtype)
    return np.ascontiguousarray(np.take_along_axis(x, indices, axis)), indices
