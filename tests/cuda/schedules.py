"""The schedule of any call on any GPU, from shapes alone. Needs no CuPy."""

import importlib

import placeops
from benchmarks.gpu_workloads import MULTIPROCESSORS
from placeops.registry.inference import bind, infer
from tests.cuda import emulator


def module(name):
    """A module of the back end, as the emulator imported it."""
    emulator.package()
    return importlib.import_module(f"{emulator.PLACE}.{name}")


def infer_call(name, metas, attrs):
    op = placeops.get_op(name)
    op, inputs, checked_attrs = bind(op, metas, attrs)
    return infer(op, tuple(inputs), checked_attrs)


def gradient_call(forward):
    """The call of the grad op that `vjp` would make."""
    op, wiring = forward.op, forward.op.gradient
    known = dict(
        zip(op.input_names + op.output_names, forward.inputs + forward.outputs, strict=True)
    )
    metas = [known[name] for name in (*wiring.reads, *wiring.of)]
    return infer_call(f"{op.name}_grad", metas, forward.attrs | dict(wiring.override))


def schedule_of(call, multiprocessors=MULTIPROCESSORS):
    name = call.op.name
    is_primitive = name in placeops.opdefs.PRIMITIVES
    owner = (
        module("primitives").KERNELS
        if is_primitive
        else module(f"fused.{name.removesuffix('_grad')}")
    )
    return getattr(owner, name).schedule(
        call.op.grouped(call.inputs), call.outputs, call.attrs, multiprocessors
    )


def launches_of(schedule):
    return [step for step in schedule.steps if isinstance(step, module("schedule").Launch)]
