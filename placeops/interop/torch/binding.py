"""Checks a call on tensors, and decides what it computes. The result is kept by signature."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from placeops.program.cache import LRUCache
from placeops.registry import (
    InvalidArgumentError,
    NotFoundError,
    OpDef,
    as_dtype,
    is_inexact,
    listed,
    require,
)
from placeops.registry.internal import (
    bind,
    brief,
    check_options,
    choose_gradient,
    fill_literals,
    is_literal,
    name_in_errors,
    parse_place,
    plan_cache,
    shown_outputs,
    signature_of,
    wiring_of,
)

from .autograd import is_tracked, tracked_names
from .call import Call, Tensors, device_of, inferred, is_half_tensor, meta_of, torch_dtype
from .exchange import PLAIN_TYPES, is_traced, is_wrapper
from .pullback import copied

_FLOAT = as_dtype("float32")
_SYMBOLIC = {torch.SymInt: 1, torch.SymFloat: 0.5, torch.SymBool: True}
"""A plain number for each of the compiler's symbolic ones, to stand in while a dtype is chosen."""


class Binding(NamedTuple):
    call: Call
    shown: set[str]
    """The outputs that the caller asked for. The call also computes those that autograd saves."""
    saves: bool
    """Will autograd save an output for the grad op that an attribute may turn off?"""


_bindings = LRUCache[Binding]()


def bound(
    op: OpDef,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    outputs: Sequence[str] | None,
    options: tuple[Any, Any, Any],
) -> tuple[Binding, Tensors]:
    """The checked call, and each input or None. `options` are place, variant and fallback."""
    signature = _signature(op, args, kwargs, outputs, options)
    try:
        binding = _bindings.get(signature)
    except TypeError:  # an unhashable option, which `_bind` refuses by name
        binding = signature = None
    if binding is not None:
        return binding, (*args, *[None] * (len(op.inputs) - len(args)))
    binding, inputs = _bind(op, args, kwargs, outputs, options)
    # An input may have come by keyword, and the length of a list of outputs depends on shapes.
    if signature is not None and len(binding.call.attrs) == len(kwargs) and binding.call.op is op:
        _bindings.put(signature, binding)
    return binding, inputs


def _signature(
    op: OpDef, args: Sequence[Any], kwargs: Mapping[str, Any], outputs: Any, options: Any
) -> Hashable | None:
    """The cache key for `_bind`, or None if it may convert an input. Shapes are checked later."""
    key = [op, options, plan_cache.generation, torch.is_grad_enabled()]
    for x in args:
        if x is not None and type(x) not in PLAIN_TYPES:
            return None
        key.append(
            x is not None
            and (x.dtype, x.requires_grad, x.device, x.layout, x.is_nested, is_wrapper(x))
        )
    if is_traced(args) or torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
        return None
    return signature_of(tuple(key), (), kwargs, outputs)


def _bind(
    op: OpDef, args: Sequence[Any], kwargs: Mapping[str, Any], outputs: Any, options: Any
) -> tuple[Binding, Tensors]:
    place, variant, fallback = options
    kwargs = {  # an attribute is a plain float, so torch compiles for each value
        k: float(x) if isinstance(x, torch.SymFloat) and k not in op.input_names else x
        for k, x in kwargs.items()
    }
    with name_in_errors(op):
        check_options(variant, fallback)
        place = None if place is None else str(parse_place(place))
        op, values, attrs = bind(op, args, kwargs)
        inputs = _tensors(op, values)
        if (kind := device_of(inputs).type) != "meta" and torch.is_autocast_enabled(kind):
            inputs = _autocast(op, inputs, attrs)
        if any(slot.variadic for slot in op.outputs):
            op = inferred(op, inputs, attrs).op
        shown = shown_outputs(op, outputs)
    computed, saves = set(shown), False
    if is_recorded := is_tracked(op, inputs):
        _require_derivatives(op, inputs, attrs)
    # A traced program may be differentiated later, and vmap's tensors hide that they require grad.
    if op.gradient and (is_recorded or is_traced(inputs) or any(map(is_wrapper, inputs))):
        of = tuple(name for name in op.output_names if name in shown)
        choice = choose_gradient(op, of, tuple(op.gradient.wrt))
        computed.update(choice.needed_outputs)
        optional = {slot.name for slot in op.outputs if slot.optional}
        by_grad_op = is_recorded and not shown.isdisjoint(op.gradient.of)
        saves = by_grad_op and not optional.isdisjoint(wiring_of(op).saved_outputs)
    options = {"place": place, "variant": variant, "fallback": fallback}
    call = Call(op, attrs, options, [name for name in op.output_names if name in computed])
    return Binding(call, shown, saves), inputs


def _tensors(op: OpDef, values: Sequence[Any]) -> Tensors:
    """The inputs as dense tensors on one device. Numbers and lists take the dtype that fits."""
    given, values = values, [_SYMBOLIC.get(type(x), x) for x in values]
    for name, value in zip(op.input_names, values, strict=True):
        if value is not None and not is_literal(value) and (problem := problem_with(value)):
            raise InvalidArgumentError(f"{name} {problem}.")
    devices = {each.device for each in values if isinstance(each, torch.Tensor)}
    require(devices, "it has no input to take a device from; use torch's own function.")
    if len(devices) > 1:
        raise InvalidArgumentError(
            f"the inputs live on different devices: {listed(sorted(map(str, devices)))}."
            "\nMove them to one with Tensor.to."
        )
    if not any(map(is_literal, values)):
        return values
    filled = fill_literals(op, [meta_of(x) if isinstance(x, torch.Tensor) else x for x in values])
    device, tensors = devices.pop(), list(values)
    for k, (x, array) in enumerate(zip(given, filled, strict=True)):
        if type(x) in _SYMBOLIC:
            tensors[k] = torch.full((), x, dtype=torch_dtype(array.dtype), device=device)
        elif is_literal(x):
            tensors[k] = copied(array, device)
    return tensors


def problem_with(value: Any) -> str | None:
    """Why a value cannot be an input, as a sentence without its subject; None if it can."""
    if isinstance(value, torch.fx.Proxy):
        return (
            "is a Proxy, and torch.fx.symbolic_trace cannot trace placeops' ops.\n"
            "Use torch.export.export or make_fx, which also give an FX graph"
        )
    if not isinstance(value, torch.Tensor):
        return f"must be a torch tensor, got {brief(value)} ({type(value).__name__})"
    if value.is_nested:
        return "is a nested tensor; pass its parts one at a time"
    if value.layout is not torch.strided:
        return f"has layout {value.layout}; pass a dense tensor, as from to_dense()"
    return None


def _autocast(op: OpDef, inputs: Tensors, attrs: dict[str, Any]) -> Tensors:
    """Under autocast, widens 16-bit inputs to float32 if the op would refuse their mixed dtypes."""
    try:
        inferred(op, inputs, attrs)
    except InvalidArgumentError:
        return [x.float() if x is not None and is_half_tensor(x) else x for x in inputs]
    return inputs


def _require_derivatives(op: OpDef, inputs: Tensors, attrs: dict[str, Any]) -> None:
    """Refuses now, and not only in the backward pass, an input whose gradient cannot be had."""
    gradient = op.gradient
    floats = [slot.name for slot in op.outputs if is_inexact(slot.dtype.allowed(_FLOAT)[0])]
    for name in tracked_names(op, inputs):
        choice = choose_gradient(op, tuple(gradient.of if gradient else floats), (name,))
        if not (choice.is_grad_op or choice.is_possible(inferred(op, inputs, attrs).dtype)):
            has = f"a gradient only for {listed(gradient.wrt)}" if gradient else "no gradient"
            raise NotFoundError(
                f"{op.name}: {name} requires grad, but this op declares {has}.\n"
                f"Pass {name}.detach(), or call it under torch.no_grad()."
            )
