"""Plans one block of memory for the intermediate values of a replay.

Left to malloc, large values are given back to the system and fault in again on each call. Here a
value takes the place of a dead one, which is likely to be in the cache. Steps that touch only the
arena and constants are the same on each call, so they are recorded once and then replayed.

A kernel takes part through its `into(*inputs, out)`. That keeps no argument. Whatever it computes
from its arrays in Python must reach a launch as a new array, or it must call `needs_python`.
"""

import bisect
import contextlib
import heapq
import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from placeops.program import Program, Step
from placeops.registry import Array, TensorMeta, require_host_memory

from .tuned.runtime.memory import CACHE_LINE


class _Arena:
    def __init__(self, size: int) -> None:
        require_host_memory(size)
        block = np.empty(size + CACHE_LINE, np.uint8)
        self.memory = block[-block.ctypes.data % CACHE_LINE :]


class _Arenas(list[_Arena]):
    """The arenas not in use. All Programs share them, and they go when the last Program does."""

    def take(self, size: int) -> _Arena:
        with contextlib.suppress(IndexError):
            if (arena := self.pop()).memory.size >= size:
                return arena
            del arena
        return _Arena(size)


_shared: weakref.WeakValueDictionary[None, _Arenas] = weakref.WeakValueDictionary()


def _bytes(meta: TensorMeta) -> int:
    return -(-meta.size * meta.dtype.itemsize // CACHE_LINE) * CACHE_LINE


def _into(step: Step) -> Any:
    return getattr(step.function, "into", None)


def _lifetimes(program: Program, steps: Sequence[Step]) -> dict[int, tuple[int, int]]:
    """The first and last step of each value that no caller and no other kernel can get hold of."""
    spans: dict[int, tuple[int, int]] = {}
    bases: dict[int | None, int] = {}
    escaped = set()
    for position, step in enumerate(steps):
        read = [bases[value] for value in step.inputs if value in bases]
        spans |= {base: (spans[base][0], position) for base in read}
        made = step.outputs[0]
        if _into(step):
            if made is not None:
                bases[made], spans[made] = made, (position, position)
        elif read and _is_view(step):
            bases[made] = read[0]
        else:
            escaped.update(read)
    escaped.update(bases[value] for value in program.outputs if value in bases)
    return {value: span for value, span in spans.items() if value not in escaped}


def _is_view(step: Step) -> bool:
    return step.kernel is not None and (step.kernel.op, step.kernel.name) == (
        "reshape",
        "reference",
    )


def _offsets(program: Program, spans: dict[int, tuple[int, int]]) -> tuple[dict[int, int], int]:
    """In the order of the steps, each value takes the lowest gap that fits it."""
    offsets, size = {}, 0
    gaps = [(0, sys.maxsize)]
    alive: list[tuple[int, int, int]] = []  # a heap of (last step, start, stop)
    for value, (first, last) in spans.items():
        while alive and alive[0][0] < first:
            _free(gaps, *heapq.heappop(alive)[1:])
        at, needed = 0, _bytes(program.metas[value])
        if needed:
            k = next(k for k, (start, stop) in enumerate(gaps) if start + needed <= stop)
            at, stop = gaps[k]
            gaps[k : k + 1] = [(at + needed, stop)] if at + needed < stop else []
            heapq.heappush(alive, (last, at, at + needed))
        offsets[value], size = at, max(size, at + needed)
    return offsets, size


def _free(gaps: list[tuple[int, int]], start: int, stop: int) -> None:
    """Add a range to the sorted free list, and coalesce it with its neighbours."""
    k = bisect.bisect(gaps, (start, stop))
    if gaps[k][0] == stop:
        stop = gaps.pop(k)[1]
    if k and gaps[k - 1][1] == start:
        k -= 1
        start = gaps.pop(k)[0]
    gaps.insert(k, (start, stop))


class _Memory:
    """One Program's values in the arena that the calling thread holds."""

    def __init__(self, program: Program, spans: dict[int, tuple[int, int]]) -> None:
        self.metas, (self.offsets, self.size) = program.metas, _offsets(program, spans)
        self.idle, self.held = _shared.setdefault(None, _Arenas()), threading.local()
        self.known = weakref.WeakKeyDictionary[_Arena, dict[Any, Any]]()
        """For each arena: the array of each value, and the recording of each run of steps."""

    def acquire(self) -> None:
        arena = self.held.arena = self.idle.take(self.size)
        if arena not in self.known:
            self.known[arena] = {
                value: np.ndarray(
                    self.metas[value].shape, self.metas[value].dtype, arena.memory, at
                )
                for value, at in self.offsets.items()
            }
        self.held.known = self.known[arena]

    def release(self) -> None:
        del self.held.known
        self.idle.append(vars(self.held).pop("arena"))

    def placed(self, step: Step) -> Step:
        into, held, (value, *others) = _into(step), self.held, step.outputs
        unwanted = (None,) * len(others)

        def run(*inputs: Array) -> Any:
            into(*inputs, out := held.known[value])
            return (out, *unwanted) if unwanted else out

        return step._replace(function=run)

    def recorded(self, steps: Sequence[Step], later: set[int | None]) -> Step:
        """One step for several, of whose results those in `later` are still needed."""
        from .tuned.runtime.recording import Recording, record

        made, held, key = [step.outputs[0] for step in steps], self.held, object()
        read, own = dict.fromkeys(value for step in steps for value in step.inputs), set(made)
        inputs, outputs = tuple(x for x in read if x not in own), tuple(own & later)

        def first_run(known: dict[Any, Any], arrays: Sequence[Array]) -> tuple[Recording, Any]:
            values, launches = known | dict(zip(inputs, arrays, strict=True)), []
            for step, value in zip(steps, made, strict=True):
                operands = [values[each] for each in step.inputs]
                if _into(step):
                    launches += record(_into(step), *operands, values[value])
                else:
                    values[value] = step.function(*operands)
            results = [values[value] for value in outputs]
            return Recording.of(launches), results[0] if len(results) == 1 else results

        def run(*arrays: Array) -> Any:
            known = held.known
            if key in known:
                known[key][0].replay()
            else:
                known[key] = first_run(known, arrays)
            return known[key][1]

        return Step(run, inputs, outputs)


def _around(
    step: Step, before: Callable[[], None] | None, after: Callable[[], None] | None
) -> Step:
    def run(*inputs: Array) -> Any:
        if before:
            before()
        result = step.function(*inputs)
        if after:
            after()
        return result

    return step._replace(function=run)


def with_arena(program: Program, steps: Sequence[Step]) -> Sequence[Step]:
    """A call holds its arena from the first step to the last. One that fails drops it."""
    spans = _lifetimes(program, steps)
    if not spans:
        return steps
    memory, fixed = _Memory(program, spans), {None, *program.constants, *spans}

    def is_fixed(step: Step) -> bool:
        if not fixed.issuperset(step.inputs):
            return False
        if _is_view(step) and step.inputs[0] not in program.constants:
            fixed.add(step.outputs[0])
        return step.outputs[0] is not None and step.outputs[0] in fixed

    last_use = {value: k for k, step in enumerate(steps) for value in step.inputs}
    result, end = [], 0
    for is_same_each_time, group in itertools.groupby(steps, is_fixed):
        end += len(run := list(group))
        if is_same_each_time:
            later = {step.outputs[0] for step in run if last_use.get(step.outputs[0], 0) >= end}
            result.append(memory.recorded(run, later))
        else:
            result += [memory.placed(step) if step.outputs[0] in spans else step for step in run]
    result[0] = _around(result[0], memory.acquire, None)
    result[-1] = _around(result[-1], None, memory.release)
    return result
