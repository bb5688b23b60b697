"""`run_op` for tensors. A call that torch need not see goes straight to the plain `run_op`."""

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from placeops.registry import Array, Attr, InvalidArgumentError, OpDef, Place, get_op
from placeops.registry import run_op as run_on_arrays
from placeops.registry.internal import wiring_of

from .autograd import apply
from .binding import Binding, bound
from .call import Call, Tensors
from .exchange import PLAIN_TYPES, as_torch_kernel, from_numpy, host_arrays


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
    allowed = _direct_keywords(definition) if place is None else None
    if allowed is not None and allowed.issuperset(arguments) and (arrays := host_arrays(inputs)):
        try:
            return as_torch_kernel(
                definition.name,
                _run_direct,
                definition,
                arrays,
                arguments,
                outputs,
                variant,
                fallback,
            )
        except InvalidArgumentError:
            if not torch.is_autocast_enabled("cpu"):  # or else wider inputs may mend the call
                raise
    return _run_bound(*bound(definition, inputs, arguments, outputs, (place, variant, fallback)))


def refuse_scripting() -> NoReturn:
    """torch.jit.script calls this, as `__prepare_scriptable__`, before it reads any source."""
    raise InvalidArgumentError(
        "torch.jit.script cannot compile placeops' ops and layers.\n"
        "Use torch.compile, torch.export.export or torch.jit.trace."
    )


run_op.__prepare_scriptable__ = refuse_scripting


@functools.lru_cache(1024)
def _direct_keywords(op: OpDef) -> frozenset[str] | None:
    """The op's attribute keywords. None if it gives views or lists, which `_run_direct` cannot."""
    if op.returns_view or any(slot.variadic for slot in op.outputs):
        return None
    return frozenset(word for word, each in op.keywords.items() if isinstance(each, Attr))


def _run_direct(
    op: OpDef, arrays: list[Array], attrs: dict[str, Any], outputs: Any, variant: Any, fallback: Any
) -> Any:
    result = run_on_arrays(
        op, *arrays, outputs=outputs, variant=variant, fallback=fallback, **attrs
    )
    if not isinstance(result, tuple):
        return None if result is None else from_numpy(result)
    return tuple.__new__(type(result), [x if x is None else from_numpy(x) for x in result])


def _run_bound(binding: Binding, inputs: Tensors) -> Any:
    call, op = binding.call, binding.call.op
    results = dict(zip(op.output_names, _applied(call, inputs), strict=True))
    if binding.saves:
        computed = [name for name, x in results.items() if x is not None]
        wiring_of(op).require_saved(computed, call.attrs, "autograd")
    return op.pack([x if name in binding.shown else None for name, x in results.items()])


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
