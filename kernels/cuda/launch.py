"""Runs a `Schedule`. A call allocates, fills in addresses and launches; all else is done before."""

import ctypes
import functools
import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from cupy.cuda import driver, get_current_stream, runtime

from placeops.registry import Array, Context, Staged, TensorMeta

from .compiler import load_kernel
from .device import multiprocessors, on_device, primary_context
from .memory import allocator_for
from .schedule import VECTOR_BYTES, Copy, Fill, Launch, LibraryCall, Schedule

Step: TypeAlias = Callable[[Sequence[int], int], None]
"""Queues work, given the address of each of a schedule's buffers, and the stream."""


def _bind_launch(launch: Launch, device: int) -> Step:
    source, name, blocks, threads, buffers, scalars = launch
    function = load_kernel(source, name, device).ptr
    pointers = struct.Struct("".join("P" if each else "8x" for each in buffers))
    slots = [each.slot for each in buffers if each]
    if len(slots) > 1:
        pick = operator.itemgetter(*slots)
    else:  # where itemgetter would give no sequence
        pick = operator.itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))
    launch_kernel = driver.launchKernel

    def new_table() -> tuple[Callable[..., None], int]:
        """cuLaunchKernel's list of one pointer, followed by the struct that it points to."""
        table = ctypes.create_string_buffer(bytes(8 + pointers.size) + scalars)
        struct.pack_into("P", table, 0, ctypes.addressof(table) + 8)
        return functools.partial(pointers.pack_into, table, 8), ctypes.addressof(table)

    idle_tables = [new_table()]

    def step(addresses: Sequence[int], stream: int) -> None:
        # The launch releases the GIL before it reads the table, so no two calls may share one.
        try:
            table = idle_tables.pop()
        except IndexError:
            table = new_table()
        fill, parameters = table
        fill(*pick(addresses))
        launch_kernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, parameters, 0)
        idle_tables.append(table)

    return step


def bind(step: Launch | Fill | Copy | LibraryCall, device: int) -> Step:
    """Compile and load what a step needs. The device must be current."""
    if isinstance(step, Launch):
        return _bind_launch(step, device)
    if isinstance(step, Fill):
        slot, size = step.target.slot, step.target.nbytes
        return lambda addresses, stream: runtime.memsetAsync(addresses[slot], 0, size, stream)
    if isinstance(step, Copy):
        source, slot, size = step.source.slot, step.target.slot, step.target.nbytes
        return lambda addresses, stream: runtime.memcpyAsync(
            addresses[slot], addresses[source], size, runtime.memcpyDeviceToDevice, stream
        )
    return step.bind(device)


class Scheduled(Staged):
    """Decorates `kernel(schedule, *inputs, **attrs)`, which sees each input as a Buffer or None."""

    def __init__(self, kernel: Callable[..., None]) -> None:
        self.kernel, self.stage = kernel, self._stage
        self.__doc__ = kernel.__doc__

    def schedule(
        self,
        inputs: Sequence[TensorMeta | None],
        outputs: Sequence[TensorMeta | None],
        attrs: dict[str, Any],
        multiprocessors: int,
        alignments: Sequence[int] = (),
    ) -> Schedule:
        schedule = Schedule(inputs, outputs, multiprocessors, alignments)
        self.kernel(schedule, *schedule.inputs, **attrs)
        return schedule

    def _stage(
        self, ctx: Context, /, *metas: TensorMeta | None, **attrs: Any
    ) -> Callable[..., Any]:
        device, several = ctx.place.index, isinstance(ctx.outputs, tuple)
        outputs = ctx.outputs if several else (ctx.outputs,)
        context, count = primary_context(device), len(outputs)

        @functools.cache
        def prepare(alignments: tuple[int, ...]) -> tuple[list[Any], list[Step]]:
            schedule = self.schedule(metas, outputs, attrs, multiprocessors(device), alignments)
            made = [each and (each.shape, each.dtype) for each in schedule.buffers[len(metas) :]]
            with on_device(device):
                return made, [bind(step, device) for step in schedule.steps]

        aligned, current_context = prepare(()), driver.ctxGetCurrent

        # Plain loops: before Python 3.12 each comprehension costs a function call.
        def run(*inputs: Array) -> Any:
            if current_context() != context:
                with on_device(device):
                    return run(*inputs)
            addresses = []
            for array in inputs:
                addresses.append(0 if array is None else array.data.ptr)
            made, steps = aligned
            if math.gcd(*addresses) % VECTOR_BYTES:
                made, steps = prepare(tuple([math.gcd(VECTOR_BYTES, each) for each in addresses]))
            stream = get_current_stream().ptr
            allocate, arrays = allocator_for(stream), []
            for layout in made:
                array = layout and allocate(*layout)
                arrays.append(array)
                addresses.append(array.data.ptr if layout else 0)
            for step in steps:
                step(addresses, stream)
            return arrays[:count] if several else arrays[0]

        return run
