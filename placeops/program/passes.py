"""Functions from Program to Program."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from .ir import Instruction, Program, Values
from .tensor import Tensor
from .tracer import Tracer, trace

Rewrite = Callable[[Tracer, Instruction, list[Any]], Sequence[Any] | None]


def rewritten(program: Program, rewrite: Rewrite) -> Program:
    """Trace a Program again. Where `rewrite` returns tensors, they replace the instruction."""

    def outputs(tracer: Tracer, inputs: list[Tensor]) -> list[Any]:
        tensors = tracer.evaluate(program, inputs, lambda *call: rewrite(tracer, *call))
        return [tensors[value] for value in program.outputs]

    return trace(outputs, [program.metas[value] for value in program.inputs])


def extracted(
    program: Program, instructions: Sequence[Instruction], inputs: Sequence[int], outputs: Values
) -> Program:
    """Some of a Program's instructions as a Program of their own, with its values numbered anew."""
    numbers: dict[int, int] = {}

    def numbered(values: Iterable[int | None]) -> Any:
        return tuple(x if x is None else numbers.setdefault(x, len(numbers)) for x in values)

    arguments = numbered(inputs)
    calls = tuple(
        each._replace(inputs=numbered(each.inputs), outputs=numbered(each.outputs))
        for each in instructions
    )
    results = numbered(outputs)
    constants = {
        new: program.constants[old] for old, new in numbers.items() if old in program.constants
    }
    metas = [program.metas[old] for old in numbers]
    return Program(arguments, constants, calls, results, metas, domain=program.domain)


def with_defaults(program: Program, **options: Any) -> Program:
    """Set these fields, such as options of `run_op`, on each instruction that has none."""
    if not any(options.values()):
        return program
    instructions = tuple(
        each._replace(**{name: x for name, x in options.items() if getattr(each, name) is None})
        for each in program.instructions
    )
    return replace(program, instructions=instructions)


def with_sources(program: Program) -> Program:
    """Make each instruction that has no source its own source, so that errors can name it."""
    instructions = tuple(each._replace(source=each.source or each) for each in program.instructions)
    return replace(program, instructions=instructions)


def owners_of_outputs(program: Program) -> list[int | None]:
    """Return the value that owns each result's memory: the base of a view, or the result."""
    owners: dict[int | None, int | None] = {}
    for each in program.instructions:
        if each.op.returns_view:
            owners |= dict.fromkeys(each.outputs, owners.get(each.inputs[0], each.inputs[0]))
    return [value if value is None else owners.get(value, value) for value in program.outputs]


def views_of(program: Program, values: Iterable[int]) -> list[bool]:
    """For each result, whether it is one of these values or a view of one."""
    return list(map(set(values).__contains__, owners_of_outputs(program)))


def with_own_outputs(program: Program, may_view_inputs: Sequence[bool]) -> Program:
    """Copy each result that would share memory with a constant, an input or another result."""
    inputs, taken, shared = set(program.inputs), set[int | None](program.constants), []
    for owner, may_view in zip(owners_of_outputs(program), may_view_inputs, strict=True):
        shared.append(not may_view if owner in inputs else owner is not None and owner in taken)
        taken.add(owner)

    def outputs(tracer: Tracer, inputs: list[Tensor]) -> list[Any]:
        results = tracer.inline(program, inputs)
        for position in itertools.compress(range(len(results)), shared):
            tracer.forget_calls()
            results[position] = results[position].copy()
        return results

    if not any(shared):
        return program
    copied = trace(outputs, [program.metas[x] for x in program.inputs])
    # A copy computes nothing, so it may fall back if any call may.
    fallback = next((x.fallback for x in program.instructions if x.fallback), None)
    copies = set(itertools.compress(copied.outputs, shared))
    calls = (
        x._replace(fallback=fallback) if x.outputs[0] in copies else x for x in copied.instructions
    )
    return replace(copied, instructions=tuple(calls))
