"""A traced composite as a kernel. What it needs of a device follows from its Programs."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from placeops.registry import (
    ANY,
    UNKNOWN,
    Case,
    Context,
    OpDef,
    Staged,
    TensorMeta,
    as_dtype,
    check_call,
    size_hint,
)
from placeops.registry.internal import (
    Composite,
    Inferred,
    Need,
    gradient_call,
    name_in_errors,
    needs_of,
)

from .expansion import expansion, read_inputs
from .ir import Program, call_at
from .passes import with_own_outputs
from .replay import Replay


class TracedComposite(Composite):
    @functools.cache  # noqa: B019 - a composite is never dropped
    def kernel(self) -> Callable[..., Any]:
        return Staged(self._stage)

    def _stage(self, ctx: Context, /, *inputs: Any, **attrs: Any) -> Callable[..., Any]:
        call = check_call(self.op, inputs, attrs)[0]
        op = call.op
        call = call._replace(outputs=tuple(op.unpack(ctx.outputs).values()))
        program = self.program(call, ctx.place.device)
        replay, read = Replay(program, ctx.place), read_inputs(call)

        def run(*inputs: Any) -> Any:
            flat = [x for each in inputs for x in (each if type(each) is tuple else (each,))]
            with name_in_errors(op):
                return op.pack(replay([flat[position] for position in read]))

        return run

    def program(self, call: Inferred, device: str) -> Program:
        """What it runs on a device, for one call."""
        return with_own_outputs(expansion(self, call), [call.op.returns_view] * len(call.outputs))

    def calls(self, call: Inferred, device: str) -> Sequence[Inferred] | None:
        if any(UNKNOWN in meta.shape for meta in call.inputs if meta):
            return None
        program = self.program(call_at(call, size_hint), device)
        return [program.call_of(each) for each in program.instructions]

    def needs(self, dtype: str) -> Sequence[Need]:
        try:
            return self._needs(dtype)
        except Exception:  # it says why when it is called, and must not hide other ops
            return ()

    @functools.cache  # noqa: B019
    def _needs(self, dtype: str) -> Sequence[Need]:
        """The ops and dtypes that the composite calls on the op's smooth cases."""
        examples = _example_calls(self.op, dtype)
        calls = (each for call in examples for each in self.calls(call, "cpu") or ())
        needs = [need for each in calls for need in needs_of(each)]
        forward = self.op.forward
        if forward and forward.gradient and forward.gradient.rule:  # of no use without its op
            needs.append((forward, dtype))
        return list(dict.fromkeys(needs))


def _example_calls(op: OpDef, dtype: str) -> Iterator[Inferred]:
    valid = [x for x in op.cases if x.kind != "invalid" and dtype in (x.dtypes or [dtype])]
    for case in [x for x in valid if x.kind in ("ordinary", "ragged")] or valid:
        call = _call_of_case(op.forward or op, case, dtype)
        if op.forward:
            call = gradient_call(call, call.attrs)
        # A device need not have the other dtypes that an op such as cast can be asked for.
        slots = zip(call.op.inputs, call.inputs, strict=True)
        if all(meta and meta.dtype == call.dtype for slot, meta in slots if slot.dtype is ANY):
            yield call


def _call_of_case(op: OpDef, case: Case, dtype: str) -> Inferred:
    def meta(value: Any, target: Any) -> TensorMeta:
        if isinstance(value, np.ndarray):
            return TensorMeta.of(value)
        return TensorMeta(
            np.shape(value(np.random.default_rng(0), target) if callable(value) else value), target
        )

    arguments = {x: y for x, y in case.arguments.items() if x in op.keywords and y is not None}
    for slot in op.inputs:
        if (value := arguments.get(slot.name)) is not None:
            target = slot.dtype.allowed(as_dtype(dtype))[0]
            arguments[slot.name] = (
                [meta(x, target) for x in value] if slot.variadic else meta(value, target)
            )
    key = {} if op.key_position is not None else {op.key: dtype}
    return check_call(op, (), arguments | key)[0]
