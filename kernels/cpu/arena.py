"""Keeps the intermediate values of a replay in one block of memory.

Left to malloc, large values are given back to the system and fault in again on each call. Here a
value takes the place of a dead one, which is likely to be in the cache. Steps that touch only the
arena and constants are the same on each call, so they are recorded once and then replayed.

A kernel takes part through the `write` and `is_recordable` of its `StagedCall`.
"""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from placeops.program import Liveness, Program, Step
from placeops.registry import Array, OpDef, TensorMeta, require_host_memory

from .tuned.runtime.memory import CACHE_LINE

_MOST_COPIED_BYTES, _FEWEST_STEPS_FOR_COPIES = 16 * 1024, 8


class _Arena:
    def __init__(self, size: int) -> None:
        require_host_memory(size)
        block = np.empty(size + CACHE_LINE, np.uint8)
        self.memory = block[-block.ctypes.data % CACHE_LINE :]


_Frame: TypeAlias = tuple[dict[Any, Any], _Arena]
"""What one call holds: the array of each value and the recording of each run, and their arena."""
_Writes: TypeAlias = Mapping[int | None, Callable[..., None]]
"""For each step that can fill given arrays, by its first output: `write(*inputs, *outputs)`."""


class _Layout:
    """One Program's values in the arenas of its function, which has one for each call under way.

    A call's frame is a value that its steps pass along, so a call that fails drops its arena, and
    one that interrupts it, as from a signal handler, takes another.
    """

    def __init__(
        self, program: Program, writes: _Writes, offsets: Mapping[int, int], size: int
    ) -> None:
        self.metas, self.writes, self.offsets, self.size = program.metas, writes, offsets, size
        self.frame = len(program.metas)
        self.idle: list[_Arena] = program.workspace.setdefault(_Arena, [])
        self.known = weakref.WeakKeyDictionary[_Arena, dict[Any, Any]]()

    def _arena(self) -> _Arena:
        with contextlib.suppress(IndexError):
            if (arena := self.idle.pop()).memory.size >= self.size:
                return arena
            del arena
        return _Arena(self.size)

    def acquire(self) -> _Frame:
        if (arena := self._arena()) not in self.known:
            metas = self.metas
            self.known[arena] = {
                value: np.ndarray(metas[value].shape, metas[value].dtype, arena.memory, at)
                for value, at in self.offsets.items()
            }
        return self.known[arena], arena

    def release(self, frame: _Frame) -> None:
        self.idle.append(frame[1])

    def placed(self, step: Step) -> Step:
        write, wanted = self.writes[step.outputs[0]], _wanted(step)
        unwanted = [None] * (len(step.outputs) - len(wanted))

        def run(frame: _Frame, *inputs: Array) -> Any:
            write(*inputs, *(outputs := [frame[0][value] for value in wanted]))
            return outputs + unwanted if len(step.outputs) > 1 else outputs[0]

        return step._replace(function=run, inputs=(self.frame, *step.inputs))

    def recorded(self, steps: Sequence[Step], outputs: tuple[int | None, ...]) -> Step:
        """One step for several, of whose results `outputs` are still needed."""
        from .tuned.runtime.recording import Recording, record

        made, key = {value for step in steps for value in _wanted(step)}, object()
        inputs = tuple(dict.fromkeys(x for step in steps for x in step.inputs if x not in made))

        def first_run(known: dict[Any, Any], arrays: Sequence[Array]) -> tuple[Recording, Any]:
            values, launches = known | dict(zip(inputs, arrays, strict=True)), []
            for step in steps:
                operands, value = [values[each] for each in step.inputs], step.outputs[0]
                if step.staged and (write := self.writes.get(value)):
                    operands += [values[each] for each in _wanted(step)]
                    launches += record(write, operands, is_recordable=step.staged.is_recordable)
                else:
                    values[value] = step.function(*operands)
            results = [values[value] for value in outputs]
            return Recording.of(launches), results[0] if len(results) == 1 else results

        def run(frame: _Frame, *arrays: Array) -> Any:
            known = frame[0]
            if key in known:
                known[key][0].replay()
            else:
                known[key] = first_run(known, arrays)
            return known[key][1]

        return Step(run, (self.frame, *inputs), outputs)


def _wanted(step: Step) -> list[int]:
    return [value for value in step.outputs if value is not None]


def _write_of(op: OpDef, step: Step) -> Callable[..., None] | None:
    """The kernel's `write`, for the step's inputs. Those lack any that is read for its shape."""
    if not (step.staged and (write := step.staged.write)) or op.shape_only:
        return None
    return (lambda *arrays: write(*op.grouped(arrays[:-1]), arrays[-1])) if op.members else write


def _is_view(op: OpDef, step: Step) -> bool:
    """A user's kernel for such an op might also keep its input."""
    return op.returns_view and step.kernel is not None and step.kernel.builtin


def _private_values(
    steps: Sequence[Step], writes: _Writes, views: Container[Any], results: Iterable[int | None]
) -> dict[int, int]:
    """The values that no caller and no other kernel can get hold of, each with its base."""
    bases: dict[int, int] = {}
    escaped = set()
    for step in steps:
        read, made = [bases[value] for value in step.inputs if value in bases], step.outputs[0]
        if made is not None and made in writes:
            bases |= {value: value for value in _wanted(step)}
        elif made is not None and read and made in views:
            bases[made] = read[0]
        else:
            escaped.update(read)
    escaped.update(bases[value] for value in results if value in bases)
    for step in steps:  # a kernel fills all of its outputs, or allocates all
        escaped.update(() if escaped.isdisjoint(step.outputs) else _wanted(step))
    return {value: base for value, base in bases.items() if base not in escaped}


def _small_ends(program: Program, steps: Sequence[Step], views: Mapping[Any, Any]) -> list[int]:
    """The inputs and results to copy through the arena, so that their steps can be recorded.

    A copy of a few KiB takes far less time than the Python around one launch.
    """

    def base(value: int | None) -> int | None:
        while value in views:
            value = views[value]
        return value

    recordable = [x for x in steps if x.staged and x.staged.is_recordable]
    read = {base(value) for x in recordable for value in x.inputs}
    written = {value for x in recordable for value in x.outputs}
    ends = [x for x in program.inputs if x in read]
    ends += [x for x in program.outputs if x is not None and base(x) in written]
    return [x for x in dict.fromkeys(ends) if _bytes(program.metas[x]) <= _MOST_COPIED_BYTES]


def _with_copies(
    steps: Sequence[Step], inner: Mapping[Any, int], inputs: Container[int]
) -> list[Step]:
    """The steps with an `inner` value in place of some inputs and results."""

    def renamed(values: Sequence[int | None]) -> tuple[int | None, ...]:
        return tuple(inner.get(value, value) for value in values)

    return [
        *(Step(np.ndarray.copy, (x,), (inner[x],)) for x in inner if x in inputs),
        *(x._replace(inputs=renamed(x.inputs), outputs=renamed(x.outputs)) for x in steps),
        *(Step(np.ndarray.copy, (inner[x],), (x,)) for x in inner if x not in inputs),
    ]


def _copy(x: Array, out: Array) -> None:
    out[...] = x


def _bytes(meta: TensorMeta) -> int:
    return meta.size * meta.dtype.itemsize


def with_arena(program: Program, steps: Sequence[Step]) -> Sequence[Step]:
    pairs = [(each.op, step) for each, step in zip(program.instructions, steps, strict=True)]
    views = {step.outputs[0]: step.inputs[0] for op, step in pairs if _is_view(op, step)}
    writes = {step.outputs[0]: write for op, step in pairs if (write := _write_of(op, step))}
    small = _small_ends(program, steps, views) if len(steps) >= _FEWEST_STEPS_FOR_COPIES else []
    inner: dict[Any, int] = {value: k for k, value in enumerate(small, len(program.metas))}
    metas = [*program.metas, *(program.metas[value] for value in small)]
    steps = _with_copies(steps, inner, program.inputs)
    views = {inner.get(value, value): base for value, base in views.items()}
    writes = {inner.get(value, value): write for value, write in writes.items()}
    writes |= {step.outputs[0]: _copy for step in steps if step.function is np.ndarray.copy}
    if not (bases := _private_values(steps, writes, views, program.outputs)):
        return steps
    liveness = Liveness(steps, program.outputs)
    sizes = {value: _bytes(metas[value]) for value in bases.values()}
    plan = liveness.plan_arena(sizes, bases, CACHE_LINE)
    layout = _Layout(replace(program, metas=metas), writes, *plan)
    fixed = {None, *program.constants, *bases}

    def is_fixed(step: Step) -> bool:
        return step.outputs[0] in bases and fixed.issuperset(step.inputs)

    result, last = [Step(layout.acquire, (), (layout.frame,))], -1
    for is_same_each_time, group in itertools.groupby(steps, is_fixed):
        last += len(run := list(group))
        if is_same_each_time:
            later = (x for step in run for x in _wanted(step) if liveness.outlives(x, last))
            result.append(layout.recorded(run, tuple(later)))
        else:
            result += [layout.placed(step) if step.outputs[0] in sizes else step for step in run]
    return [*result, Step(layout.release, (layout.frame,), (None,))]
