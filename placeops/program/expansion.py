"""Traces a composite, for one call, into a Program."""

import contextlib
import functools
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from placeops.registry import (
    Array,
    KernelError,
    OpDef,
    OutOfMemoryError,
    TensorMeta,
    compute_dtype,
    delay_fork,
    is_complex,
    listed,
    reason_of,
)
from placeops.registry.internal import Composite, Inferred, ShapeEnv, brief, printing_symbols

from .constants import interned
from .ir import Program
from .tensor import Tensor
from .tracer import Tracer, trace


class TraceContext:
    """A traced composite's `ctx`. It has no place, since its Program serves them all."""

    def __init__(self, tracer: Tracer, outputs: Any) -> None:
        self.outputs, self.constant, self._tracer = outputs, tracer.lift, tracer

    def run_op(self, op: Any, /, *inputs: Any, **arguments: Any) -> Any:
        options = {x: arguments.pop(x, None) for x in ("place", "outputs", "variant", "fallback")}
        return self._tracer.call(op, inputs, arguments, options)


def read_inputs(call: Inferred) -> list[int]:
    """The positions of the inputs whose values are read. They are the inputs of its Program."""
    pairs = enumerate(zip(call.op.input_names, call.inputs, strict=True))
    return [k for k, (name, meta) in pairs if meta and name not in call.op.shape_only]


@dataclass(frozen=True)
class _Signature:
    """A hashable key for a call, whose attributes may not be hashable themselves."""

    key: Any
    call: Inferred = field(compare=False)


def expansion(composite: Composite, call: Inferred) -> Program:
    """The composite's Program for a call. An eager composite has one if it reads no values."""
    try:
        if not (call.is_symbolic() and (env := ShapeEnv.current())):
            return _cached_expansion(composite, _Signature(call.signature(), call))
        if (key := (composite, call.signature())) not in env.cache:
            env.cache[key] = _expansion(composite, call)
        program: Program = env.cache[key]
        return program
    except MemoryError as error:
        raise OutOfMemoryError(
            f"{call.op.name}: out of memory for a constant.\n{reason_of(error)}"
        ) from error


def for_all_sizes(make: Callable[[], Program], call: Inferred, device: str) -> Program | None:
    """What `make` gives for a symbolic call. It is None, with no guard, if it would fix a size."""
    env = ShapeEnv.current()
    assert env is not None
    if (key := (device, call.signature())) not in env.cache:
        guards, cache, program = dict(env.guards), dict(env.cache), None
        origin, env.origin = env.origin, f"the composite of {call.op.name}"
        with contextlib.suppress(Exception):  # it may need a real int; if not, its plan will fail
            program = make()
        env.origin = origin
        if not program or any(env.guards[x].relation == "==" for x in env.guards.keys() - guards):
            env.guards, env.cache, program = guards, cache, None
        env.cache[key] = program
    found: Program | None = env.cache[key]
    return found


@functools.lru_cache(maxsize=512)
def _cached_expansion(composite: Composite, signature: _Signature) -> Program:
    return _expansion(composite, signature.call)


def _expansion(composite: Composite, call: Inferred) -> Program:
    op, read, function = call.op, read_inputs(call), composite.function
    with delay_fork():
        formula = pkgutil.resolve_name(function) if isinstance(function, str) else function
    widen = composite.widen and isinstance(composite, Composite.traced)

    def outputs(tracer: Tracer, tensors: list[Tensor]) -> list[Array]:
        inputs: list[Any] = list(call.inputs)
        for position, x in zip(read, tensors, strict=True):
            inputs[position] = x.astype(compute_dtype(x.dtype)) if widen else x
        ctx = TraceContext(tracer, op.pack(call.outputs))
        result = formula(ctx, *op.grouped(inputs), **call.attrs)
        try:
            is_sequence = len((op.generic or op).outputs) == 1 or isinstance(result, tuple | list)
            found = op.unpack(result if is_sequence else ())
        except ValueError:
            raise KernelError(
                f"{op.name}: its composite must return {listed(op.output_names)}, "
                f"got {brief(result)}."
            ) from None
        return [
            meta and _as_declared(tracer, op, name, found[name], meta)
            for name, meta in zip(op.output_names, call.outputs, strict=True)
        ]

    metas = [x for position in read if (x := call.inputs[position])]
    with printing_symbols():
        return interned(trace(outputs, metas))[0]


def _as_declared(tracer: Tracer, op: OpDef, name: str, value: Any, meta: TensorMeta) -> Tensor:
    if value is None:
        zero = tracer.lift(np.zeros((), compute_dtype(meta.dtype)))
        return zero.full(0, meta.shape).astype(meta.dtype)
    if not isinstance(value, Tensor | np.ndarray):
        raise KernelError(
            f"{op.name}: its composite must give {name} as a Tensor, got {brief(value)}."
        )
    tensor = tracer.lift(value)
    if tensor.size != meta.size and op.forward:
        tensor = _summed_back(tensor, meta)
    if tensor.size != meta.size:
        raise KernelError(
            f"{op.name}: its composite gave {name} the shape {value.shape}, "
            f"but InferShape says {meta.shape}."
        )
    tensor = tensor if is_complex(meta.dtype) else tensor.real
    return tensor.reshape(meta.shape).astype(meta.dtype)


def _summed_back(gradient: Tensor, meta: TensorMeta) -> Tensor:
    """Sum or broadcast a gradient to its input's shape: each is the other's transpose."""
    rank = max(gradient.ndim, meta.ndim)
    own, target = ((1,) * (rank - len(each)) + each for each in (gradient.shape, meta.shape))
    if not all(1 in pair or pair[0] == pair[1] for pair in zip(own, target, strict=True)):
        return gradient
    axes = [axis for axis in range(rank) if target[axis] == 1 != own[axis]]
    gradient = gradient.reshape(own)
    return (gradient.sum(axes, keepdims=True) if axes else gradient).broadcast_to(target)
