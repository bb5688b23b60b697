"""Derives the schema and InferShape of `<op>_grad` from a `Gradient` declaration."""

import copy
import functools
from typing import Any

from .attrs import Attr
from .errors import listed, require
from .inference import infer_outputs
from .meta import TensorMeta, require_shape
from .schema import Gradient, Input, OpDef, Output, Slot
from .split import derive_grad_split


def grad_aliases(slot: Slot) -> tuple[str, ...]:
    return tuple(f"{alias}@GRAD" for alias in slot.aliases)


def derive_grad_op(forward: OpDef, gradient: Gradient) -> OpDef:
    _check_wiring(forward, gradient)
    slots = {slot.name: slot for slot in (*forward.inputs, *forward.outputs)}
    saved = [
        Input(
            slot.name,
            slot.doc,
            optional=slot.optional and isinstance(slot, Input),
            dtype=slot.dtype,
            aliases=slot.aliases,
        )
        for slot in (slots[name] for name in gradient.reads)
    ]
    cotangents = [
        Input(
            f"{slot.name}_grad",
            f"The loss's gradient with respect to {slot.name}.",
            dtype=slot.dtype,
            aliases=grad_aliases(slot),
        )
        for slot in (slots[name] for name in gradient.of)
    ]
    outputs = [
        Output(
            f"{slot.name}_grad",
            f"Shape and dtype of {slot.name}.",
            optional=slot.optional,
            aliases=grad_aliases(slot),
        )
        for slot in (slots[name] for name in gradient.wrt)
    ]
    inputs = (*saved, *cotangents)
    inherited = [case for case in forward.cases if case.inherited and case.kind != "invalid"]
    return OpDef(
        name=f"{forward.name}_grad",
        doc=gradient.doc or f"The gradient of {forward.name}.",
        inputs=inputs,
        attrs=tuple(_for_gradient(attr, gradient) for attr in forward.attrs),
        outputs=tuple(outputs),
        dtypes=forward.dtypes,
        key=forward.key if forward.key in gradient.reads else inputs[0].name,
        infer_shape=gradient.infer_shape or functools.partial(_infer_grad, forward, gradient),
        split=gradient.split or derive_grad_split(forward, gradient),
        aliases=tuple(f"{alias}_grad" for alias in forward.aliases),
        forward=forward,
        cases=(*inherited, *gradient.cases),
        accuracy=gradient.accuracy,
    )


def _for_gradient(attr: Attr, gradient: Gradient) -> Attr:
    """An axis of an input that is not read becomes an axis of the tensor shaped like it."""
    if (of := getattr(attr, "of", "")) in gradient.shaped_like:
        attr = copy.copy(attr)
        vars(attr)["of"] = gradient.shaped_like[of]
    return attr


def _check_wiring(forward: OpDef, gradient: Gradient) -> None:
    inputs, outputs = forward.input_names, forward.output_names
    for field, names, known in [
        ("of", gradient.of, outputs),
        ("wrt", gradient.wrt, inputs),
        ("reads", gradient.reads, inputs + outputs),
        ("shaped_like", gradient.shaped_like, inputs),
        ("shaped_like", gradient.shaped_like.values(), tuple(gradient.reads)),
        ("substitute", gradient.substitute, inputs),
        ("substitute", gradient.substitute.values(), outputs),
        ("override", gradient.override, tuple(attr.name for attr in forward.attrs)),
        ("project", gradient.project, inputs),
    ]:
        require(not isinstance(names, str), f"the gradient's `{field}` must be a list of names.")
        for name in names:
            require(name in known, f"the gradient's `{field}` names {name!r}; use {listed(known)}.")
    require(
        gradient.of and gradient.wrt, "a gradient needs an output in `of` and an input in `wrt`."
    )
    for attr in forward.attrs:
        if attr.name in gradient.override:
            attr.check(gradient.override[attr.name])
    unread = [name for name in inputs if name not in (*gradient.reads, *gradient.shaped_like)]
    require(
        gradient.infer_shape or not unread,
        f"the gradient does not read {listed(unread)}, so it needs shaped_like or an infer_shape.",
    )


def _infer_grad(forward: OpDef, gradient: Gradient, /, *metas: Any, **attrs: Any) -> Any:
    """Infer the forward call again, and hold saved outputs and cotangents to its results."""
    names = [*gradient.reads, *(f"{name}_grad" for name in gradient.of)]
    given: dict[str, TensorMeta] = dict(zip(names, metas, strict=True))
    given |= {name: given[twin] for name, twin in gradient.shaped_like.items()}
    primals = tuple(given[name] for name in forward.input_names)
    results = infer_outputs(forward, given[forward.key].dtype, primals, attrs)
    for output, result in zip(forward.output_names, results, strict=True):
        for name in (output, f"{output}_grad"):
            if result is not None and name in given:
                require_shape(name, given[name], result.shape, f"as {forward.name} gives {output}")
    gradients = tuple(given[name] for name in gradient.wrt)
    return gradients if len(gradients) > 1 else gradients[0]
