"""Defines the torch ops, each with its kernel, fake kernel, derivative and batching rule."""

import functools
import itertools
import threading
from typing import Any

import torch

from placeops.models.aten.entries import ENTRIES
from placeops.registry import OpDef, get_op, list_ops, listed, require, run_op
from placeops.registry.internal import with_lengths

from . import autograd, batching
from .call import device_of, torch_dtype
from .exchange import in_dual_level, run_on_tensors
from .library import OPTIONS, call_from, received, returned, schema_of
from .waits import may_wait

_LIBRARIES = {x: torch.library.Library(x, "FRAGMENT") for x in ("placeops", "placeops_user")}
_defined: dict[OpDef, Any] = {}
_defining = threading.Lock()


def torch_op(op: str | OpDef, /, **lengths: int) -> Any:
    """The op in `torch.ops`. It is defined now, if it is yours or takes or gives a list.

    `lengths` has that of each such list, by its name. The torch op has a slot for each tensor.
    """
    op = get_op(op)
    if (found := _defined.get(op)) is not None:
        return found
    lists = [slot.name for slot in (*op.inputs, *op.outputs) if slot.variadic]
    op = with_lengths(op, lengths) if set(lengths) <= set(lists) else op
    require(
        not _has_lists(op) and set(lengths) <= set(lists),
        f"{op.name}: torch_op takes the length of each of its lists, which are: {listed(lists)}.",
    )
    require(op.inputs, f"{op.name}: it has no input to take a device from.")
    with _defining:
        if op not in _defined:
            _defined[op] = _define(op)
    return _defined[op]


def _has_lists(op: OpDef) -> bool:
    return any(slot.variadic for slot in (*op.inputs, *op.outputs))


def _tags(op: OpDef) -> list[Any]:
    tags = [torch.Tag.pt2_compliant_tag]
    if hasattr(torch.Tag, "cudagraph_unsafe") and may_wait(op):  # torch 2.6 lacks the tag
        tags.append(torch.Tag.cudagraph_unsafe)
    return tags


def _define(op: OpDef) -> Any:
    namespace = "placeops" if op.builtin else "placeops_user"
    library, taken = _LIBRARIES[namespace], getattr(torch.ops, namespace)
    stem = "_".join([op.name, *map(str, op.lengths.values())])
    names = itertools.chain([stem], (f"{stem}_v{number}" for number in itertools.count(2)))
    name = next(each for each in names if not hasattr(taken, each))
    library.define(name + schema_of(op), tags=_tags(op))
    library.impl(name, functools.partial(_kernel, op), "CompositeExplicitAutograd")
    overload = getattr(taken, name).default
    torch.library.register_fake(overload, functools.partial(_fake_kernel, op), lib=library)
    torch.library.register_vmap(overload, functools.partial(_batched, op), lib=library)

    def setup_context(ctx: Any, inputs: Any, keyword_only_inputs: Any, output: Any) -> None:
        call = call_from(op, keyword_only_inputs)
        autograd.save(ctx, call, inputs, received(call, inputs, output))

    def backward(ctx: Any, *cotangents: Any) -> Any:
        return tuple(autograd.gradients(ctx, cotangents))

    torch.library.register_autograd(overload, backward, setup_context=setup_context, lib=library)
    keywords = dict.fromkeys([*(x.name.lower() for x in op.attrs), "outputs", *OPTIONS])
    ENTRIES.entry(f"{namespace}.{name}", **keywords)(functools.partial(_recorded, op))
    return overload


def _recorded(op: OpDef, /, *inputs: Any, **keywords: Any) -> Any:
    """Its entry, for a graph that our own back end compiles, or that is loaded."""
    call = call_from(op, {x.name: keywords.get(x.name.lower()) for x in op.attrs} | keywords)
    made = run_op(op, *inputs, outputs=call.outputs, **call.options, **call.attrs)
    empty = next(x for x in inputs if x is not None).full(0, (0,))
    return tuple(empty if x is None else x for x in op.unpack(made).values())


def _kernel(op: OpDef, /, *inputs: Any, **keywords: Any) -> Any:
    if in_dual_level():  # torch would drop a tangent without a word
        raise autograd.no_forward_mode(op)
    results = run_on_tensors(call_from(op, keywords), inputs)
    return returned([None if each is None else each.contiguous() for each in results], inputs)


def _fake_kernel(op: OpDef, /, *inputs: Any, **keywords: Any) -> Any:
    metas, device = call_from(op, keywords).infer(inputs).outputs, device_of(inputs)
    made = [x and torch.empty(x.shape, dtype=torch_dtype(x.dtype), device=device) for x in metas]
    return returned(made, inputs)


def _batched(op: OpDef, /, info: Any, dims: Any, *inputs: Any, **keywords: Any) -> Any:
    results, axes = batching.apply_batched(
        autograd.dispatched, call_from(op, keywords), inputs, dims, info.batch_size
    )
    return returned(results, inputs), axes[0] if len(axes) == 1 else tuple(axes)


# An exported program can be loaded only if its ops exist.
for _op in (get_op(name) for name in list_ops()):
    if _op.inputs and not _has_lists(_op):
        torch_op(_op)
