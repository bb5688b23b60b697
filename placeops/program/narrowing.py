"""Runs a Program's int64 values as int32, on a device that stores no int64.

Inputs are checked as they are copied there, and constants here. Arithmetic that could wrap around
is repeated in float32, and `require_int32` compares the two results.
"""

import contextlib
import math
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from placeops.registry import (
    SAME,
    Array,
    DTypeAttr,
    InvalidArgumentError,
    Place,
    TensorMeta,
    always_equal,
    is_float,
    place_of,
    require,
    run_op,
)
from placeops.registry.internal import (
    HOST,
    INT32,
    INT64,
    Inferred,
    as_stored,
    in_stored_dtype,
    infer_outputs,
    narrows,
    recorder_of,
    stored_dtype,
)

from .constants import interned_array, on_host
from .errors import name_sources
from .ir import Instruction, Program
from .lowering import places_of
from .passes import with_defaults
from .storage import frozen
from .tensor import Tensor
from .tracer import Tracer, trace

# fmt: off
_MAY_WRAP = frozenset([
    "abs", "add", "bitwise_left_shift", "cumsum", "floor_divide", "multiply", "pow", "prod",
    "reduce_sum", "scale", "scatter_add", "square", "subtract", "sum",
])
# fmt: on
_SUMS = ("cumsum", "reduce_sum", "scatter_add", "sum")
_LAST_FLOAT32_IN_RANGE = 2**31 - 128
_MOST_CANCELLED = 2.0**34
"""Terms whose magnitudes add up to more may hide a wrap in the rounding of their float32 sum."""

_stand_ins = weakref.WeakValueDictionary[int, Any]()
"""The int32 results that stand for int64, by `id`."""


def note_stand_ins(results: Iterable[Array]) -> None:
    """So that a loop such as `state = step(state)` is checked at every step."""
    for x in results:
        if x.dtype == INT32:
            with contextlib.suppress(TypeError):  # an array with no weak references
                _stand_ins[id(x)] = x


def stand_ins(arrays: Sequence[Array], place: Place | None) -> tuple[int, ...]:
    """The positions of the arguments that stand for int64 in a call on this place."""
    if not _stand_ins or recorder_of(arrays):
        return ()
    known = ((k, place_of(x)) for k, x in enumerate(arrays) if _stand_ins.get(id(x)) is x)
    return tuple(k for k, own in known if place in (None, own) and narrows(own.device))


def narrowed(program: Program, place: Place) -> Program:
    """The Program for a place. If that stores no int64, it takes and gives int32 for it.

    A call that has no int32 form keeps its int64 values, which live on the host.
    """
    places = {place, *(x.place for x in program.instructions if x.place)}
    if not (any(narrows(x.device) for x in places) and any(map(_is_int64, program.metas))):
        return program
    targets = iter([target for target, _ in places_of(program, place)])

    def outputs(tracer: Tracer, inputs: list[Tensor]) -> list[Any]:
        def rewrite(each: Instruction, inputs: list[Any]) -> list[Any] | None:
            try:
                return _rewrite(tracer, program, each, inputs, next(targets))
            except InvalidArgumentError as error:
                name_sources(error, [str(each.source)] if each.source else [])
                raise

        tensors = tracer.evaluate(program, inputs, rewrite)
        for value in program.constants.keys() & set(program.outputs):
            tensors[value] = narrowed_constant(program.constants[value], place.device)
        return [tensors[value] for value in program.outputs]

    metas = (program.metas[x] for x in program.inputs)
    return trace(outputs, [TensorMeta(x.shape, stored_dtype(place.device, x.dtype)) for x in metas])


def narrowed_constant(array: Array, device: str) -> Array:
    if stored_dtype(device, array.dtype) == array.dtype:
        return array
    return interned_array(frozen(in_stored_dtype("a constant", on_host(array), device)))


def _is_int64(x: TensorMeta | Tensor | None) -> bool:
    return x is not None and x.dtype == INT64


def _rewrite(
    tracer: Tracer, program: Program, each: Instruction, inputs: list[Any], target: Place
) -> list[Any] | None:
    call = program.call_of(each)
    if not any(map(_is_int64, call.inputs + call.outputs)):
        return None
    narrow, operands = _in_int32(call, target.device), list(inputs)
    for k, value in enumerate(each.inputs):
        if value is not None and value in program.constants and narrow.inputs[k] != call.inputs[k]:
            operands[k] = tracer.lift(narrowed_constant(program.constants[value], target.device))
    if narrow.inputs == tuple(None if x is None else x.meta for x in operands):
        place = target if any(map(_is_int64, narrow.inputs + narrow.outputs)) else each.place
        each = each._replace(attrs=narrow.attrs, place=place)
        results: list[Any] = tracer.record(each, operands, narrow.outputs)
        return _checked(tracer, each, call, operands, results)
    # It reads a value that is still int64, or it is to get one that has been narrowed.
    wide = [
        tracer.call("placeops::cast", [x], {"dtype": INT64}, {"place": HOST})
        if _is_int64(meta) and not _is_int64(x)
        else x
        for x, meta in zip(inputs, call.inputs, strict=True)
    ]
    kept = as_stored(call, target.device)
    return tracer.record(each._replace(attrs=kept.attrs, place=target), wide, kept.outputs)


def _in_int32(call: Inferred, device: str) -> Inferred:
    """Of a user's op only the indices are narrowed, since its arithmetic is unknown."""
    op = call.op
    if not (op.builtin and narrows(device)):
        return as_stored(call, device)
    inputs, outputs = (
        tuple(x and TensorMeta(x.shape, stored_dtype(device, x.dtype)) for x in metas)
        for metas in (call.inputs, call.outputs)
    )
    named = (x.name for x in op.attrs if isinstance(x, DTypeAttr) and call.attrs[x.name] == "int64")
    attrs, dtype = call.attrs | dict.fromkeys(named, INT32.name), stored_dtype(device, call.dtype)
    infer_outputs(op, dtype, inputs, attrs)  # which refuses a fill or a range that does not fit
    return Inferred(op, dtype, inputs, attrs, outputs)


def _checked(
    tracer: Tracer, each: Instruction, wide: Inferred, inputs: list[Tensor], results: list[Tensor]
) -> list[Tensor]:
    """A narrowed call's results, after a check of those that may be out of range."""
    op = each.op
    is_from_float = op.name == "cast" and is_float(wide.dtype)
    is_narrowed = op.builtin and _is_int64(wide.outputs[0]) and not _is_int64(results[0])
    if is_narrowed and op.name in ("max", "min", "reduce_max"):
        require(
            not always_equal(inputs[0].size, 0) or always_equal(results[0].size, 0),
            f"the {op.name} of no elements is an end of int64, which is out of range for int32.",
        )
    is_logical_shift = op.name == "bitwise_right_shift" and not each.attrs["is_arithmetic"]
    reduce = each.attrs["reduce"] if op.name == "put_along_axis" else None
    may_wrap = op.name in _MAY_WRAP or reduce in ("add", "mul")
    if not (is_narrowed and (is_from_float or is_logical_shift or may_wrap)):
        return results

    def check(_: Tracer, tensors: list[Tensor]) -> list[Tensor]:
        out, *given = tensors
        pairs = zip(op.inputs, given, strict=True)
        floats = [x.astype("float32") if slot.dtype is SAME else x for slot, x in pairs]
        if is_from_float:  # which does not wrap, but stops at the end of the range
            is_beyond = abs(floats[0]) > _LAST_FLOAT32_IN_RANGE
            estimate = floats[0].constant(math.inf).where(is_beyond, out.astype("float32"))
        elif op.name == "bitwise_left_shift" or is_logical_shift:
            x, count = floats
            is_beyond = (x < 0) & (count > 0)  # zeros come in at bit 63
            moved = x.constant(math.inf).where(is_beyond, out.astype("float32"))
            moved = moved if is_logical_shift else x * 2**count
            estimate = moved.where((count >= 0) & (count < 64), 0)
        elif op.name == "floor_divide":
            estimate = floats[0].div_no_nan(floats[1])
        else:
            estimate = run_op(op, *floats, **each.attrs)
        if op.name in _SUMS or reduce == "add":
            sizes = run_op(op, *(abs(x) if is_float(x.dtype) else x for x in floats), **each.attrs)
            estimate = sizes.where(sizes > _MOST_CANCELLED, estimate)
        return [run_op("placeops::require_int32", out, estimate)]

    program = trace(check, [x.meta for x in results + inputs])
    program = with_defaults(program, place=each.place, fallback=each.fallback, source=each.source)
    return tracer.inline(program, results + inputs)
