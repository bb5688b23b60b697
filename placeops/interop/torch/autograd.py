"""Runs a call so that torch can differentiate it, to any order.

Where `choose_gradient` asks for the grad op alone, that is one call. Any other derivative, such as
that of a grad op or of a saved statistic, is the Program that `value_and_grad` would make.
"""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from placeops.registry import InvalidArgumentError, NotFoundError, OpDef, listed
from placeops.registry.internal import (
    axis_order,
    choose_gradient,
    in_order,
    is_elementwise,
    wiring_of,
)

from .batching import apply_batched
from .call import Call, Tensors, device_of, stand_in
from .exchange import have_memory, in_dual_level, is_wrapper, run_on_tensors
from .library import keywords_of, received
from .pullback import pull_back_on_tensors


def apply(call: Call, inputs: Tensors) -> Any:
    """Runs the call by the route that torch's state needs. Gives a result or None per output."""
    if in_dual_level():
        return _Op.apply(call, *inputs)
    if have_memory(inputs):
        if is_tracked(call.op, inputs):
            return _EagerOp.apply(call, *inputs)
        return run_on_tensors(call, inputs)
    # A torch op's results are contiguous, so it gets the axes in their order in memory.
    if not all(x is None or x.is_contiguous() for x in inputs) and is_elementwise(
        found := call.infer(inputs)
    ):
        shape = next(filter(None, found.outputs)).shape
        if order := axis_order(shape, inputs, torch.Tensor.stride):
            return in_order(order, torch.permute, functools.partial(apply, call), inputs)
    if any(map(is_wrapper, inputs)) or (is_tracked(call.op, inputs) and not torch.jit.is_tracing()):
        return _Op.apply(call, *inputs)
    return dispatched(call, inputs)


def is_tracked(op: OpDef, inputs: Tensors) -> bool:
    recording = torch.is_grad_enabled() and not op.stop_gradient
    return recording and any(each is not None and each.requires_grad for each in inputs)


def no_forward_mode(op: OpDef) -> NotFoundError:
    return NotFoundError(
        f"{op.name}: ops have no forward-mode derivative.\n"
        "Use reverse mode, as in torch.func.jacrev(jacrev(f)) for a Hessian."
    )


def dispatched(call: Call, inputs: Tensors) -> Tensors:
    from .registration import torch_op  # whose ops are in turn differentiated here

    return received(call, inputs, torch_op(call.op)(*inputs, **keywords_of(call)))


class _Op(torch.autograd.Function):
    """A call for autograd. A torch op's own derivative is slower, and torch.func cannot use it."""

    @staticmethod
    def forward(*arguments: Any) -> Tensors:
        call, *inputs = arguments
        return tuple((run_on_tensors if have_memory(inputs) else dispatched)(call, inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensors) -> None:
        save(ctx, inputs[0], inputs[1:], output)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> Tensors:
        return None, *gradients(ctx, cotangents)

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> None:
        raise no_forward_mode(ctx.call.op)

    @staticmethod
    def vmap(info: Any, dims: Sequence[int | None], call: Call, *inputs: Any) -> Any:
        return tuple(map(tuple, apply_batched(apply, call, inputs, dims[1:], info.batch_size)))


class _EagerOp(_Op):
    """`_Op` for inputs that are known to have memory, which saves checking them again."""

    @staticmethod
    def forward(*arguments: Any) -> Tensors:
        return tuple(run_on_tensors(arguments[0], arguments[1:]))


for _forward in (_Op.forward, _EagerOp.forward):  # torch inspects it on every call
    vars(_forward)["__signature__"] = inspect.signature(_forward)


def tracked_names(op: OpDef, inputs: Tensors) -> tuple[str, ...]:
    pairs = zip(op.input_names, inputs, strict=True)
    return tuple([name for name, x in pairs if x is not None and x.requires_grad])


def save(ctx: Any, call: Call, inputs: Tensors, results: Tensors) -> None:
    """Saves what the backward pass may read, whichever of the results get cotangents."""
    op = call.op
    known = dict(zip(op.input_names + op.output_names, (*inputs, *results), strict=True))
    ctx.forms = {name: (x.shape, x.dtype) for name, x in known.items() if x is not None}
    computed = tuple([name for name in op.output_names if name in ctx.forms])
    choice = choose_gradient(op, computed, tracked_names(op, inputs))
    ctx.call, ctx.choice, ctx.device = call, choice, device_of(inputs)
    ctx.save_for_backward(*map(known.get, choice.reads))
    if len(choice.of) < len(computed):
        ctx.mark_non_differentiable(*[known[name] for name in computed if name not in choice.of])
    ctx.set_materialize_grads(False)


def gradients(ctx: Any, cotangents: Tensors) -> Tensors:
    """The gradient of each input, or None."""
    call, op = ctx.call, ctx.call.op
    known = dict(zip(ctx.choice.reads, ctx.saved_tensors, strict=True))
    pairs = zip(op.output_names, cotangents, strict=True)
    given = {name: x for name, x in pairs if x is not None and name in ctx.choice.of}
    choice = choose_gradient(op, tuple(given), ctx.choice.wrt)
    if missing := [name for name in choice.needed_outputs if name not in ctx.forms]:
        raise InvalidArgumentError(
            f"{op.name}: its gradient needs {listed(missing)}, which the call left out.\n"
            "If it was exported or traced, do that again with inputs that require grad."
        )
    if not choice.terms:
        found: Mapping[str, Any] = {}
    elif choice.is_grad_op:
        found = _by_grad_op(ctx, known, given)
    else:
        found = pull_back_on_tensors(apply, call, ctx.forms, known, given, choice.wrt)
    return [found.get(name) for name in op.input_names]


def _by_grad_op(ctx: Any, known: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    call, wiring = ctx.call, wiring_of(ctx.call.op)
    for name in wiring.gradient.shape_only:
        known[name] = (form := ctx.forms.get(name)) and stand_in(form[0], form[1], ctx.device)
    for name in set(wiring.gradient.of) - given.keys():
        given[name] = torch.zeros(ctx.forms[name][0], dtype=ctx.forms[name][1], device=ctx.device)
    inputs = [*map(known.get, wiring.sources), *map(given.get, wiring.gradient.of)]
    attrs, options = wiring.grad_attrs(call.attrs), wiring.grad_options(call.options)
    wanted = [f"{name}_grad" for name in ctx.choice.wrt]
    results = apply(Call(wiring.grad_op, attrs, options, wanted), inputs)
    return dict(zip(wiring.gradient.wrt, results, strict=True))
