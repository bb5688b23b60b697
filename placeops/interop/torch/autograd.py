"""The node that joins an op to its grad op in torch's graph. It reads only the op's `Gradient`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from placeops.registry import NotFoundError, OpDef
from placeops.registry.autodiff import Wiring

from .exchange import Tensors, device_of, meta_of, run_on_tensors


class Call(NamedTuple):
    """All of a forward call but its tensors, which only `save_for_backward` may hold."""

    wiring: Wiring
    device: torch.device
    options: Mapping[str, Any]
    attrs: Mapping[str, Any]
    outputs: list[str]


def run_tracked(call: Call, inputs: Tensors) -> Tensors:
    results: Tensors = Placeops.apply(*inputs, call)
    return results[:-1]


class Placeops(torch.autograd.Function):
    """Its name shows in `grad_fn` and in profiles."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensors:
        *inputs, call = arguments
        wiring = call.wiring
        op, differentiable = wiring.forward, wiring.gradient.of
        keywords = {**call.options, **call.attrs, "outputs": call.outputs}
        results = run_on_tensors(op, inputs, call.device, keywords)
        known = dict(zip((*op.input_names, *op.output_names), (*inputs, *results), strict=True))
        wiring.require_saved(known, call.attrs, "autograd")

        # An empty extra output. Saved, it leads back to every input, even one that is not saved.
        anchor = torch.empty(0, device=call.device)
        shape_only = wiring.gradient.shape_only
        ctx.save_for_backward(*[known[x] for x in wiring.sources if x not in shape_only], anchor)
        ctx.metas = [None if known[x] is None else meta_of(known[x]) for x in shape_only]
        constants = [known[name] for name in op.output_names if name not in differentiable]
        ctx.mark_non_differentiable(*[each for each in constants if each is not None])
        ctx.set_materialize_grads(False)
        ctx.call = call
        ctx.input_names = [name for name in op.input_names if known[name] is not None]
        ctx.cotangent_forms = {
            name: (known[name].shape, known[name].dtype)
            for name in differentiable
            if known[name] is not None
        }
        return (*results, anchor)

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *output_grads: torch.Tensor | None) -> Tensors:
        call = ctx.call
        wiring = call.wiring
        op, grad_op = wiring.forward, wiring.grad_op
        *saved, anchor = ctx.saved_tensors
        given = dict(zip(op.output_names, output_grads[:-1], strict=True))
        if all(given[name] is None for name in wiring.gradient.of):
            return (None,) * (len(op.inputs) + 1)
        for name, (shape, dtype) in ctx.cotangent_forms.items():
            if given[name] is None:
                given[name] = torch.zeros(shape, dtype=dtype, device=call.device)

        inputs = [*saved, *ctx.metas, *[given[name] for name in wiring.gradient.of]]
        edges = zip(ctx.input_names, ctx.next_functions, strict=True)
        wanted = [f"{name}_grad" for name, (node, _) in edges if _is_awaited(node)]
        keywords = {
            **wiring.grad_options(call.options),
            **wiring.grad_attrs(call.attrs),
            "outputs": wanted,
        }
        if torch.is_grad_enabled():  # create_graph=True
            results = _Final.apply(grad_op, keywords, anchor, *inputs)
        else:
            results = _run_grad_op(grad_op, inputs, keywords)
        gradients = dict(zip(grad_op.output_names, results, strict=True))
        return (*[gradients.get(f"{name}_grad") for name in op.input_names], None)


def _run_grad_op(grad_op: OpDef, inputs: Tensors, keywords: Mapping[str, Any]) -> Tensors:
    return run_on_tensors(grad_op, inputs, device_of(grad_op, inputs), keywords)


def _is_awaited(node: Any) -> bool:
    """Will this pass use the gradient sent to `node`? `needs_input_grad` ignores `inputs=`."""
    if node is None:
        return False
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # torch will not say for a leaf that `autograd.grad` was asked about
        return True


class _Final(torch.autograd.Function):
    """A gradient that cannot be differentiated.

    `once_differentiable` watches only the cotangents, so a gradient penalty would silently be 0.
    """

    @staticmethod
    def forward(
        ctx: Any, grad_op: OpDef, keywords: Mapping[str, Any], anchor: torch.Tensor, *inputs: Any
    ) -> Tensors:
        ctx.grad_op = grad_op
        return tuple(_run_grad_op(grad_op, inputs, keywords))

    @staticmethod
    def backward(ctx: Any, *_: Any) -> None:
        raise NotFoundError(
            f"{ctx.grad_op.forward.name}: there is no second derivative, since "
            f"{ctx.grad_op.name} has no gradient.\n"
            "Detach the first derivative, or use torch's own op here."
        )
