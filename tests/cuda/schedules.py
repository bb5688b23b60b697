"""The schedule of any call on any GPU, from shapes alone. Needs no CuPy."""

import importlib

import placeops
from benchmarks.gpu_workloads import MULTIPROCESSORS
from placeops.registry import autodiff, check_call
from placeops.registry.selection import select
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


def schedule_of(call, multiprocessors=MULTIPROCESSORS, kernel=None):
    kernel = (kernel or select(call, emulator.PLACE, "default").kernel).load()
    inputs, outputs = call.op.grouped(call.inputs), call.outputs
    if hasattr(kernel, "unchecked"):  # a gather or a scatter_add
        kernel, outputs = kernel.unchecked, (*outputs, module("index_checks").EXTREMES)
    return kernel.schedule(inputs, outputs, dict(call.attrs), multiprocessors)


def scratch_bytes(schedule):
    return sum(x.nbytes for x in schedule.buffers[len(schedule.inputs + schedule.outputs) :])


def products_of(schedule):
    return [step for step in schedule.steps if isinstance(step, module("primitives.blas").Gemm)]


def launches_of(schedule):
    return [step for step in schedule.steps if isinstance(step, module("schedule").Launch)]
