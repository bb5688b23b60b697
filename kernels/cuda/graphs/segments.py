"""Cuts a Program into the runs of steps that one CUDA graph can hold, and places their buffers."""

import itertools
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

from placeops.program import Instruction, Liveness, Program, Step
from placeops.registry import Shape, TensorMeta

from ..primitives import KERNELS
from ..runtime.launch import Scheduled
from ..schedule import Schedule
from .arena import ALIGNMENT

_FEWEST_LAUNCHES = 2
"""A graph of one launch would cost the host more than that launch."""
_NULL, _ARENA, _ARRAYS = 0, 1, 2


class Node(NamedTuple):
    step: Step
    schedule: Schedule | None
    """It is None for a view, which queues nothing."""


class Segment:
    """A run of steps in which the host never waits.

    A value that is needed afterwards gets an array of its own. The others, and all scratch, lie in
    the arena. A call's base addresses are 0, the arena's, and those of `inputs` and `allocated`.
    """

    def __init__(self, program: Program, nodes: Sequence[Node], needed: Container[int]) -> None:
        self.steps = [node.step for node in nodes]
        assert self.steps[0].place is not None
        self.device = self.steps[0].place.index
        made = dict.fromkeys(x for step in self.steps for x in step.outputs if x is not None)
        read = {x for step in self.steps for x in step.inputs if x is not None and x not in made}
        self.inputs = tuple(sorted(read, key=lambda x: (x in program.constants, x)))
        self.variable_count = len(read - program.constants.keys())
        """The inputs after these are constants, which never move."""
        self.outputs = tuple(x for x in made if x in needed)
        self._bases: dict[Any, Any] = {}
        for step, schedule in nodes:
            if schedule is None:
                self._bases[step.outputs[0]] = self._base(step.inputs[0])

        self.allocated: list[TensorMeta] = []
        self.results: list[tuple[int, Shape | None]] = []
        """Each output's array, among `inputs` and `allocated`, and its shape if it is a view."""
        arrays: dict[int | None, int] = {value: k for k, value in enumerate(self.inputs)}
        for value in self.outputs:
            base, meta = self._base(value), program.metas[value]
            is_view = base in arrays
            if not is_view:
                arrays[base] = len(arrays)
                self.allocated.append(meta)
            self.results.append((arrays[base], meta.shape if is_view else None))

        self.schedules = [schedule for _, schedule in nodes if schedule]
        self.locations, self.arena_bytes = self._place_buffers(nodes, arrays)
        """Each buffer of each schedule is located by the index of a base address, and an offset."""

    def _base(self, value: int | None) -> Any:
        return self._bases.get(value, value)

    def _place_buffers(
        self, nodes: Sequence[Node], arrays: dict[int | None, int]
    ) -> tuple[list[list[tuple[int, int]]], int]:
        where = {None: (_NULL, 0)} | {value: (_ARRAYS + k, 0) for value, k in arrays.items()}
        numbers = itertools.count(-1, -1)  # for scratch, since no value has a negative number
        steps, rows, sizes = [], [], dict[int, int]()
        for step, schedule in nodes:
            if schedule:
                count = len(schedule.buffers) - len(step.inputs) - len(step.outputs)
                step = step._replace(outputs=(*step.outputs, *itertools.islice(numbers, count)))
                rows.append([self._base(value) for value in (*step.inputs, *step.outputs)])
                pairs = zip(rows[-1], schedule.buffers, strict=True)
                sizes |= {value: x.nbytes for value, x in pairs if x and value not in where}
            steps.append(step)
        offsets, size = Liveness(steps).plan_arena(sizes, self._bases, ALIGNMENT)
        where |= {value: (_ARENA, at) for value, at in offsets.items()}
        return [[where[value] for value in row] for row in rows], size


def split(program: Program, steps: Sequence[Step]) -> Iterator[Step | Segment]:
    """Yields the steps in order, with each longest run that a graph can hold as one Segment."""
    liveness = Liveness(steps, program.outputs)
    nodes = [_node(program, *pair) for pair in zip(program.instructions, steps, strict=True)]
    end = 0
    for _, group in itertools.groupby(nodes, key=lambda node: node is None):
        members = list(group)
        start, end = end, end + len(members)
        run = [node for node in members if node]
        if sum(len(node.schedule.steps) for node in run if node.schedule) < _FEWEST_LAUNCHES:
            yield from steps[start:end]
        else:
            made = (x for node in run for x in node.step.outputs if x is not None)
            yield Segment(program, run, {x for x in made if liveness.outlives(x, end - 1)})


def _node(program: Program, instruction: Instruction, step: Step) -> Node | None:
    """Returns None for a step that no graph can hold: one that waits, or a user's kernel."""
    if step.kernel is None or step.place is None:
        return None
    kernel = step.kernel.load()
    if kernel is KERNELS.reshape:
        return Node(step, None)
    if not isinstance(kernel, Scheduled):
        return None
    call = program.call_of(instruction)
    inputs = call.op.grouped(call.inputs)
    schedule = kernel.schedule_on(step.place.index, inputs, call.outputs, dict(call.attrs))
    return None if schedule.waits else Node(step, schedule)
