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

from ..schedule import VECTOR_BYTES, Launch, LibraryCall, Memcpy, Memset, Schedule
from . import libcuda
from .compiler import load_kernel
from .device import has_fast_float64, multiprocessors, on_device, primary_context
from .foreign_arrays import foreign_arrays, wait_for_writes
from .memory import allocator_for, eager_allocator, record_reads

BoundStep: TypeAlias = Callable[[Sequence[int], int], None]
"""Queues work, given the address of each of a schedule's buffers, and the stream."""
InputMeta: TypeAlias = TensorMeta | tuple[TensorMeta, ...] | None


def _bind_launch(launch: Launch, device: int) -> BoundStep:
    source, name, blocks, threads, buffers, scalars = launch
    function = load_kernel(source, name, device).ptr
    pointers = struct.Struct("".join("P" if each else "8x" for each in buffers))
    slots = [each.slot for each in buffers if each]
    pick: Callable[[Sequence[int]], Sequence[int]]
    if len(slots) > 1:
        pick = operator.itemgetter(*slots)
    else:  # where itemgetter would give no sequence
        pick = lambda addresses: [addresses[slot] for slot in slots]  # noqa: E731
    launch_kernel = driver.launchKernel

    def new_table() -> tuple[Callable[..., None], int]:
        """Allocates cuLaunchKernel's list of one pointer, followed by the struct it points to."""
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


def bind(step: Launch | Memset | Memcpy | LibraryCall, device: int) -> BoundStep:
    """Compile and load what a step needs. The device must be current.

    Loading a kernel or creating a library's handle allocates, which a strict capture would refuse.
    """
    if isinstance(step, Launch):
        with libcuda.relaxed_capture_mode():
            return _bind_launch(step, device)
    if isinstance(step, Memset):
        slot, size = step.target.slot, step.target.nbytes
        return lambda addresses, stream: runtime.memsetAsync(addresses[slot], 0, size, stream)
    if isinstance(step, Memcpy):
        source, slot, size = step.source.slot, step.target.slot, step.target.nbytes
        return lambda addresses, stream: runtime.memcpyAsync(
            addresses[slot], addresses[source], size, runtime.memcpyDeviceToDevice, stream
        )
    with libcuda.relaxed_capture_mode():
        return step.bind(device)


class Scheduled(Staged):
    """Decorates `kernel(schedule, *inputs, **attrs)`, which sees each input as a Buffer or None.

    A variadic input is a tuple of Buffers. The schedule, and `alignments`, list them one by one.
    """

    def __init__(self, kernel: Callable[..., None]) -> None:
        self.kernel, self.stage = kernel, self._stage
        self.__doc__ = kernel.__doc__

    def schedule(
        self,
        inputs: Sequence[InputMeta],
        outputs: Sequence[TensorMeta | None],
        attrs: dict[str, Any],
        multiprocessors: int,
        alignments: Sequence[int] = (),
        has_fast_float64: bool = False,
    ) -> Schedule:
        schedule = Schedule(_flat(inputs), outputs, multiprocessors, alignments, has_fast_float64)
        buffers = iter(schedule.inputs)
        grouped = [
            tuple(next(buffers) for _ in each) if isinstance(each, tuple) else next(buffers)
            for each in inputs
        ]
        self.kernel(schedule, *grouped, **attrs)
        return schedule

    def schedule_on(self, device: int, *call: Any, alignments: Sequence[int] = ()) -> Schedule:
        """`schedule` of some inputs, outputs and attributes, for one of this machine's GPUs."""
        inputs, outputs, attrs = call
        count, is_wide = multiprocessors(device), has_fast_float64(device)
        return self.schedule(inputs, outputs, attrs, count, alignments, is_wide)

    def _stage(self, ctx: Context, /, *metas: InputMeta, **attrs: Any) -> Callable[..., Any]:
        return self.prepared(ctx.place.index, metas, ctx.outputs, attrs)

    def prepared(
        self, device: int, metas: Sequence[InputMeta], results: Any, attrs: dict[str, Any]
    ) -> Callable[..., Any]:
        """The function of a call's inputs. It gives a tuple if `results` is one."""
        several = isinstance(results, tuple)
        outputs = results if several else (results,)

        @functools.cache
        def prepare(alignments: tuple[int, ...]) -> Callable[..., Any]:
            schedule = self.schedule_on(device, metas, outputs, attrs, alignments=alignments)
            with on_device(device):
                steps = [bind(step, device) for step in schedule.steps]

            def switch_device(*inputs: Array) -> Any:
                with on_device(device):
                    return run(*inputs)

            def realign(*inputs: Array) -> Any:
                pairs = zip(inputs, schedule.inputs, strict=True)
                addresses = [array.data.ptr if is_read else 0 for array, is_read in pairs]
                return prepare(tuple([math.gcd(VECTOR_BYTES, at) for at in addresses]))(*inputs)

            names = {
                "context": primary_context(device),
                "current_context": driver.ctxGetCurrent,
                "get_current_stream": get_current_stream,
                "allocator_for": allocator_for,
                "eager_allocator": eager_allocator,
                "foreign_arrays": foreign_arrays,
                "wait_for_writes": wait_for_writes,
                "record_reads": record_reads,
                "switch_device": switch_device,
                "realign": realign,
            }
            run = _unrolled(schedule, steps, several, names)
            return run

        call = prepare((VECTOR_BYTES,) * len(_flat(metas)))
        if any(isinstance(each, tuple) for each in metas):
            return lambda *inputs: call(*_flat(inputs))
        return call


def _flat(inputs: Sequence[Any]) -> list[Any]:
    return [x for each in inputs for x in (each if isinstance(each, tuple) else (each,))]


_RUN = """
def run({inputs}):
    if current_context() != context:
        return switch_device({inputs})
    {read_addresses}
    if {is_misaligned}:
        return realign({inputs})
    stream = get_current_stream().ptr
    if foreign_arrays:
        wait_for_writes([{given}], stream)
    allocate = allocator_for(stream)
    {allocate}
    addresses = {addresses}
    for step in steps:
        step(addresses, stream)
    if foreign_arrays or allocate is not eager_allocator:
        record_reads([{given}], stream)
    return {results}
"""


def _unrolled(
    schedule: Schedule, steps: list[BoundStep], several: bool, names: dict[str, Any]
) -> Callable[..., Any]:
    """Generates a call's Python code, unrolled over its buffers. Loops would double its time."""
    count = len(schedule.inputs)
    given = [each for each in schedule.inputs if each]
    made = [each for each in schedule.buffers[count:] if each]
    results = [f"x{each.slot}" if each else "None" for each in schedule.outputs]
    text = _RUN.format(
        inputs=", ".join(f"x{slot}" for slot in range(count)),
        given=", ".join(f"x{each.slot}" for each in given),
        read_addresses="; ".join(f"p{x.slot} = x{x.slot}.data.ptr" for x in given),
        is_misaligned=" or ".join(f"p{x.slot} & {x.alignment - 1}" for x in given) or "False",
        allocate="; ".join(
            f"x{i} = allocate(shape{i}, dtype{i}); p{i} = x{i}.data.ptr"
            for i in (x.slot for x in made)
        ),
        addresses="".join(f"p{x.slot}, " if x else "0, " for x in schedule.buffers),
        results=f"({', '.join(results)},)" if several else results[0],
    )
    scope: dict[str, Any] = {**names, "steps": steps}
    for each in made:
        scope |= {f"shape{each.slot}": each.shape, f"dtype{each.slot}": each.dtype}
    exec(compile(text, "<placeops GPU call>", "exec"), scope)
    run: Callable[..., Any] = scope["run"]
    return run
