"""Kernels for out = x F(x), where F(-x) = 1 - F(x).

With a = |x|, out = max(x, 0) - a F(-a). Only the small tail F(-a) is computed, so nothing cancels,
and the result keeps its relative accuracy for negative x.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from placeops.opdefs.gatekit import SATURATED
from placeops.registry import Array, TensorMeta

from ..threads import task_count
from .jit import In, Out, inlined
from .loops import AHEAD, over_vectors, share
from .memory import filling
from .pool import Tasks
from .simd import Vector, constant, load, maximum, minimum, prefetch, store, where
from .special import exp

_FAR = constant(SATURATED, SATURATED)
_COST = 8
"""An element takes about as long as streaming this many times its bytes."""


@inlined
def logistic_tail(w: Vector) -> tuple[Vector, Vector]:
    """sigmoid(-w) and sigmoid'(w), for w >= 0."""
    power = exp(-w)
    upper = 1 / (1 + power)
    return power * upper, power * upper * upper


class Gate:
    """The kernels for one F. `function(a)` gives F(-a) and F'(a), which are 0 at `end(a)`."""

    def __init__(
        self, function: Callable[[Vector], tuple[Vector, Vector]], end: Any = _FAR
    ) -> None:
        tail = inlined(function)

        def named(part: Any) -> Any:
            """Compiled code is linked and cached by name, so each gate's parts need their own."""
            part.__qualname__ = part.__name__ = f"{function.__name__}_{part.__name__}"
            return part

        @over_vectors
        @named
        def write_values(at: int, count: int, _: None, x: In, out: Out) -> None:
            prefetch(x, at + AHEAD)
            prefetch(out, at + AHEAD)
            values = load(x, at, count)
            a = minimum(abs(values), end(values))
            store(out, at, count, maximum(values, 0) - a * tail(a)[0])

        @over_vectors
        @named
        def write_slopes(at: int, count: int, _: None, x: In, out_grad: In, x_grad: Out) -> None:
            prefetch(x, at + AHEAD)
            prefetch(out_grad, at + AHEAD)
            prefetch(x_grad, at + AHEAD)
            values = load(x, at, count)
            a = minimum(abs(values), end(values))
            lower, density = tail(a)
            slope = lower - a * density
            store(
                x_grad, at, count, load(out_grad, at, count) * where(values < 0, slope, 1 - slope)
            )

        @named
        def forward(task: int, tasks: int, x: In, out: Out) -> None:
            start, stop = share(x.size, task, tasks)
            write_values(start, stop, None, x, out)

        @named
        def backward(task: int, tasks: int, x: In, out_grad: In, x_grad: Out) -> None:
            start, stop = share(x.size, task, tasks)
            write_slopes(start, stop, None, x, out_grad, x_grad)

        self.forward, self.backward = Tasks(forward), Tasks(backward)


def elementwise(kernel: Tasks, x: TensorMeta) -> Callable[..., Array]:
    tasks = task_count(_COST * x.size * x.dtype.itemsize)
    return filling(x, kernel.bind(x.dtype, tasks))
