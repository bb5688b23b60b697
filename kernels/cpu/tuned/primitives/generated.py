"""The elementwise primitives, the reductions and fused loops, as kernels of the generator."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from placeops.kernels.loops.calls import FUSED, VIEWS, nest_of
from placeops.kernels.loops.ir import REDUCTIONS
from placeops.kernels.loops.listing import Generated
from placeops.kernels.loops.plan import Plan
from placeops.kernels.loops.template import Form
from placeops.registry import (
    FLOAT_DTYPES,
    Array,
    Context,
    Place,
    Shape,
    StagedCall,
    TensorMeta,
    check_call,
    get_op,
    require_host_memory,
)

from ..runtime.llvm_jit import MACHINE, source_of
from ..runtime.memory import allocator, with_output
from . import GENERATED
from .launching import writer
from .strided import copy_view
from .task_counts import stream_tasks


def _strides_of(x: Array) -> Shape:
    return tuple(step // x.itemsize * (n > 1) for n, step in zip(x.shape, x.strides, strict=True))


def _for_views(
    op: str, inputs: Sequence[TensorMeta], out: TensorMeta, attrs: Any, *strides: Shape
) -> Callable[..., Array]:
    """Arrays are read where they lie, but for one that a map would have to transpose."""
    copies = [
        copy_view(x, own).run if op not in REDUCTIONS and 1 in own and own[-1] > 1 else None
        for x, own in zip(inputs, strides, strict=True)
    ]
    if any(copies):
        require_host_memory(sum(x.size * x.dtype.itemsize for x in inputs))
        pairs = zip(copies, inputs, strides, strict=True)
        strides = tuple(
            nest_of("cast", [x], x, {}).views[0].strides if f else own for f, x, own in pairs
        )
    run = with_output(out, writer(nest_of(op, inputs, out, attrs, strides), len(inputs) + 1)).run
    return lambda *views: run(*(f(x) if f else x for f, x in zip(copies, views, strict=True)))


def _stage(op: str, ctx: Context, /, *inputs: TensorMeta, **attrs: Any) -> StagedCall:
    """A signature has no strides, so a plan for views is made at a call."""
    out, for_views = ctx.outputs, None
    write = writer(nest_of(op, inputs, out, attrs), len(inputs) + 1)
    new_out = allocator(out, out.dtype)

    def run(*arrays: Array) -> Array:
        nonlocal for_views
        for x in arrays:
            if not x.flags.c_contiguous:
                stage = functools.partial(_for_views, op, inputs, out, attrs)
                for_views = for_views or functools.lru_cache(maxsize=8)(stage)
                return for_views(*map(_strides_of, arrays))(*arrays)
        write(*arrays, result := new_out())
        return result

    return StagedCall(run, write, is_recordable=True)


def _stage_fused(op: str, ctx: Context, /, *inputs: TensorMeta, **attrs: Any) -> StagedCall:
    outputs = ctx.outputs if isinstance(ctx.outputs, tuple) else (ctx.outputs,)
    write = writer(nest_of(op, inputs, outputs[0], attrs), len(inputs) + len(outputs))
    makers = [allocator(x, x.dtype) for x in outputs]

    def run(*arrays: Array) -> Any:
        write(*arrays, *(results := [make() for make in makers]))
        return tuple(results) if results[1:] else results[0]

    return StagedCall(run, write, is_recordable=True)


def _sources(op: str, _: Place, inputs: Any, outputs: Any, attrs: Any) -> list[str]:
    plan = Plan(MACHINE, stream_tasks, 0).add(nest_of(op, inputs, outputs[0], attrs))
    return [source_of(each.form) for each in plan.launches]


def usual_forms() -> set[Form]:
    """Those of each op on floats, where no operand is broadcast or the last is a scalar."""
    plan = Plan(MACHINE, stream_tasks, 0)
    for name, dtype in itertools.product(set(GENERATED) - set(VIEWS), FLOAT_DTYPES):
        op, x = get_op(f"placeops::{name}"), TensorMeta((64, 64), dtype)
        inputs = [TensorMeta(x.shape, "bool")] * (name == "where") + [x] * min(len(op.inputs), 2)
        choices: list[dict[str, Any]] = [{}]
        if name == "cast":
            choices = [{"dtype": each} for each in FLOAT_DTYPES]
        elif name == "argmax":
            choices = [{"axis": 0}]
        elif name in REDUCTIONS:
            choices = [{"axes": (0,)}, {"axes": (1,)}]
        for attrs, last in itertools.product(choices, [x, TensorMeta((), dtype)][: len(inputs)]):
            call = check_call(op, [*inputs[:-1], last], attrs)[0]
            plan.add(nest_of(name, call.inputs, call.outputs[0], call.attrs))  # type: ignore[arg-type]
    return {each.form for each in plan.launches}


kernels = SimpleNamespace(
    **{op: Generated(op, _stage, _sources) for op in GENERATED},
    fused_loop=Generated(FUSED, _stage_fused, _sources),
)
