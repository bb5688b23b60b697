"""One call's derivative as a Program, and that Program run on tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from placeops.program import Instruction, Program
from placeops.program.autodiff import pull_back
from placeops.program.cache import LRUCache
from placeops.program.tracer import Tracer, trace
from placeops.registry import Array, TensorMeta, is_bfloat16, run_op
from placeops.registry.internal import infer, parse_place, plan_cache

from .call import Call, Tensors, numpy_dtype, specialized, stand_in, torch_dtype

_programs = LRUCache[Program]()


def _traced(
    call: Call,
    metas: Mapping[str, TensorMeta],
    known: Sequence[str],
    given: Sequence[str],
    asked: Sequence[str],
) -> Program:
    """Traces the Program from the `known` tensors and the `given` cotangents to the gradients."""
    op, number = call.op, {name: value for value, name in enumerate(metas)}
    attrs = infer(op, tuple(map(metas.get, op.input_names)), call.attrs).attrs
    inputs, outputs = (tuple(map(number.get, x)) for x in (op.input_names, op.output_names))
    place, variant, fallback = call.options.values()
    only = Instruction(
        op, inputs, attrs, outputs, parse_place(place) if place else None, variant, fallback
    )
    forward = Program((), {}, (only,), outputs, list(metas.values()))

    def backward(tracer: Tracer, arguments: list[Any]) -> list[Any]:
        tensors = {None: None} | {number[name]: tracer.new(meta) for name, meta in metas.items()}
        tensors |= dict(zip(map(number.get, known), arguments, strict=False))
        seeds = zip(map(number.get, given), arguments[len(known) :], strict=True)
        found = pull_back(tracer, forward, tensors, [number[name] for name in asked], seeds)
        return [found.get(number[name]) for name in asked]

    return trace(backward, [metas[name] for name in (*known, *given)])


def as_tensor(array: Array, device: torch.device) -> torch.Tensor:
    """A copy of a small host array, made so that torch's tracers see it."""
    values = array.astype("float32") if is_bfloat16(array.dtype) else array
    return torch.tensor(values, dtype=torch_dtype(array.dtype), device=device)


def _evaluated(apply: Callable[..., Tensors], program: Program, inputs: Sequence[Any]) -> Tensors:
    device = inputs[-1].device
    values: dict[int | None, Any] = {k: as_tensor(x, device) for k, x in program.constants.items()}
    values |= dict(zip(program.inputs, inputs, strict=True))
    last_use = {x: each for each in program.instructions for x in each.inputs}

    def operand(value: int | None, is_read: bool) -> Any:
        if value is None or is_read:
            return None if value is None else values[value]
        return stand_in(program.metas[value].shape, torch_dtype(program.metas[value].dtype), device)

    for each in program.instructions:
        op, options = each.op, {k: v and str(v) for k, v in each.options().items()}
        if op.inputs:
            wanted = [
                x for x, k in zip(op.output_names, each.outputs, strict=True) if k is not None
            ]
            read = (name not in op.shape_only for name in op.input_names)
            results = apply(
                Call(op, each.attrs, options, wanted), [*map(operand, each.inputs, read)]
            )
        else:
            results = [as_tensor(x, device) for x in op.unpack(run_op(op, **each.attrs)).values()]
        values |= dict(zip(each.outputs, results, strict=True))
        for value in each.inputs:
            if last_use[value] is each and value not in program.outputs:
                values.pop(value, None)
    return [None if value is None else values[value] for value in program.outputs]


def pull_back_on_tensors(
    apply: Callable[..., Tensors],
    call: Call,
    forms: Mapping[str, tuple[Sequence[int], torch.dtype]],
    known: Mapping[str, Any],
    given: Mapping[str, Any],
    asked: Sequence[str],
) -> dict[str, Any]:
    """The gradients of the `asked` inputs, from the `given` cotangents.

    `forms` has the shape and dtype of each input and output, and `known` the saved tensors.
    """
    metas = {k: TensorMeta(map(int, shape), numpy_dtype(x)) for k, (shape, x) in forms.items()}
    call = replace(call, attrs={name: specialized(x) for name, x in call.attrs.items()})
    known = {name: x for name, x in known.items() if x is not None}
    names = tuple(known), tuple(given), tuple(asked)
    key = call.op, repr((call.attrs, call.options)), *metas.items(), names, plan_cache.generation
    if (program := _programs.get(key)) is None:
        _programs.put(key, program := _traced(call, metas, *names))
    found = _evaluated(apply, program, [*known.values(), *given.values()])
    return dict(zip(asked, found, strict=True))
