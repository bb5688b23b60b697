"""The kernels of an activation and of its gradient, from their functions on vectors."""

from __future__ import annotations

from collections.abc import Callable

from placeops.registry import StagedCall, TensorMeta

from ...threads import task_count
from ..runtime.jit import In, Out, prefixed
from ..runtime.memory import with_output
from ..runtime.thread_pool import Tasks
from ..vector.loops import PREFETCH_DISTANCE, over_vectors
from ..vector.simd import Vector, load, prefetch
from ..vector.streaming import should_stream, split_vectors, store_output

_COST = 8
"""An element takes about as long as streaming this many times its bytes."""


class Activation:
    def __init__(
        self, function: Callable[[Vector], Vector], slope: Callable[[Vector], Vector]
    ) -> None:
        named = prefixed(function.__name__)

        @over_vectors
        @named
        def write_values(at: int, count: int, _: None, x: In, out: Out, streams: bool) -> None:
            prefetch(x, at + PREFETCH_DISTANCE)
            store_output(out, at, count, function(load(x, at, count)), streams)

        @over_vectors
        @named
        def write_slopes(
            at: int, count: int, _: None, x: In, out_grad: In, x_grad: Out, streams: bool
        ) -> None:
            prefetch(x, at + PREFETCH_DISTANCE)
            prefetch(out_grad, at + PREFETCH_DISTANCE)
            result = load(out_grad, at, count) * slope(load(x, at, count))
            store_output(x_grad, at, count, result, streams)

        @named
        def forward(task: int, tasks: int, streams: bool, x: In, out: Out) -> None:
            start, stop = split_vectors(x.size, task, tasks)
            write_values(start, stop, None, x, out, streams)

        @named
        def backward(
            task: int, tasks: int, streams: bool, x: In, out_grad: In, x_grad: Out
        ) -> None:
            start, stop = split_vectors(x.size, task, tasks)
            write_slopes(start, stop, None, x, out_grad, x_grad, streams)

        self.forward, self.backward = Tasks(forward), Tasks(backward)


def elementwise(kernel: Tasks, *inputs: TensorMeta) -> StagedCall:
    x = inputs[0]
    tasks = task_count(_COST * x.size * x.dtype.itemsize)
    return with_output(
        x, kernel.bind(x.dtype, tasks, should_stream(x, len(inputs) + 1)), is_recordable=True
    )
