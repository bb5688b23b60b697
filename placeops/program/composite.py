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
    Place,
    Staged,
    TensorMeta,
    as_dtype,
    check_call,
    get_op,
    is_half,
    size_hint,
)
from placeops.registry.internal import (
    Composite,
    Inferred,
    Need,
    as_stored,
    gradient_call,
    name_in_errors,
    needs_of,
    own_kernels,
    plan_cache,
    unstored,
)

from .expansion import expansion, read_inputs
from .ir import Program, call_at
from .narrowing import narrowed
from .passes import with_own_outputs
from .replay import Replay
from .widths import with_narrow_products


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
        call = as_stored(call, device)
        return _with_own_outputs(self.fitted(call, device), call)

    def fitted(self, call: Inferred, device: str) -> Program:
        """The expansion of a call, in the widths that a device has."""
        return _fitted(expansion(self, call), call, device)

    def calls(self, call: Inferred, device: str) -> Sequence[Inferred] | None:
        if any(UNKNOWN in meta.shape for meta in call.inputs if meta):
            return None
        program = self.program(call_at(call, size_hint), device)
        return [program.call_of(each) for each in program.instructions]

    def needs(self, dtype: str, device: str) -> Sequence[Need]:
        try:
            return self._needs(dtype, device, plan_cache.generation)
        except Exception:  # it says why when it is called, and must not hide other ops
            return ()

    @functools.lru_cache(maxsize=2**13)  # noqa: B019
    def _needs(self, dtype: str, device: str, generation: int) -> Sequence[Need]:
        """The ops and dtypes that the composite calls on the op's smooth cases."""
        needs: list[Need] = []
        # With those it needs no 16-bit product, and asking `supports` for one may load a compiler.
        has_wide_products = own_kernels(get_op("placeops::matmul"), device, "float32")
        for call, traced in self._examples(dtype):
            program = (
                narrowed(traced, Place(device))
                if has_wide_products
                else _fitted(traced, call, device)
            )
            needs += [(self.op, x) for x in unstored(as_stored(call, device), device)]
            needs += [
                x for each in program.instructions for x in needs_of(program.call_of(each), device)
            ]
        forward = self.op.forward
        if forward and forward.gradient and forward.gradient.rule:  # of no use without its op
            needs.append((forward, dtype))
        return list(dict.fromkeys(needs))

    @functools.cache  # noqa: B019
    def _examples(self, dtype: str) -> list[tuple[Inferred, Program]]:
        calls = _example_calls(self.op, dtype)
        return [(x, _with_own_outputs(expansion(self, x), x)) for x in calls]


def _fitted(program: Program, call: Inferred, device: str) -> Program:
    if is_half(call.dtype):
        program = with_narrow_products(program, call.dtype, device)
    return narrowed(program, Place(device))


def _with_own_outputs(program: Program, call: Inferred) -> Program:
    return with_own_outputs(program, [call.op.returns_view] * len(call.outputs))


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
