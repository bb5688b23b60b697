"""Lets an elementwise op keep its input's order of axes in memory, such as channels last.

It runs on views with the axes in that order, and its results are permuted back.
"""

from collections.abc import Callable, Sequence
from typing import Any

from .backends import Backend
from .errors import InvalidArgumentError
from .inference import Inferred, infer
from .meta import Array, Shape, TensorMeta
from .schema import Trait
from .split import label_axes


def _is_aligned(call: Inferred) -> bool:
    """Does its split rule cut every axis, with the tensors lined up as in broadcasting?"""
    metas = [meta for meta in call.outputs + call.inputs if meta]
    labels = label_axes(call)
    first = labels[next(name for name in call.op.output_names if name in labels)]
    named = dict(zip(call.op.input_names + call.op.output_names, call.inputs + call.outputs))  # noqa: B905
    return all(meta.shape == metas[0].shape for meta in call.outputs if meta) and all(
        size == 1 or (own is not None and own == label)
        for name, meta in named.items()
        if meta
        for size, own, label in zip(meta.shape[::-1], labels[name][::-1], first[::-1])  # noqa: B905
    )


def is_elementwise(call: Inferred) -> bool:
    """Is it declared so? If not, as for a grad op that may have to sum, its split rule tells."""
    op, out = call.op, next(filter(None, call.outputs), None)
    if not (out and out.ndim > 1) or op.returns_view or op.shape_only:
        return False
    if Trait.ELEMENTWISE in op.traits:
        return True
    if not op.split or any(meta and meta.ndim > out.ndim for meta in call.inputs):
        return False
    # With sizes of 1, even matmul can look elementwise. So it must also do so with none.
    full = tuple(x and TensorMeta(range(2, 2 + out.ndim), x.dtype) for x in call.inputs)
    try:
        return _is_aligned(call) and _is_aligned(infer(op, full, call.attrs))
    except InvalidArgumentError:
        return False


def axis_order(
    shape: Shape, arrays: Sequence[Array], strides_of: Callable[..., Any]
) -> Shape | None:
    """The order of axes in memory, or None if it is row-major.

    It is taken from the first array that has this shape and is not broadcast.
    """
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    for array in arrays:
        strides = array is not None and tuple(array.shape) == shape and strides_of(array)
        if strides and all(strides[axis] for axis in axes):
            steps = [abs(each) for each in strides]
            moved = dict(zip(axes, sorted(axes, key=steps.__getitem__, reverse=True), strict=True))
            order = tuple(moved.get(axis, axis) for axis in range(len(shape)))
            return None if list(moved.values()) == axes else order
    return None


def in_order(
    order: Shape,
    permuted: Callable[[Array, Shape], Array],
    function: Callable[[list[Array]], Sequence[Array]],
    arrays: Sequence[Array],
) -> list[Array]:
    def viewed(x: Array) -> Array:
        if x is None or not x.shape:
            return x
        missing = len(order) - len(x.shape)
        return permuted(x[(None,) * missing] if missing else x, order)

    back = tuple(map(order.index, range(len(order))))
    return [x if x is None else permuted(x, back) for x in function(list(map(viewed, arrays)))]


def keeping_order(
    call: Inferred, backend: Backend, run: Callable[..., Any]
) -> Callable[[Sequence[Array]], Any]:
    """A function that runs an elementwise call in its arrays' memory order.

    That function returns None if the arrays are row-major.
    """
    op, shape = call.op, next(filter(None, call.outputs)).shape

    def results(views: list[Array]) -> list[Array]:
        return list(op.unpack(run(*views)).values())

    def attempt(arrays: Sequence[Array]) -> Any:
        order = axis_order(shape, arrays, backend.strides_of)
        return order and op.pack(in_order(order, backend.permuted, results, arrays))

    return attempt
