"""Runs the Program of one call's derivative on tensors, op by op."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from placeops.program import Liveness, Program
from placeops.program.pullback import backward_program
from placeops.registry import Array, TensorMeta, is_ml_float, run_op
from placeops.registry.internal import infer, with_outputs

from .call import Call, Tensors, numpy_dtype, specialized, stand_in, torch_dtype


def copied(array: Array, device: torch.device) -> torch.Tensor:
    """A copy of a small host array, made so that torch's tracers see it."""
    values = array.astype("float32") if is_ml_float(array.dtype) else array
    return torch.tensor(values, dtype=torch_dtype(array.dtype), device=device)


def _evaluated(apply: Callable[..., Tensors], program: Program, inputs: Sequence[Any]) -> Tensors:
    device = inputs[-1].device
    values: dict[int | None, Any] = {k: copied(x, device) for k, x in program.constants.items()}
    values |= dict(zip(program.inputs, inputs, strict=True))
    liveness = Liveness(program.instructions, program.outputs)

    def operand(value: int | None, is_read: bool) -> Any:
        if value is None or is_read:
            return None if value is None else values[value]
        return stand_in(program.metas[value].shape, torch_dtype(program.metas[value].dtype), device)

    for each, dead in zip(program.instructions, liveness.dead(), strict=True):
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
            results = [copied(x, device) for x in op.unpack(run_op(op, **each.attrs)).values()]
        values |= dict(zip(each.outputs, results, strict=True))
        for value in dead:
            values.pop(value, None)  # one that is read only for its shape may never have been made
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
    op, attrs = call.op, {name: specialized(x) for name, x in call.attrs.items()}
    checked = infer(op, tuple(map(metas.get, op.input_names)), attrs)
    checked = with_outputs(checked, [name for name in op.output_names if name in metas])
    known = {name: x for name, x in known.items() if x is not None}
    program = backward_program(checked, call.options, list(known), list(given), asked)
    found = _evaluated(apply, program, [*known.values(), *given.values()])
    return dict(zip(asked, found, strict=True))
