"""`run_op` for tensors: a short way for plain calls, and the checks of all others."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from placeops.kernels.cpu.threads import borrowed_threads
from placeops.registry import (
    InvalidArgumentError,
    NotFoundError,
    OpDef,
    Place,
    as_dtype,
    get_op,
    is_inexact,
    listed,
    require,
)
from placeops.registry import run_op as run_on_arrays
from placeops.registry.internal import (
    bind,
    blame,
    brief,
    check_options,
    composite_of,
    fill_literals,
    is_literal,
    parse_place,
    shown_outputs,
    wiring_of,
)

from .autograd import apply, is_tracked
from .call import Call, Tensors, device_of, inferred, meta_of, torch_dtype
from .exchange import (
    OPENMP,
    PLAIN_TYPES,
    TorchOutOfMemoryError,
    from_numpy,
    in_dual_level,
    is_watched,
    to_numpy,
)
from .pullback import as_tensor

_FLOAT = as_dtype("float32")
_SCALARS = frozenset({int, float, bool, str, type(None)})
_SYMBOLIC = {torch.SymInt: 1, torch.SymFloat: 0.5, torch.SymBool: True}
"""Numbers that stand for a compiler's own while their dtype is chosen."""
_SIXTEEN_BIT = (torch.float16, torch.bfloat16)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def run_op(
    op: str,
    /,
    *inputs: Any,
    place: str | Place | None = None,
    outputs: Sequence[str] | None = None,
    variant: str | None = None,
    fallback: str | None = None,
    **arguments: Any,
) -> Any:
    """Run an op as `placeops.run_op` does, on torch tensors and with autograd.

    The inputs share one device, cpu, cuda or meta, and the results are tensors on it. With a
    `place` elsewhere, inputs are copied there and results back. The options hold for the backward
    pass.
    """
    definition = get_op(op)
    if place is None and _has_plain_results(definition) and (arrays := _arrays(inputs, arguments)):
        token = borrowed_threads.set(OPENMP)
        try:
            result = run_on_arrays(
                definition,
                *arrays,
                outputs=outputs,
                variant=variant,
                fallback=fallback,
                **arguments,
            )
            if not isinstance(result, tuple):
                return None if result is None else from_numpy(result)
            return tuple.__new__(type(result), [x if x is None else from_numpy(x) for x in result])
        except MemoryError as error:
            raise TorchOutOfMemoryError.of(definition, error) from error
        except InvalidArgumentError:
            if not torch.is_autocast_enabled("cpu"):
                raise
        finally:
            borrowed_threads.reset(token)
    with blame(definition):
        check_options(variant, fallback)
        named = None if place is None else str(parse_place(place))
    options = {"place": named, "variant": variant, "fallback": fallback}
    return _run_checked(definition, inputs, arguments, outputs, options)


@functools.lru_cache(1024)
def _has_plain_results(op: OpDef) -> bool:
    return not (op.returns_view or any(slot.variadic for slot in op.outputs))


def _arrays(inputs: Sequence[Any], arguments: dict[str, Any]) -> list[Any] | None:
    """The inputs as NumPy arrays, if they are plain cpu tensors and torch need not see the call."""
    for value in arguments.values():
        if type(value) not in _SCALARS and not (type(value) is tuple and int in map(type, value)):
            return None
    if is_watched(inputs) or in_dual_level():
        return None
    arrays, is_recording = list[Any](), torch.is_grad_enabled()
    try:
        for x in inputs:
            if x is None:
                arrays.append(x)
            elif type(x) not in PLAIN_TYPES or (is_recording and x.requires_grad):
                return None
            elif x.data_ptr() > x.storage_offset() * 16 and not (x.is_neg() or x.is_conj()):
                arrays.append(to_numpy(x))
            else:  # its storage may have been freed, or not hold its values
                return None
    except (BufferError, RuntimeError, TypeError, ValueError):  # the long way says why
        return None
    return arrays


def _run_checked(
    op: OpDef,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    outputs: Sequence[str] | None,
    options: dict[str, Any],
) -> Any:
    kwargs = {  # an attribute is a plain float, so torch compiles for each value
        k: float(x) if isinstance(x, torch.SymFloat) and k not in op.input_names else x
        for k, x in kwargs.items()
    }
    with blame(op):
        op, values, attrs = bind(op, args, kwargs)
        inputs = _tensors(op, values)
        if (kind := device_of(inputs).type) != "meta" and torch.is_autocast_enabled(kind):
            inputs = _autocast(op, inputs, attrs)
        if any(slot.variadic for slot in op.outputs):
            op = inferred(op, inputs, attrs).op
        shown = shown_outputs(op, outputs)
    computed, constants = set(shown), set[str]()
    if is_recorded := is_tracked(op, inputs):
        _require_derivatives(op, inputs)
    # A traced program may be differentiated later, whatever requires grad now.
    if op.gradient and (is_recorded or is_watched(inputs)):
        constants = set(op.output_names) - set(op.gradient.of)
        if shown - constants:
            computed.update(wiring_of(op).saved_outputs, op.gradient.of)
    call = Call(op, attrs, options, [name for name in op.output_names if name in computed])
    results = dict(zip(op.output_names, _applied(call, inputs), strict=True))
    if is_recorded and constants and shown - constants:
        wiring_of(op).require_saved(results, attrs, "autograd")
    # Second derivatives pass through a saved statistic, but the caller's is a constant.
    results |= {
        name: results[name].detach() for name in constants & shown if results[name] is not None
    }
    return op.pack([result if name in shown else None for name, result in results.items()])


def _applied(call: Call, inputs: Tensors) -> Any:
    try:
        return apply(call, inputs)
    except (NotImplementedError, TypeError) as error:
        for name, x in zip(call.op.input_names, inputs, strict=True):
            if x is not None and type(x) not in PLAIN_TYPES and not torch.compiler.is_compiling():
                raise InvalidArgumentError(
                    f"{call.op.name}: {name} is a {type(x).__name__}, with no rule for this op."
                    "\nPass the plain tensor that it holds."
                ) from error
        raise


def _tensors(op: OpDef, values: Sequence[Any]) -> Tensors:
    """Dense tensors on one device, or None. Numbers and lists take the dtype that fits."""
    given, values = values, [_SYMBOLIC.get(type(x), x) for x in values]
    for name, value in zip(op.input_names, values, strict=True):
        if value is not None and not is_literal(value) and (problem := _problem_with(value)):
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
            tensors[k] = as_tensor(array, device)
    return tensors


def _problem_with(value: Any) -> str | None:
    if not isinstance(value, torch.Tensor):
        return f"must be a torch tensor, got {brief(value)} ({type(value).__name__})"
    if value.is_nested:
        return "is a nested tensor; pass its parts one at a time"
    if value.layout is not torch.strided:
        return f"has layout {value.layout}; pass a dense tensor, as from to_dense()"
    return None


def _autocast(op: OpDef, inputs: Tensors, attrs: dict[str, Any]) -> Tensors:
    """Autocast mixes dtypes. A call that the op would refuse gets float32 in place of 16 bits."""
    try:
        inferred(op, inputs, attrs)
    except InvalidArgumentError:
        return [x.float() if x is not None and x.dtype in _SIXTEEN_BIT else x for x in inputs]
    return inputs


def _require_derivatives(op: OpDef, inputs: Tensors) -> None:
    """One that the op cannot give is an error, and never 0."""
    gradient = op.gradient
    if not any(is_inexact(slot.dtype.allowed(_FLOAT)[0]) for slot in op.outputs):
        return  # a mask or an index has no gradient to miss
    for name, x in zip(op.input_names, inputs, strict=True):
        if x is None or not x.requires_grad or (gradient and name in gradient.wrt):
            continue
        if (gradient and gradient.substitute) or not composite_of(op, meta_of(x).dtype.name):
            has = f"a gradient only for {listed(gradient.wrt)}" if gradient else "no gradient"
            raise NotFoundError(
                f"{op.name}: {name} requires grad, but this op declares {has}.\n"
                f"Pass {name}.detach(), or call it under torch.no_grad()."
            )
