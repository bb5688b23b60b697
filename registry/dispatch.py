"""`run_op`: bind, check, infer and select once per signature; then only move and run."""

import functools
import math
import sys
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from .arrays import adopt_inputs, locate, preparation
from .backends import HOST, Place, get_backend, open_place, parse_place
from .errors import FallbackWarning, InvalidArgumentError
from .inference import Inferred, bind, infer, name_in_errors, with_outputs
from .memory_order import is_elementwise, keeping_order
from .meta import Array, TensorMeta, metas_of
from .ops import get_op
from .plan import Context, Plan
from .schema import OpDef
from .selection import check_options, choose_place, no_kernel, select
from .sizes import map_sizes
from .state import delay_fork, plan_cache
from .storage import as_stored
from .symbolic import recorder_of
from .table import Kernel

_PLAIN_TYPES = frozenset({int, float, bool, str, type(None)})
_MAX_RANK = 32
"""Beyond it parts of NumPy, such as its broadcasting and linear algebra, raise their own errors."""
_MAX_ITEMSIZE = 16
_MAX_NESTING = 64
_ndarray = np.ndarray
_plans, _layout_readers = plan_cache.plans, plan_cache.layout_readers
_announced_fallbacks: set[tuple[str, str, str]] = set()


def run_op(
    op: str | OpDef,
    /,
    *inputs: Any,
    place: str | Place | None = None,
    outputs: Sequence[str] | None = None,
    variant: str | None = None,
    fallback: str | None = None,
    **arguments: Any,
) -> Any:
    """Run an op. Inputs go by position or keyword, and attributes by keyword.

    Args:
        place: Where to run; inputs are copied there. By default, where the inputs live.
        outputs: The outputs to compute. The others come back as None.
        variant: A kernel's name, such as "reference". By default, the best that fits.
        fallback: "cpu" runs the op there if the place has no kernel, with one warning.

    Returns:
        The array of an op that has one output, or else a named tuple of them, on the place.
    """
    signature = signature_of((op, place, variant, fallback), inputs, arguments, outputs)
    try:
        plan = _plans.get(signature)
    except TypeError:  # an unhashable name or option, which `prepare` refuses by name
        plan = signature = None
    if plan is None:
        if recorder := recorder_of((*inputs, *arguments.values())):
            options = {"place": place, "outputs": outputs, "variant": variant, "fallback": fallback}
            return recorder.call(op, inputs, arguments, options)
        plan, inputs = prepare(op, inputs, arguments, place, outputs, variant, fallback, signature)
    return plan.run(inputs)


def signature_of(
    key: tuple[Any, ...],
    inputs: Sequence[Any],
    attrs: Mapping[str, Any],
    outputs: Any,
    named: Place | None = None,
) -> Hashable | None:
    """All that a plan depends on, or None if some argument is not yet in its plain form.

    It is nested because Python builds that faster than a flat tuple.
    """
    if len(inputs) > _MAX_NESTING:  # Python compares nested tuples by recursion
        parts = []
        for start in range(0, len(inputs), _MAX_NESTING):
            parts.append(signature_of((), inputs[start : start + _MAX_NESTING], {}, None, named))
        return None if None in parts else signature_of((key, *parts), (), attrs, outputs)
    for array in inputs:
        kind = type(array)
        if kind is _ndarray:
            key = (key, array.shape, array.dtype, array.flags.num)
        elif array is None:
            key = (key, None)
        elif layout_of := _layout_readers.get(kind):
            key = (key, kind, layout_of(array))
        elif kind is TensorMeta:
            key = (key, array)
        elif (place := locate(array, named)) is None:
            return None
        elif layout_of := get_backend(place.device).layout_of:
            _layout_readers[kind] = layout_of
            key = (key, kind, layout_of(array))
        else:
            key = (key, tuple(array.shape), array.dtype, place.device, place.index)
    for name, value in attrs.items():
        kind = type(value)
        # 1, 1.0 and True are equal, as are 0.0 and -0.0: type and repr tell them apart.
        if kind in _PLAIN_TYPES:
            key = (key, name, kind, value or repr(value))
        elif (kind is tuple or kind is list) and all(type(item) is int for item in value):
            key = (key, name, kind, tuple(value))
        else:
            return None
    if outputs is not None:
        if type(outputs) not in (list, tuple):
            return None
        key = (key, tuple(outputs))
    return key


def prepare(
    name: str | OpDef,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    place: str | Place | None,
    outputs: Sequence[str] | None,
    variant: str | None,
    fallback: str | None,
    as_written: Hashable | None = None,
) -> tuple[Plan, tuple[Array, ...]]:
    """The plan for a call in any form, and the arrays to run it on.

    `as_written` is the signature of the call as it came, to store the plan under if it can be.
    """
    op = get_op(name)
    generation = plan_cache.generation
    with name_in_errors(op):
        # With no tensor the call runs at once, even in a trace, so it needs the sizes' values.
        op, values, attrs = bind(op, args, map_sizes(int, kwargs))
        named = None if place is None else parse_place(place)
        arrays, places = adopt_inputs(op, values, named)
        check_options(variant, fallback)
        target = named or choose_place(None, places)
        if as_written is not None and len(attrs) == len(kwargs):  # no input came by keyword
            signature, arrays = as_written, arrays[: len(args)]
        else:
            key = ("bound", op, target, variant, fallback, repr(outputs))
            signature = signature_of(key, arrays, attrs, None, named)
        plan = _plans.get(signature)
        if plan is None:
            metas = metas_of(arrays) + (None,) * (len(op.inputs) - len(arrays))
            call = infer(op, metas, attrs)
            plan = make_plan(call, with_outputs(call, outputs), arrays, target, variant, fallback)
            if signature is not None:
                layouts = signature_of((), arrays, {}, None, named)
                plan_cache.store(signature, (_family(plan), layouts), plan, generation)
    return plan, tuple(arrays)


def plan_for(
    call: Inferred,
    sources: tuple[Place | TensorMeta | None, ...],
    place: Place,
    variant: str | None,
    fallback: str | None,
    kernel: Kernel | None = None,
) -> Plan:
    """The plan for a checked call on contiguous arrays, given where each is.

    A `kernel` takes the place of the one that the table has.
    """
    signature = call.signature(), sources, place, variant, fallback, kernel
    generation, plan = plan_cache.generation, _plans.get(signature)
    if plan is None:
        with name_in_errors(call.op):
            plan = make_plan(call, call, sources, place, variant, fallback, kernel)
        plan_cache.store(signature, (_family(plan), sources), plan, generation)
    return plan


def _family(plan: Plan) -> Hashable:
    """What a plan depends on, apart from its floats."""
    attrs = repr([value for value in plan.call.attrs.values() if type(value) is not float])
    return plan.call.op, plan.call.inputs, attrs, plan.outputs, plan.place, plan.kernel.name


def make_plan(
    call: Inferred,
    wanted: Inferred,
    sources: Sequence[Array | Place],
    place: Place,
    variant: str | None,
    fallback: str | None,
    kernel: Kernel | None = None,
) -> Plan:
    """Selects a kernel and builds the plan.

    `wanted` is the call with only the outputs to compute.
    """
    given, call, wanted = (
        call.inputs,
        as_stored(call, place.device),
        as_stored(wanted, place.device),
    )
    op, outputs = call.op, wanted.outputs
    for name, meta in zip(op.input_names + op.output_names, call.inputs + outputs, strict=True):
        if meta is not None:
            _require_addressable(name, meta)
    with delay_fork():
        open_place(place)
        kernel, runs_on = kernel or select(wanted, place.device, variant).kernel, place
        if kernel is None and fallback is not None:
            call, wanted = call._replace(inputs=given), wanted._replace(inputs=given)
            kernel, runs_on = select(wanted, HOST.device, variant).kernel, HOST
        if kernel is None:
            raise no_kernel(wanted, place.device, variant)
        if runs_on != place:
            _announce_fallback(op.name, place.device, kernel.dtype)
        ctx = Context(runs_on, op.pack(outputs), run_op)
        plan = Plan(call, sources, outputs, kernel, ctx, place)
    as_they_are = variant is not None and kernel.strided  # as the checker needs
    if not as_they_are and _may_be_permuted(sources, place) and is_elementwise(wanted):
        names = [name for name, meta in zip(op.output_names, outputs, strict=True) if meta]
        run = functools.partial(run_op, op, place=place, variant=variant, fallback=fallback)
        run = functools.partial(run, outputs=names, **call.attrs)
        plan.in_memory_order = keeping_order(wanted, get_backend(place.device), run)
    return plan


def _may_be_permuted(sources: Sequence[Array | Place], place: Place) -> bool:
    """Are all the arrays on the place already, with at least one that may not be contiguous?"""
    arrays = [x for x in sources if not isinstance(x, Place | TensorMeta | None) and x.shape]
    if any(
        locate(x, place) != place or not get_backend(place.device).strides_of(x) for x in arrays
    ):
        return False
    return any(preparation(x, place, named=place) for x in arrays)


def _require_addressable(name: str, meta: TensorMeta) -> None:
    if meta.ndim > _MAX_RANK:
        raise InvalidArgumentError(
            f"{name} has rank {meta.ndim}, which is too large; the most is {_MAX_RANK}."
        )
    # NumPy counts the bytes even of an empty array, and a kernel may widen its elements.
    if math.prod(filter(None, meta.shape)) * _MAX_ITEMSIZE > sys.maxsize:
        raise InvalidArgumentError(f"{name} of shape {meta.shape} is too large to address.")


def _announce_fallback(op: str, device: str, dtype: str) -> None:
    if (op, device, dtype) not in _announced_fallbacks:
        message = f"{op}: no kernel for {dtype} on {device}, so it runs on {HOST}."
        warnings.warn(message, FallbackWarning, stacklevel=5)
        _announced_fallbacks.add((op, device, dtype))
