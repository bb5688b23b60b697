"""Runs a Program whose sizes are symbols, at any shape.

Its steps are linked once. Each run of calls that have no symbol is a Replay, which the back end
compiles as usual. The other calls get their kernels from a table, which a new shape fills with one
plan for each distinct call. A shape that keeps coming gets a Replay of the whole Program.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from placeops.registry import Array, Kernel, Place, TensorMeta, delay_fork, is_symbolic
from placeops.registry.internal import (
    HOST,
    Inferred,
    Sizes,
    host_integers,
    observe,
    own_kernels,
    printing_symbols,
    watching,
    with_originals,
)

from .constants import interned, resident
from .folding import size_only
from .ir import Instruction, Program, Values, attrs_at, substituted
from .liveness import Liveness
from .lowering import constant_places, lowered, places_of, with_reference_kernels
from .narrowing import narrowed, narrowed_constant
from .passes import extracted, views_of
from .replay import CheckedCall, Replay, Run, Step, link, operands, plan_of
from .storage import frozen
from .symbolic import Log, Variants

CALLS_BEFORE_COMPILING = 16
"""Compiling a shape costs about as much as it then saves in this many calls."""
_SHORTEST_STATIC_RUN = 4


class SymbolicReplay:
    def __init__(
        self, place: Place, workspace: dict[Hashable, Any], log: Log, program: Program
    ) -> None:
        self._place, self._workspace, self._is_used = place, workspace, False
        self._tables, self._main = tables, main = _split_off_tables(program)
        shapes = [program.metas[x].shape for x in program.inputs]
        # A symbol that was read from the device may be in no input's shape.
        self._is_open = is_symbolic([shapes, [each.attrs for each in program.instructions]])
        self._only: Replay | None = None
        self._input_count = count = len(program.inputs)
        partial, may_view = functools.partial, views_of(main, main.inputs[:count])
        self._host_steps = Variants(
            tables, with_reference_kernels, partial(_Linked, HOST, None), log
        )

        def passes(program: Program) -> Program:
            return lowered(narrowed(program, place), place, may_view)

        self._steps = Variants(main, passes, partial(_Linked, place, workspace), log)

    def at(self, sizes: Sizes) -> Run:
        """A function that runs it at these sizes. The first shape is often the only one."""
        if self._only:
            return self._only
        if not (self._is_used and self._is_open):
            replay = Replay(self.program_at(sizes), self._place, workspace=self._workspace)
            self._is_used, self._only = True, None if self._is_open else replay
            return replay
        tables = self._tables_at(sizes)
        calls, linked = itertools.count(1), self._steps.get(sizes)
        stored = (narrowed_constant(x, self._place.device) for x in tables)
        copies = [resident(x, self._place, once=False) for x in stored]
        originals = [(copies[k].array, tables[k]) for k in host_integers(tables, self._place)]

        kept: Run | None = None

        def run(inputs: Sequence[Array]) -> list[Array]:
            nonlocal kept
            count, function = next(calls), kept
            if (watching or count > CALLS_BEFORE_COMPILING) and not isinstance(function, Replay):
                program = self._specialized(sizes, tables)
                kept = function = Replay(program, self._place, workspace=self._workspace)
            if isinstance(function, Replay):
                return function(inputs)
            # Most shapes never come again, and keeping their plans makes the collector run.
            function = function or linked.at(sizes)
            kept = function if count > 1 else None
            with with_originals(originals):
                return function([*inputs, *[x.array for x in copies]])

        return run

    def program_at(self, sizes: Sizes) -> Program:
        """The Program for one shape, in which what depends on sizes alone is a constant."""
        return self._specialized(sizes, self._tables_at(sizes))

    def _tables_at(self, sizes: Sizes) -> list[Array]:
        if not self._tables.outputs:
            return []
        with observe(None):
            return list(map(frozen, self._host_steps.get(sizes).at(sizes)([])))

    def _specialized(self, sizes: Sizes, tables: Sequence[Array]) -> Program:
        program, count = substituted(self._main, sizes), self._input_count
        made = replace(program, constants=dict(zip(program.inputs[count:], tables, strict=True)))
        constants = {**program.constants, **interned(made)[0].constants}
        return replace(program, inputs=program.inputs[:count], constants=constants)


def _split_off_tables(program: Program) -> tuple[Program, Program]:
    """Cut a Program in two: what it computes from sizes alone, and the rest, with that as inputs.

    The first has ranges, masks and the like. It runs on the host, since it often needs int64.
    """
    if not program.domain.symbols:
        return Program((), {}, (), (), ()), program
    positions = size_only(program)
    parts: tuple[list[Instruction], list[Instruction]] = [], []
    for position, each in enumerate(program.instructions):
        parts[position not in positions].append(each)
    read = {*program.outputs, *(value for each in parts[1] for value in each.reads())}
    values = [x for each in parts[0] for x in each.outputs if x is not None and x in read]
    main = extracted(program, parts[1], [*program.inputs, *values], program.outputs)
    return extracted(program, parts[0], [], tuple(values)), main


class _Located(NamedTuple):
    instruction: Instruction
    call: Inferred
    place: Place
    sources: tuple[Place | None, ...]
    """Where each input is."""


class _Linked:
    """The steps of a lowered Program. Their last input is the table of one shape's kernels."""

    def __init__(
        self, place: Place, workspace: dict[Hashable, Any] | None, program: Program
    ) -> None:
        self._table = len(program.metas)
        self._numbers: dict[Hashable, int] = {}
        self._calls: list[_OpenCall] = []
        pairs = zip(program.instructions, places_of(program, place), strict=True)
        lines = [
            _Located(each, program.call_of(each), target, (*map(places.get, operands(each)),))
            for each, (target, places) in pairs
        ]

        def is_static(line: _Located) -> bool:
            return {line.place, *line.sources} <= {place, None} and not line.call.is_symbolic()

        steps, planned, end = list[Step](), list[Instruction](), -1
        liveness = Liveness(program.instructions, program.outputs)
        for has_no_symbols, group in itertools.groupby(lines, is_static):
            end += len(run := list(group))
            instructions = [line.instruction for line in run]
            if has_no_symbols and len(run) >= _SHORTEST_STATIC_RUN:
                made = (x for each in instructions for x in each.outputs)
                outputs = tuple(x for x in made if liveness.outlives(x, end))
                steps.append(_static_step(program, instructions, outputs, place, workspace))
            else:
                steps += [self._open_step(program, line) for line in run]
                planned += instructions
        used = {*program.outputs, *(x for step in steps for x in step.inputs)}
        constants = {k: x for k, x in program.constants.items() if k in used}
        places = constant_places(program, place)
        self._copies = {k: resident(x, places[k], once=False) for k, x in constants.items()}
        arrays = {value: copy.array for value, copy in self._copies.items()}
        outer = replace(
            program,
            inputs=(*program.inputs, self._table),
            instructions=tuple(planned),  # a static run names its own errors
            metas=[*program.metas, TensorMeta((), bool)],
        )
        self._run = link(outer, arrays, steps)

    def _open_step(self, program: Program, line: _Located) -> Step:
        each, call, *places = line
        key = call.signature(), *places, each.variant, each.fallback, each.kernel
        if (number := self._numbers.setdefault(key, len(self._calls))) == len(self._calls):
            self._calls.append(_OpenCall(program, line))
        after_first_run = self._calls[number].after_first_run

        def run(table: list[Any], *inputs: Array) -> Any:
            result = (function := table[number])(*inputs)
            if type(function) is CheckedCall:
                table[number] = after_first_run(function)
            return result

        return Step(run, (self._table, *operands(each)), each.outputs)

    def at(self, sizes: Sizes) -> Run:
        with delay_fork():  # a stage may compile
            table = [each.at(sizes) for each in self._calls]
        return lambda inputs: self._run([*inputs, table])


class _OpenCall:
    """A call with symbolic sizes. Its latest plan is the model for the next."""

    def __init__(self, program: Program, line: _Located) -> None:
        self._program, self._line = program, line
        call, metas = line.call, line.call.inputs + line.call.outputs
        with printing_symbols():
            texts = [x and is_symbolic(x.shape) and repr(x.shape) for x in metas]
        self._shapes = [(k, text) for k, text in enumerate(texts) if text]
        """Each symbolic shape as one expression, which a new shape evaluates once for all calls."""
        self._metas, self._has_open_attrs = metas, is_symbolic(call.attrs)
        self._latest: tuple[Any, Any] = None, None
        """The values of its sizes at the last shape, and its function there."""
        self._model: tuple[CheckedCall, Sequence[Kernel]] | None = None

    def at(self, sizes: Sizes) -> Any:
        call, (known, function) = self._line.call, self._latest
        attrs = attrs_at(call.op, call.attrs, sizes.of) if self._has_open_attrs else call.attrs
        if (key := ([sizes[text] for _, text in self._shapes], attrs)) != known:
            metas: list[Any] = list(self._metas)
            for (k, _), shape in zip(self._shapes, key[0], strict=True):
                metas[k] = TensorMeta(shape, metas[k].dtype)
            inputs, outputs = metas[: len(call.inputs)], metas[len(call.inputs) :]
            call, model = Inferred(call.op, call.dtype, (*inputs,), attrs, (*outputs,)), self._model
            function = (model and model[0].restaged(call, model[1])) or self._planned(call)
            self._latest = key, function
        return function

    def _planned(self, call: Inferred) -> CheckedCall:
        each, _, place, sources = self._line
        return CheckedCall(plan_of(self._program, each, call, place, sources))

    def after_first_run(self, checked: CheckedCall) -> Callable[..., Any]:
        if (function := checked.bare()) is not checked:
            kernel, each = checked.plan.kernel, self._line.instruction
            ranked = (
                ()
                if each.kernel or each.variant
                else own_kernels(each.op, kernel.device, kernel.dtype)
            )
            self._model = checked, [*itertools.takewhile(lambda x: x is not kernel, ranked)]
            key, latest = self._latest
            if latest is checked:  # or a call whose sizes stay would be checked at every shape
                self._latest = key, function
        return function


def _static_step(
    program: Program,
    instructions: Sequence[Instruction],
    outputs: Values,
    place: Place,
    workspace: dict[Hashable, Any] | None,
) -> Step:
    inside = {*program.constants, *(x for each in instructions for x in each.outputs)}
    inputs = tuple(
        dict.fromkeys(x for each in instructions for x in each.reads() if x not in inside)
    )
    part = extracted(program, instructions, inputs, outputs)
    replay = Replay(part, place, workspace=workspace, is_lowered=True)
    if len(outputs) == 1:
        return Step(lambda *arrays: replay(arrays)[0], inputs, outputs)
    return Step(lambda *arrays: replay(arrays), inputs, outputs)
