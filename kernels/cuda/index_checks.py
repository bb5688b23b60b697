"""The pass that takes the waits out of a Program's gathers and scatters. Needs no CuPy.

Constant indices are checked here. The others are checked by one last call: on the host, if they
follow from integers that came from there, and else by one wait for what the kernels have noted.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from placeops.kernels.common import private_op, require_indices
from placeops.program import Instruction, Program, kernels_of
from placeops.registry import (
    Array,
    InvalidArgumentError,
    Kernel,
    Place,
    TensorMeta,
    Trait,
    always_equal,
    is_symbolic,
)

from .host_indices import HostIndices, HostStep, compute

EXTREMES = TensorMeta((2,), "int64")
"""The lowest and the highest index that is out of range, or zeros."""
INDEXING = ("gather", "scatter_add")

Check: TypeAlias = tuple[str, int, tuple[HostStep, ...], int]
"""What an error names, the size of the axis, the further steps to the indices, and their number."""


def defer_index_checks(program: Program, place: Place) -> Program:
    kernels = kernels_of(program, place, lambda op: op.builtin and op.name in INDEXING)
    if not any(kernels):
        return program
    # A call with effects must not run on what a bad index gave.
    may_defer = all(
        Trait.PURE in x.op.traits and x.place in (None, place) for x in program.instructions
    )
    metas, calls, deferred = list(program.metas), list[Instruction](), list[Instruction]()

    def new_value(meta: TensorMeta) -> int:
        metas.append(meta)
        return len(metas) - 1

    def own_call(name: str, inputs: Any, outputs: Any, **attrs: Any) -> Instruction:
        function, dtype = f"{__package__}.primitives.indices:{name}", metas[inputs[0]].dtype.name
        kernel = Kernel(name, place.device, dtype, "default", 0, function, builtin=True)
        op = private_op(name, len(inputs), len(outputs), _INFER_SHAPE[name])
        return Instruction(op, (*inputs,), attrs, (*outputs,), kernel=kernel)

    for each, kernel in zip(program.instructions, kernels, strict=True):
        is_ours = kernel and kernel.builtin and kernel.name == "default"
        if not is_ours or not ((is_valid := _is_valid(program, each)) or may_defer):
            calls.append(each)
            continue
        outputs = each.outputs[0], None if is_valid else new_value(EXTREMES)
        call = own_call(f"unchecked_{each.op.name}", each.inputs, outputs, **each.attrs)
        calls.append(call._replace(source=each.source))
        deferred += [] if is_valid else [each._replace(outputs=outputs)]
    if not deferred:
        return replace(program, instructions=tuple(calls), metas=metas)

    extremes = [each.outputs[1] for each in deferred]
    if extremes[1:]:
        joined = new_value(TensorMeta((2 * len(extremes),), EXTREMES.dtype))
        calls.append(own_call("join_extremes", extremes, [joined]))
        extremes = [joined]
    # A result passes through the check, so that no later pass takes that for dead code.
    made = {x for each in calls for x in each.outputs}
    result = next(x for x in program.outputs if x is not None and x in made)
    host = HostIndices(program, [each.inputs[1] for each in deferred], in_each_call=True)
    attrs = {"checks": tuple(_check(program, each, host) for each in deferred)}
    checked, given = new_value(metas[result]), (result, *extremes, *(host.inputs or ()))
    calls.append(
        own_call("check_indices", given, [checked], **attrs, on_host=host.inputs is not None)
    )
    results = tuple(checked if x == result else x for x in program.outputs)
    return replace(program, instructions=tuple(calls), outputs=results, metas=metas)


def _check(program: Program, call: Instruction, host: HostIndices) -> Check:
    x, indices, *_ = call.reads()
    steps: list[HostStep] = []
    number = 0 if host.inputs is None else host.number(indices, steps)
    label = call.op.name if call.source is None else f"{call.source}: {call.op.name}"
    return label, program.metas[x].shape[call.attrs["axis"]], tuple(steps), number


def _is_valid(program: Program, call: Instruction) -> bool:
    """Are its indices known to be in range?"""
    _, indices, *_ = call.reads()
    if always_equal(program.metas[indices].size, 0):
        return True
    host = HostIndices(program, [indices], in_each_call=False)
    if host.inputs != [] or is_symbolic(check := _check(program, call, host)):
        return False
    try:
        check_on_host([check], [])
    except InvalidArgumentError:  # which the call then raises
        return False
    return True


def check_on_host(checks: Sequence[Check], values: list[Array]) -> None:
    for label, size, steps, number in checks:
        compute(steps, values)
        if values[number].size:
            require_indices(values[number].min(), values[number].max(), size, label)


def _infer_gather(x: TensorMeta, indices: TensorMeta, *, axis: int) -> tuple[TensorMeta, ...]:
    return TensorMeta((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype), EXTREMES


_INFER_SHAPE: dict[str, Callable[..., Any]] = {
    "unchecked_gather": _infer_gather,
    "unchecked_scatter_add": lambda x, *_, **__: (x, EXTREMES),
    "join_extremes": lambda *each: TensorMeta((2 * len(each),), EXTREMES.dtype),
    "check_indices": lambda result, *_, **__: result,
}
"""The pass's own ops. Each has the kernel of its name in primitives/indices.py."""
