"""Runs a `Schedule`. A call allocates, fills in addresses and launches; all else is done before."""

import ctypes
import functools
import math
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

_MAX_ARGUMENT_BYTES = 4096
_idle_tables: list[tuple[Any, int]] = []


def _new_table() -> tuple[Any, int]:
    """cuLaunchKernel's list of one pointer, followed by the struct that it points to."""
    table = (ctypes.c_uint64 * (1 + _MAX_ARGUMENT_BYTES // 8))()
    table[0] = ctypes.addressof(table) + 8
    return table, ctypes.addressof(table)


def _bind_launch(launch: Launch, device: int) -> Step:
    source, name, blocks, threads, buffers, scalars = launch
    function = load_kernel(source, name, device)
    fill = struct.Struct(f"{len(buffers)}P{len(scalars)}s").pack_into
    slots = [each.slot if each else None for each in buffers]

    def step(addresses: Sequence[int], stream: int) -> None:
        # The launch releases the GIL before it reads the table, so no two calls may share one.
        try:
            idle = _idle_tables.pop()
        except IndexError:
            idle = _new_table()
        table, parameters = idle
        fill(table, 8, *[0 if slot is None else addresses[slot] for slot in slots], scalars)
        driver.launchKernel(function.ptr, blocks, 1, 1, threads, 1, 1, 0, stream, parameters, 0)
        _idle_tables.append(idle)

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

        aligned = prepare(())

        def run(*inputs: Array) -> Any:
            if driver.ctxGetCurrent() != context:
                with on_device(device):
                    return run(*inputs)
            addresses = [0 if each is None else each.data.ptr for each in inputs]
            made, steps = (
                aligned
                if math.gcd(VECTOR_BYTES, *addresses) == VECTOR_BYTES
                else prepare(tuple([math.gcd(VECTOR_BYTES, each) for each in addresses]))
            )
            stream = get_current_stream().ptr
            allocate = allocator_for(stream)
            arrays = [each and allocate(*each) for each in made]
            addresses += [0 if each is None else each.data.ptr for each in arrays]
            for step in steps:
                step(addresses, stream)
            return arrays[:count] if several else arrays[0]

        return run
