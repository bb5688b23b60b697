"""Replays each segment of a Program as one launch of a CUDA graph.

A graph holds bare addresses, and nothing is copied into or out of it. So it serves one tuple of
input and output addresses. In a loop, the memory pool soon hands out the same ones again.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

from cupy.cuda import Stream, driver, get_current_stream, runtime

from placeops.program import Liveness, Program, Step
from placeops.registry import Array, delay_fork

from ..runtime import libcuda
from ..runtime.availability import is_forked_child
from ..runtime.device import on_device, primary_context
from ..runtime.foreign_arrays import foreign_arrays, wait_for_writes
from ..runtime.launch import bind
from ..runtime.memory import allocator_for, eager_allocator, record_reads
from ..schedule import VECTOR_BYTES
from .arena import Arena, Arenas, put
from .segments import Segment, split

MAX_GRAPHS = 16
"""A segment remembers this many tuples of addresses on a stream: those most recently used."""


def compile_program(program: Program, steps: Sequence[Step]) -> list[Step]:
    with delay_fork():
        parts = list(split(program, steps))
        # All segments ask for the most that any needs, so that the arena grows at most once.
        size = max((x.arena_bytes for x in parts if isinstance(x, Segment)), default=0)

        def graphed(segment: Segment) -> Step:
            arenas = program.workspace.setdefault((Arenas, segment.device), Arenas(segment.device))
            return Step(GraphedSegment(segment, arenas, size), segment.inputs, segment.outputs)

        return [graphed(each) if isinstance(each, Segment) else each for each in parts]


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


class GraphedSegment:
    """Runs a segment. It is the function of the Step that replaces the segment's steps."""

    def __init__(self, segment: Segment, arenas: Arenas, arena_bytes: int) -> None:
        self.segment, self._context = segment, primary_context(segment.device)
        self.arenas, self._arena_bytes = arenas, arena_bytes
        self._allocated = [(meta.shape, meta.dtype) for meta in segment.allocated]
        self._has_views = len(segment.results) > len(segment.allocated)
        with on_device(segment.device):
            self._launches = [
                [bind(step, segment.device) for step in schedule.steps]
                for schedule in segment.schedules
            ]
        self._dead = Liveness(segment.steps, segment.outputs).dead()

    def __call__(self, *inputs: Array) -> Any:
        segment = self.segment
        if driver.ctxGetCurrent() != self._context:
            with on_device(segment.device):
                return self(*inputs)
        stream = get_current_stream().ptr
        if foreign_arrays:
            wait_for_writes(inputs, stream)
        allocate, arenas = allocator_for(stream), self.arenas
        if allocate is not eager_allocator:
            # The caller is capturing, and its graph could later run beside ours in the same arena.
            return self._step_by_step(inputs)
        made = [allocate(shape, dtype) for shape, dtype in self._allocated]
        addresses = tuple([each.data.ptr for each in (*inputs[: segment.variable_count], *made)])
        is_queued = False
        with arenas.lock:
            if not arenas.is_launching:
                try:
                    arenas.is_launching = True
                    is_queued = self._launch(inputs, made, addresses, stream)
                finally:
                    arenas.is_launching = False
        if not is_queued:
            del made
            return self._step_by_step(inputs)
        if foreign_arrays:
            record_reads(inputs, stream)
        if self._has_views:
            arrays = (*inputs, *made)
            made = [arrays[k] if x is None else arrays[k].reshape(x) for k, x in segment.results]
        return made[0] if len(made) == 1 else made

    def _launch(
        self, inputs: Sequence[Array], made: list[Array], addresses: tuple[int, ...], stream: int
    ) -> bool:
        """Queues the segment, unless an input is misaligned: each op has other kernels for that."""
        arena = self.arenas.on(stream, self._arena_bytes)
        graphs = arena.graphs.get(self)
        if graphs and (graph := graphs.get(addresses)):
            graphs.move_to_end(addresses)
            runtime.graphLaunch(graph.executable, stream)
        elif any(each.data.ptr % VECTOR_BYTES for each in inputs):
            return False
        else:
            self._launch_uncached(arena, (*inputs, *made), addresses, stream)
        return True

    def _launch_uncached(
        self, arena: Arena, arrays: Sequence[Array], addresses: tuple[int, ...], stream: int
    ) -> None:
        """Launches the kernels one by one, or builds a graph if the addresses were seen before."""
        segment, graphs = self.segment, arena.graphs.setdefault(self, OrderedDict())
        bases = [0, *(each.data.ptr for each in (arena.memory, *arrays))]

        def queue(stream: int) -> None:
            for launches, locations in zip(self._launches, segment.locations, strict=True):
                buffers = [bases[base] + offset for base, offset in locations]
                for launch in launches:
                    launch(buffers, stream)

        graph = CudaGraph(queue, segment.device) if addresses in graphs else None
        put(graphs, addresses, graph, MAX_GRAPHS)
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
