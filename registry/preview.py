"""What a call would do, without running it: `infer_shape` and `explain`."""

from collections.abc import Mapping, Sequence
from typing import Any

from .arrays import as_array, fill_literals, is_literal, place_of
from .backends import HOST, Place, open_place
from .errors import BackendUnavailableError, NotFoundError, listed, one_line
from .inference import Inferred, bind, infer, name_in_errors, with_outputs
from .meta import Array, TensorMeta, metas_of
from .ops import get_op
from .schema import OpDef
from .selection import check_options, choose_place, missing_primitives, no_kernel, select
from .storage import as_stored
from .symbolic import Symbolic


def check_call(
    op: OpDef, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Inferred, list[Array]]:
    """Check a call as `run_op` would. Returns it with an array, TensorMeta or None per input.

    The checked call has an `op` with one slot for each tensor, canonical `attrs`, and TensorMeta or
    None in `inputs` and `outputs`.
    """
    with name_in_errors(op):
        return _check(op, args, kwargs)[:2]


def _check(
    op: OpDef, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Inferred, list[Array], list[Place]]:
    op, values, attrs = bind(op, args, kwargs)
    places = []
    for position, value in enumerate(values):
        if not (value is None or isinstance(value, TensorMeta | Symbolic) or is_literal(value)):
            values[position] = as_array(op.input_names[position], value)
            places.append(place_of(values[position]))
    arrays = fill_literals(op, values)
    return infer(op, metas_of(arrays), attrs), arrays, places


def _infer_call(
    op: OpDef, args: Sequence[Any], kwargs: Mapping[str, Any], outputs: Sequence[str] | None
) -> tuple[Inferred, list[Place]]:
    """The call with only the wanted outputs, and the places of the inputs that have one."""
    call, _, places = _check(op, args, kwargs)
    return with_outputs(call, outputs), places


def infer_shape(
    op: str | OpDef, /, *inputs: Any, outputs: Sequence[str] | None = None, **arguments: Any
) -> Any:
    """What `run_op` would return, as TensorMeta. Inputs are TensorMeta or arrays."""
    definition = get_op(op)
    with name_in_errors(definition):
        call = _infer_call(definition, inputs, arguments, outputs)[0]
    return call.op.pack(call.outputs)


def explain(
    op: str | OpDef,
    /,
    *inputs: Any,
    place: str | Place | None = None,
    outputs: Sequence[str] | None = None,
    variant: str | None = None,
    fallback: str | None = None,
    **arguments: Any,
) -> str:
    """Say which kernel `run_op` would choose, and why not the others."""
    definition = get_op(op)
    with name_in_errors(definition):
        call, input_places = _infer_call(definition, inputs, arguments, outputs)
        check_options(variant, fallback)
        target = choose_place(place, input_places)
        stored = as_stored(call, target.device)

    def tensors(names: Sequence[str], metas: Sequence[TensorMeta | None]) -> str:
        pairs = zip(names, metas, strict=True)
        tensors = [f"{name} {meta.dtype}{list(meta.shape)}" for name, meta in pairs if meta]
        return listed(tensors, most=len(tensors))

    lines = [
        f"{definition.name} on {target}",
        f"  inputs: {tensors(call.op.input_names, call.inputs)}",
        f"  attributes: {listed(f'{name}={value!r}' for name, value in call.attrs.items())}",
        f"  outputs: {tensors(call.op.output_names, call.outputs)}",
    ]
    try:
        open_place(target)
    except (BackendUnavailableError, NotFoundError) as error:
        lines.append(f"  cannot run here: {one_line(error, 600)}")
    if sources := [each for each in dict.fromkeys(input_places) if each != target]:
        lines.append(f"  copies inputs from: {listed(sources)}")
    slots = call.op.input_names + call.op.output_names
    changes = zip(slots, call.inputs + call.outputs, stored.inputs + stored.outputs, strict=True)
    if narrowed := [name for name, old, new in changes if old != new]:
        lines.append(
            f"  narrows to int32, since {target.device} stores no int64: {listed(narrowed)}"
        )
    for device in dict.fromkeys([target.device, HOST.device] if fallback else [target.device]):
        kernel, passed_over = select(call, device, variant, to_explain=True)
        if kernel is None:
            lines += [f"  {line}" for line in str(no_kernel(call, device, variant)).splitlines()]
            continue
        verb = "runs" if device == target.device else "falls back to"
        lines.append(f"  {verb}: {kernel} (priority {kernel.priority})")
        lines += [f"  not {other.name!r}: {reason}" for other, reason in passed_over]
        if lacking := missing_primitives(call, device):
            lines.append(f"  not 'composite': {device} lacks {lacking}")
        break
    return "\n".join(lines)
