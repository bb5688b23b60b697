"""Replays each segment of a Program as one launch of a CUDA graph.

A graph holds bare addresses, and nothing is copied into or out of it. So it serves one tuple of
input and output addresses. In a loop, the memory pool soon hands out the same ones again.
"""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from cupy.cuda import Stream, driver, get_current_stream, runtime

from placeops.program import Program, Step
from placeops.registry import Array, as_dtype, delay_fork

from ..runtime import libcuda
from ..runtime.availability import is_forked_child
from ..runtime.device import on_device, primary_context, stream_key
from ..runtime.foreign_arrays import foreign_arrays
from ..runtime.launch import bind
from ..runtime.memory import allocator_for, eager_allocator, record_reads
from ..schedule import VECTOR_BYTES
from .segments import Segment, split

MAX_GRAPHS = 16
"""An arena remembers this many tuples of addresses, and drops the least recently used."""
MAX_ARENAS = 8
"""A segment keeps an arena for this many streams, and drops the least recently used."""


def compile_program(program: Program, steps: Sequence[Step]) -> list[Step]:
    with delay_fork():
        return [
            Step(GraphedSegment(each), each.inputs, each.outputs)
            if isinstance(each, Segment)
            else each
            for each in split(program, steps)
        ]


class CudaGraph:
    """Captures what `queue(stream)` queues, to be launched on any stream of the current device."""

    def __init__(self, queue: Callable[[int], None], device: int) -> None:
        # The caller's stream may be the legacy one, or have other threads' work coming to it.
        # A private, non-blocking stream in the relaxed mode leaves those threads free to go on.
        stream = Stream(non_blocking=True)
        runtime.streamBeginCapture(stream.ptr, runtime.streamCaptureModeRelaxed)
        try:
            queue(stream.ptr)
        except BaseException:
            runtime.graphDestroy(runtime.streamEndCapture(stream.ptr))
            raise
        graph = runtime.streamEndCapture(stream.ptr)
        try:
            self.executable: int = runtime.graphInstantiate(graph)
        finally:
            runtime.graphDestroy(graph)
        weakref.finalize(self, _destroy, self.executable, device).atexit = False


def _destroy(executable: int, device: int) -> None:
    """Destroys a graph. CUDA lets its queued launches finish.

    The garbage collector may call this in the midst of a capture.
    """
    if not is_forked_child():
        with on_device(device), libcuda.relaxed_capture_mode():
            runtime.graphExecDestroy(executable)


class Arena(NamedTuple):
    """A segment's memory and graphs on one stream, whose calls run in order and can share them."""

    memory: Array
    graphs: OrderedDict[tuple[int, ...], CudaGraph | None]
    """The graph for each tuple of addresses. It is None for one that has been seen only once."""


class GraphedSegment:
    """Runs a segment. It is the function of the Step that replaces the segment's steps."""

    def __init__(self, segment: Segment) -> None:
        self.segment, self._context = segment, primary_context(segment.device)
        self.arenas: OrderedDict[Hashable, Arena] = OrderedDict()
        # Threads on one stream share an arena, so their launches must not interleave.
        self._lock = threading.Lock()
        self._allocated = [(meta.shape, meta.dtype) for meta in segment.allocated]
        self._has_views = len(segment.results) > len(segment.allocated)
        with on_device(segment.device):
            self._launches = [
                [bind(step, segment.device) for step in schedule.steps]
                for schedule in segment.schedules
            ]
        last_read = {x: k for k, step in enumerate(segment.steps) for x in step.inputs}
        self._dead = [
            {x for x in step.inputs if x is not None and last_read[x] == k} - {*segment.outputs}
            for k, step in enumerate(segment.steps)
        ]

    def __call__(self, *inputs: Array) -> Any:
        segment = self.segment
        if driver.ctxGetCurrent() != self._context:
            with on_device(segment.device):
                return self(*inputs)
        stream = get_current_stream().ptr
        allocate = allocator_for(stream)
        if allocate is not eager_allocator:
            # The caller is capturing, and its graph could later run beside ours in the same arena.
            return self._step_by_step(inputs)
        made = [allocate(shape, dtype) for shape, dtype in self._allocated]
        addresses = tuple([each.data.ptr for each in (*inputs[: segment.variable_count], *made)])
        key = stream_key(stream)
        with self._lock:
            arena = self.arenas.get(key)
            if arena and (graph := arena.graphs.get(addresses)):
                self.arenas.move_to_end(key)
                arena.graphs.move_to_end(addresses)
                runtime.graphLaunch(graph.executable, stream)
            elif any(each.data.ptr % VECTOR_BYTES for each in inputs):
                del made  # each op has other kernels for such inputs
                return self._step_by_step(inputs)
            else:
                self._launch_uncached((*inputs, *made), addresses, stream)
        if foreign_arrays:
            record_reads(inputs, stream)
        if self._has_views:
            arrays = (*inputs, *made)
            made = [arrays[k] if x is None else arrays[k].reshape(x) for k, x in segment.results]
        return made[0] if len(made) == 1 else made

    def _launch_uncached(
        self, arrays: Sequence[Array], addresses: tuple[int, ...], stream: int
    ) -> None:
        """Launches the kernels one by one, or builds a graph if the addresses were seen before."""
        segment, key = self.segment, stream_key(stream)
        arena = self.arenas.get(key) or Arena(
            eager_allocator((segment.arena_bytes,), as_dtype("uint8")), OrderedDict()
        )
        _put(self.arenas, key, arena, MAX_ARENAS)
        bases = [0, *(each.data.ptr for each in (arena.memory, *arrays))]

        def queue(stream: int) -> None:
            for launches, locations in zip(self._launches, segment.locations, strict=True):
                buffers = [bases[base] + offset for base, offset in locations]
                for launch in launches:
                    launch(buffers, stream)

        graph = CudaGraph(queue, segment.device) if addresses in arena.graphs else None
        _put(arena.graphs, addresses, graph, MAX_GRAPHS)
        if graph:
            runtime.graphLaunch(graph.executable, stream)
        else:
            queue(stream)

    def _step_by_step(self, inputs: Sequence[Array]) -> Any:
        segment = self.segment
        values: dict[int | None, Array] = dict(zip(segment.inputs, inputs, strict=True))
        for step, dead in zip(segment.steps, self._dead, strict=True):
            made = step.function(*(None if x is None else values[x] for x in step.inputs))
            values.update(zip(step.outputs, made if len(step.outputs) > 1 else [made], strict=True))
            for value in dead:
                del values[value]
        results = [values[value] for value in segment.outputs]
        return results[0] if len(results) == 1 else results


def _put(cache: OrderedDict[Any, Any], key: Hashable, entry: Any, capacity: int) -> None:
    cache[key] = entry
    cache.move_to_end(key)
    if len(cache) > capacity:
        cache.popitem(last=False)
