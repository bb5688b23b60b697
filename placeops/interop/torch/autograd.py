"""Runs a call so that torch can differentiate it, to any order.

A first derivative is the op's grad op. Any other, such as that of a grad op or through a saved
statistic, is the Program that `value_and_grad` would make, run op by op on tensors.
"""

import functools
import inspect
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from placeops.registry import InvalidArgumentError, NotFoundError, OpDef, listed
from placeops.registry.internal import axis_order, in_order, is_elementwise, wiring_of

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


class _BackwardPlan(NamedTuple):
    """What the backward pass of a call needs, given which of its inputs require grad."""

    asked: tuple[str, ...]
    """The inputs whose gradients to compute."""
    by_grad_op: bool
    """Does the grad op give them all? If not, they come through the composite."""
    names: tuple[str, ...]
    """The inputs and outputs to save."""
    constants: tuple[str, ...]
    """The outputs that have no derivative."""


@functools.lru_cache(1024)
def _backward_plan(op: OpDef, requires_grad: tuple[bool, ...]) -> _BackwardPlan:
    gradient, tracked = op.gradient, itertools.compress(op.input_names, requires_grad)
    asked = tuple(name for name in tracked if name not in op.shape_only)
    by_grad_op = gradient is not None and set(asked) <= set(gradient.wrt)
    held = op.output_names if op.stop_gradient else gradient.substitute.values() if gradient else ()
    return _BackwardPlan(asked, by_grad_op, _read_later(op, by_grad_op), tuple(held))


def _read_later(op: OpDef, by_grad_op: bool) -> tuple[str, ...]:
    """The inputs and outputs whose values some derivative may read."""
    gradient, names = op.gradient, op.input_names + op.output_names
    inputs = [name for name in op.input_names if name not in op.shape_only]
    if gradient is None:
        return tuple(inputs)
    read = set(wiring_of(op).sources) - set(gradient.shape_only)
    statistics = set(op.output_names) & read - {*gradient.of, *gradient.substitute.values()}
    if not by_grad_op or (statistics and not gradient.saved_rule):  # through the composite
        read.update(inputs)
    if gradient.saved_rule:
        read.update(inspect.signature(gradient.saved_rule).parameters)
    return tuple(name for name in names if name in read)


def save(ctx: Any, call: Call, inputs: Tensors, results: Tensors) -> None:
    op = call.op
    saving = _backward_plan(op, tuple([x is not None and x.requires_grad for x in inputs]))
    known = dict(zip(op.input_names + op.output_names, (*inputs, *results), strict=True))
    ctx.call, ctx.saving, ctx.device = call, saving, device_of(inputs)
    ctx.forms = {name: (x.shape, x.dtype) for name, x in known.items() if x is not None}
    ctx.save_for_backward(*map(known.get, saving.names))
    if saving.constants:
        ctx.mark_non_differentiable(*[known[x] for x in saving.constants if x in ctx.forms])
    ctx.set_materialize_grads(False)


def gradients(ctx: Any, cotangents: Tensors) -> Tensors:
    """The gradient of each input, or None."""
    call, op, saving = ctx.call, ctx.call.op, ctx.saving
    known = dict(zip(saving.names, ctx.saved_tensors, strict=True))
    pairs = zip(op.output_names, cotangents, strict=True)
    given = {name: x for name, x in pairs if x is not None and name in ctx.forms}
    if not (given and saving.asked):
        found: Mapping[str, Any] = {}
    elif saving.by_grad_op and given.keys() <= set(op.gradient.of):
        found = _by_grad_op(ctx, known, given)
    else:
        found = pull_back_on_tensors(apply, call, ctx.forms, known, given, saving.asked)
    return [found.get(name) for name in op.input_names]


def _by_grad_op(ctx: Any, known: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    call, wiring = ctx.call, wiring_of(ctx.call.op)
    if missing := [x for x in (*wiring.saved_outputs, *wiring.gradient.of) if x not in ctx.forms]:
        raise InvalidArgumentError(
            f"{call.op.name}: its gradient needs {listed(missing)}, which the call left out.\n"
            "If it was exported or traced, do that again with inputs that require grad."
        )
    for name in wiring.gradient.shape_only:
        known[name] = (form := ctx.forms.get(name)) and stand_in(form[0], form[1], ctx.device)
    for name in set(wiring.gradient.of) - given.keys():
        given[name] = torch.zeros(ctx.forms[name][0], dtype=ctx.forms[name][1], device=ctx.device)
    inputs = [*map(known.get, wiring.sources), *map(given.get, wiring.gradient.of)]
    attrs, options = wiring.grad_attrs(call.attrs), wiring.grad_options(call.options)
    wanted = [f"{name}_grad" for name in ctx.saving.asked]
    results = apply(Call(wiring.grad_op, attrs, options, wanted), inputs)
    return dict(zip(wiring.gradient.wrt, results, strict=True))
