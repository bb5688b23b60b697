"""The schedule of any call on any GPU, from shapes alone. Needs no CuPy."""

import importlib

import placeops
from benchmarks.gpu_workloads import MULTIPROCESSORS
from placeops.registry import autodiff, check_call
from tests.cuda import emulator


def module(name):
    """A module of the back end, as the emulator imported it."""
    emulator.package()
    return importlib.import_module(f"{emulator.PLACE}.{name}")


def infer_call(name, metas, attrs):
    return check_call(placeops.get_op(name), metas, attrs)[0]


def gradient_call(forward):
    """The call of the grad op that `vjp` would make."""
    return autodiff.gradient_call(forward, autodiff.wiring_of(forward.op).grad_attrs(forward.attrs))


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
