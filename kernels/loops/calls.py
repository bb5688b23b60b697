"""One call of a primitive as a nest. `regions` does the same for several calls."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from placeops.kernels.common import broadcast_strides
from placeops.opdefs.primitives.indexing import ranges_of
from placeops.registry import DTYPES, DType, Shape, TensorMeta, real_dtype, rounded

from .ir import INDEX, PRODUCT, REDUCTIONS, Loop, Nest, Node, View

VIEWS = ("transpose", "slice", "expand")
PRODUCTS = ("matmul", "widening_matmul")
FUSED = "fused_loop"
"""The op of a region. Its attributes are the fields of its Nest, and the shapes of its results."""


def name_of(dtype: DType) -> str:
    name: str = dtype.type.__name__  # `name` is slow
    return name if name in DTYPES else dtype.name


def as_argument(value: float, dtype: DType) -> int:
    """The offset of the INDEX from which "from_bits" makes this number, rounded once."""
    held = rounded(value, real_dtype(dtype))
    return int(held.view(f"i{held.itemsize}"))


def product_nodes(first: int, operands: tuple[int, int], operand: str, result: str) -> list[Node]:
    """The sums, as the value numbered `first`, and their rounding."""
    return [Node(PRODUCT, operands, DTYPES[operand].accumulator), Node("cast", (first,), result)]


@functools.lru_cache(maxsize=4096)
def _loop(op: str, inputs: tuple[str, ...], dtype: str) -> Loop:
    count = len(inputs)
    if op in PRODUCTS:
        nodes = product_nodes(count, (0, 1), inputs[0], dtype)
    elif op == "gather":  # x[position + index * pitch]
        offset = [("cast", (1,)), ("multiply", (4, 3)), ("add", (2, 5))]
        nodes = [*(Node(*each, "int64") for each in offset), Node(op, (0, 6), dtype)]
    elif op == "add_scalar":
        wide = DTYPES[dtype].accumulator
        terms = [("cast", (0,)), ("from_bits", (1,)), ("add", (2, 3))]
        nodes = [*(Node(*each, wide) for each in terms), Node("cast", (4,), dtype)]
    else:
        nodes = [Node(op, tuple(range(count)), dtype)]
    return Loop(inputs, tuple(nodes), (count + len(nodes) - 1,))


def copy_nest(shape: Shape, source: View, given: DType, target: View, wanted: DType) -> Nest:
    return Nest(_loop("cast", (name_of(given),), name_of(wanted)), shape, (), (source, target))


def dense(buffer: int | None, shape: Shape) -> View:
    return View(buffer, 0, broadcast_strides(shape, shape))


def nest_of(
    op: str,
    inputs: Sequence[Any],
    out: TensorMeta,
    attrs: Mapping[str, Any],
    strides: Sequence[Shape] = (),
) -> Nest:
    """Each input has a shape and a dtype. They are contiguous, unless their `strides` are given.

    An op that is not named here is elementwise. "add_scalar" adds its attribute `value`.
    """
    if op == FUSED:
        given = tuple(View(*each) for each in attrs["views"])
        return Nest(attrs["loop"], attrs["shape"], attrs["reduced"], given)
    strides = strides or [broadcast_strides(x.shape, x.shape) for x in inputs]
    x, dtypes, shape = inputs[0], tuple([name_of(x.dtype) for x in inputs]), out.shape
    result, still = dense(len(inputs), shape), (0,) * len(shape)
    reduced: Shape = ()
    views = [View(k, 0, still[len(own) :] + own) for k, own in enumerate(strides)]
    if op in VIEWS:
        if op == "transpose":
            views = [View(0, 0, tuple(strides[0][axis] for axis in attrs["perm"]))]
        elif op == "slice":
            pairs = list(zip(ranges_of(x.shape, **attrs), strides[0], strict=True))
            steps = tuple(taken.step * stride * (len(taken) > 1) for taken, stride in pairs)
            views = [View(0, sum(taken.start * stride for taken, stride in pairs), steps)]
        op = "cast"
    elif op == "full_like":
        op, dtypes = "from_bits", (INDEX,)
        views = [View(None, as_argument(attrs["value"], out.dtype), still)]
    elif op == "add_scalar":
        wide = np.dtype(DTYPES[dtypes[0]].accumulator)
        dtypes, views = (
            (*dtypes, INDEX),
            [*views, View(None, as_argument(attrs["value"], wide), still)],
        )
    elif op in REDUCTIONS:
        shape, axis = x.shape, attrs.get("axis")
        reduced = attrs.get("axes", tuple(range(x.ndim)) if axis is None else (axis,))
        kept, terms = (
            tuple(size if (k in reduced) == side else 1 for k, size in enumerate(shape))
            for side in (False, True)
        )
        # With no elements a stride may be 0, which would pass for a broadcast.
        own = tuple(x or int(0 in shape) for x in strides[0])
        views, result = [View(0, 0, own)], dense(len(inputs), kept)
        if op == "argmax":
            dtypes, views = (*dtypes, INDEX), [*views, dense(None, terms)]
    elif op == "gather":
        axis, count = attrs["axis"], inputs[1].size
        outer, size, inner = (
            math.prod(x.shape[:axis]),
            x.shape[axis],
            math.prod(x.shape[axis + 1 :]),
        )
        shape, still, dtypes = (outer, count, inner), (0, 0, 0), (*dtypes, INDEX, INDEX)
        views = [View(0, 0, still), View(1, 0, (0, 1, 0))]
        views += View(None, 0, (size * inner, 0, 1)), View(None, inner, still)
        result = dense(2, shape)
    elif op in PRODUCTS:
        (*x_batch, rows, x_terms), (*y_batch, y_terms, columns) = (
            (*view.strides[:-2], *view.strides[-2:][:: -1 if attrs[flag] else 1])
            for view, flag in zip(views, ("transpose_x", "transpose_y"), strict=True)
        )
        shape, reduced = (*shape, x.shape[-2 if attrs["transpose_x"] else -1]), (out.ndim,)
        views = [
            View(0, 0, (*x_batch, rows, 0, x_terms)),
            View(1, 0, (*y_batch, 0, columns, y_terms)),
        ]
        result = result._replace(strides=(*result.strides, 0))
    return Nest(_loop(op, dtypes, name_of(out.dtype)), shape, reduced, (*views, result))
