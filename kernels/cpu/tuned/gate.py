"""The kernels of an activation and of its gradient, from their functions on vectors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from placeops.registry import Array, TensorMeta

from ..threads import task_count
from .jit import In, Out
from .loops import AHEAD, over_vectors, share
from .memory import filling
from .pool import Tasks
from .simd import Vector, load, prefetch, store

_COST = 8
"""An element takes about as long as streaming this many times its bytes."""


class Activation:
    def __init__(
        self, function: Callable[[Vector], Vector], slope: Callable[[Vector], Vector]
    ) -> None:
        def named(part: Any) -> Any:
            """Compiled code is linked and cached by name, so each one's parts need their own."""
            part.__qualname__ = part.__name__ = f"{function.__name__}_{part.__name__}"
            return part

        @over_vectors
        @named
        def write_values(at: int, count: int, _: None, x: In, out: Out) -> None:
            prefetch(x, at + AHEAD)
            prefetch(out, at + AHEAD)
            store(out, at, count, function(load(x, at, count)))

        @over_vectors
        @named
        def write_slopes(at: int, count: int, _: None, x: In, out_grad: In, x_grad: Out) -> None:
            prefetch(x, at + AHEAD)
            prefetch(out_grad, at + AHEAD)
            prefetch(x_grad, at + AHEAD)
            store(x_grad, at, count, load(out_grad, at, count) * slope(load(x, at, count)))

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
