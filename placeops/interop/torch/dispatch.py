"""`run_op` for tensors: checks the call, and decides whether autograd must see it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.forward_ad import unpack_dual
from torch.fx.experimental.proxy_tensor import get_proxy_mode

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
from placeops.registry.autodiff import wiring_of
from placeops.registry.inference import bind, blame, infer, shown_outputs

from .autograd import Call, run_tracked
from .exchange import Tensors, device_of, metas_of_tensors, run_on_tensors

_FLOAT = as_dtype("float32")


def run_op(
    op: str,
    /,
    *inputs: torch.Tensor | None,
    place: str | Place | None = None,
    outputs: Sequence[str] | None = None,
    variant: str | None = None,
    fallback: str | None = None,
    **arguments: Any,
) -> Any:
    """Run an op as `placeops.run_op` does, on torch tensors and with autograd.

    The inputs share one device, cpu or cuda, and the results are tensors on it. With a `place`
    elsewhere, inputs are copied there and results back. The options hold for the backward pass.
    """
    options = {"place": place, "variant": variant, "fallback": fallback}
    return _run_eagerly(op, inputs, arguments, outputs, options)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run_eagerly(
    name: str,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    outputs: Sequence[str] | None,
    options: dict[str, Any],
) -> Any:
    op = get_op(name)
    with blame(op):
        op, inputs, attrs = bind(op, args, kwargs)
        require(inputs, "it has no input to take a device from; use torch's own function.")
        if any(slot.variadic for slot in op.outputs):
            op = infer(op, metas_of_tensors(op, inputs), attrs).op
        shown = shown_outputs(op, outputs)
    _refuse_transforms(op)
    device = device_of(op, inputs)
    if not _needs_tracking(op, inputs) or set(shown).isdisjoint(wiring_of(op).gradient.of):
        keywords = {**options, **attrs, "outputs": None if outputs is None else sorted(shown)}
        return op.pack(run_on_tensors(op, inputs, device, keywords))

    wiring = wiring_of(op)
    computed = sorted({*shown, *wiring.saved_outputs, *wiring.gradient.of})
    results = run_tracked(Call(wiring, device, options, attrs, computed), inputs)
    pairs = zip(op.output_names, results, strict=True)
    return op.pack([result if output in shown else None for output, result in pairs])


def _refuse_transforms(op: OpDef) -> None:
    if torch.jit.is_tracing() or get_proxy_mode() is not None:
        raise InvalidArgumentError(
            f"{op.name}: torch.jit.trace and make_fx would record the result as a constant.\n"
            "Use torch.compile."
        )
    if torch._C._are_functorch_transforms_active():
        raise InvalidArgumentError(
            f"{op.name}: torch.func cannot transform this op.\nUse torch.autograd."
        )


def _needs_tracking(op: OpDef, inputs: Tensors) -> bool:
    """Does torch expect a gradient? One that the op cannot give is an error, and never 0."""
    recording, tracked = torch.is_grad_enabled() and not op.stop_gradient, False
    for name, tensor in zip(op.input_names, inputs, strict=True):
        if tensor is None:
            continue
        if unpack_dual(tensor).tangent is not None:
            raise NotFoundError(
                f"{op.name}: {name} has a tangent, but ops have no forward-mode derivative."
            )
        if recording and tensor.requires_grad:
            if not any(is_inexact(slot.dtype.allowed(_FLOAT)[0]) for slot in op.outputs):
                continue  # a mask or an index has no gradient to miss
            if op.gradient is None or name not in op.gradient.wrt:
                has = (
                    f"a gradient only for {listed(op.gradient.wrt)}"
                    if op.gradient
                    else "no gradient"
                )
                raise NotFoundError(
                    f"{op.name}: {name} requires grad, but this op declares {has}.\n"
                    f"Pass {name}.detach(), or call it under torch.no_grad()."
                )
            tracked = True
    return tracked
