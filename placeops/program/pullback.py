"""The derivative of one call as a Program, for `vjp` and torch, which have no trace around it."""

from collections.abc import Mapping, Sequence
from typing import Any

from placeops.registry import Array
from placeops.registry.internal import (
    Inferred,
    parse_place,
    plan_cache,
    preparation,
    recorder_of,
)

from .autodiff import pull_back
from .cache import LRUCache
from .ir import Instruction, Program
from .passes import with_own_outputs
from .replay import Replay
from .tracer import Tracer, trace

_programs = LRUCache[Program]()


def backward_program(
    call: Inferred,
    options: Mapping[str, Any],
    known: Sequence[str],
    given: Sequence[str],
    wrt: Sequence[str],
) -> Program:
    """From the `known` tensors and the `given` outputs' cotangents to the gradients in `wrt`."""
    key = call.signature(), repr(options), *map(tuple, (known, given, wrt)), plan_cache.generation
    is_shared = not call.is_symbolic()  # symbols, and their guards, belong to one trace
    if is_shared and (program := _programs.get(key)) is not None:
        return program
    op, place = call.op, options["place"] and parse_place(options["place"])
    pairs = zip(op.input_names + op.output_names, call.inputs + call.outputs, strict=True)
    metas = {name: meta for name, meta in pairs if meta}
    number = {name: value for value, name in enumerate(metas)}
    inputs, outputs = (tuple(map(number.get, x)) for x in (op.input_names, op.output_names))
    only = Instruction(op, inputs, call.attrs, outputs, **{**options, "place": place})
    forward = Program((), {}, (only,), outputs, list(metas.values()))

    def backward(tracer: Tracer, arguments: list[Any]) -> list[Any]:
        tensors = {None: None} | {number[name]: tracer.new(meta) for name, meta in metas.items()}
        tensors |= dict(zip(map(number.get, known), arguments, strict=False))
        seeds = zip(map(number.get, given), arguments[len(known) :], strict=True)
        found = pull_back(tracer, forward, tensors, [number[name] for name in wrt], seeds)
        return [found.get(number[name]) for name in wrt]

    program = trace(backward, [metas[name] for name in (*known, *given)])
    if is_shared:
        _programs.put(key, program)
    return program


def run_backward_program(
    call: Inferred,
    options: Mapping[str, Any],
    known: Mapping[str, Array],
    given: Mapping[str, Array],
    wrt: Sequence[str],
) -> dict[str, Any]:
    program = backward_program(call, options, list(known), list(given), wrt)
    arrays, place = [*known.values(), *given.values()], options["place"]
    if isinstance(tracer := recorder_of(arrays), Tracer):
        return dict(zip(wrt, tracer.inline(program, arrays), strict=True))
    ready = [fit(x) if (fit := preparation(x, place, named=place)) else x for x in arrays]
    replay = Replay(with_own_outputs(program, [False] * len(wrt)), place, once=True)
    return dict(zip(wrt, replay(ready), strict=True))
