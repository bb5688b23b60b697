"""Cuts a Program into the runs of steps that one CUDA graph can hold, and places their buffers."""

import itertools
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from placeops.program import Instruction, Program, Step
from placeops.registry import Shape, TensorMeta

from ..primitives import KERNELS
from ..runtime.device import multiprocessors
from ..runtime.launch import Scheduled
from ..schedule import Schedule
from .arena import Lifetime, plan_arena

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
        self._owners: dict[int | None, int | None] = {}
        for step, schedule in nodes:
            if schedule is None:
                self._owners[step.outputs[0]] = self._owner(step.inputs[0])

        self.allocated: list[TensorMeta] = []
        self.results: list[tuple[int, Shape | None]] = []
        """Each output's array, among `inputs` and `allocated`, and its shape if it is a view."""
        arrays: dict[int | None, int] = {value: k for k, value in enumerate(self.inputs)}
        for value in self.outputs:
            owner, meta = self._owner(value), program.metas[value]
            is_view = owner in arrays
            if not is_view:
                arrays[owner] = len(arrays)
                self.allocated.append(meta)
            self.results.append((arrays[owner], meta.shape if is_view else None))

        self.schedules = [schedule for _, schedule in nodes if schedule]
        self.locations, self.arena_bytes = self._place_buffers(nodes, arrays)
        """Each buffer of each schedule is located by the index of a base address, and an offset."""

    def _owner(self, value: int | None) -> int | None:
        return self._owners.get(value, value)

    def _place_buffers(
        self, nodes: Sequence[Node], arrays: dict[int | None, int]
    ) -> tuple[list[list[tuple[int, int]]], int]:
        bases = {None: _NULL} | {value: _ARRAYS + k for value, k in arrays.items()}
        scratch_names = itertools.count(-1, -1)  # no value has a negative number
        lifetimes: dict[int | None, Lifetime] = {}
        rows: list[list[int | None]] = []
        for now, (step, schedule) in enumerate(nodes):
            if schedule is None:
                continue
            names = [self._owner(value) for value in (*step.inputs, *step.outputs)]
            names += itertools.islice(scratch_names, len(schedule.buffers) - len(names))
            for name, buffer in zip(names, schedule.buffers, strict=True):
                if buffer and name not in bases:
                    first = lifetimes[name].first if name in lifetimes else now
                    lifetimes[name] = Lifetime(buffer.nbytes, first, now)
            rows.append(names)
        offsets, size = plan_arena(list(lifetimes.values()))
        where = {name: (base, 0) for name, base in bases.items()}
        where |= {name: (_ARENA, at) for name, at in zip(lifetimes, offsets, strict=True)}
        return [[where[name] for name in names] for names in rows], size


def split(program: Program, steps: Sequence[Step]) -> Iterator[Step | Segment]:
    """Yields the steps in order, with each longest run that a graph can hold as one Segment."""
    last_read = {value: k for k, step in enumerate(steps) for value in step.inputs}
    last_read |= dict.fromkeys(program.outputs, len(steps))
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
            yield Segment(program, run, {x for x in made if last_read.get(x, 0) >= end})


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
    inputs, count = call.op.grouped(call.inputs), multiprocessors(step.place.index)
    schedule = kernel.schedule(inputs, call.outputs, dict(call.attrs), count)
    waits = any(getattr(each, "waits", False) for each in schedule.steps)
    return None if waits else Node(step, schedule)
