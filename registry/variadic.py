"""Turns an op with lists of tensors into an ordinary op, once the lists' lengths are known.

concat of three tensors is a call of an op with the inputs x0, x1 and x2, so nothing that handles a
call needs to know of lists. Only the op's own functions and its kernels see them.
"""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from .attrs import Attr
from .schema import Gradient, OpDef


def with_lengths(op: OpDef, lengths: Mapping[str, int]) -> OpDef:
    """The op with these variadic slots numbered. `x` also stands for a grad op's `x_grad`."""
    known = op.lengths | dict(lengths)
    if op.forward:
        known = {name.removesuffix("_grad"): length for name, length in known.items()}
    return _numbered(op.generic or op, tuple(sorted(known.items()))) if known else op


@functools.lru_cache(maxsize=1024)
def _numbered(op: OpDef, lengths: tuple[tuple[str, int], ...]) -> OpDef:
    members = {name: tuple(f"{name}{k}" for k in range(length)) for name, length in lengths}
    if op.forward:
        members |= {f"{name}_grad": tuple(f"{x}_grad" for x in members[name]) for name in members}

    def names(listed: Iterable[str]) -> tuple[str, ...]:
        return tuple(member for name in listed for member in members.get(name, (name,)))

    def slots(declared: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(
            replace(slot, name=name, variadic=False, aliases=()) if slot.name in members else slot
            for slot in declared
            for name in names([slot.name])
        )

    def attr(declared: Attr) -> Attr:
        if (of := getattr(declared, "of", "")) in members:
            declared = copy.copy(declared)
            vars(declared)["of"] = members[of][0]
        return declared

    def gradient(of: Gradient) -> Gradient:
        lists: dict[str, Any] = {
            field: names(getattr(of, field)) for field in ("of", "wrt", "reads", "shape_only")
        }
        return replace(of, **lists)

    def infer_shape(*inputs: Any, **attrs: Any) -> Any:
        returned = op.infer_shape(*flat.grouped(inputs), **attrs)
        if not any(name in members for name in op.output_names):
            return returned
        values = tuple(flat.spread(op.unpack(returned)).values())
        return values[0] if len(values) == 1 else values

    def split(*inputs: Any, **attrs: Any) -> Any:
        assert op.split is not None
        found = op.split(*flat.grouped(inputs), **attrs)
        axes = {name: labels for key, labels in found.axes.items() for name in names([key])}
        return replace(found, axes=axes, sums=names(found.sums))

    flat = replace(
        op,
        inputs=slots(op.inputs),
        outputs=slots(op.outputs),
        attrs=tuple(map(attr, op.attrs)),
        key=names([op.key])[0],
        infer_shape=infer_shape,
        split=op.split and split,
        gradient=op.gradient and gradient(op.gradient),
        forward=op.forward and _numbered(op.forward, lengths),
        generic=op,
        members=members,
    )
    return flat


def taking_flat_inputs(op: OpDef, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Adapts a kernel that takes the op's declared inputs to take its numbered ones."""
    declared = (op.generic or op).inputs
    if len(declared) == 1 and declared[0].name in op.members:  # as concat's, which is common
        return lambda *inputs: kernel(inputs)
    return (lambda *inputs: kernel(*op.grouped(inputs))) if op.members else kernel
