"""Derives the schema and InferShape of `<op>_grad` from a `Gradient` declaration."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from .attrs import Attr
from .dtypes import ANY, COMPLEX_DTYPES, FLOAT32, FLOAT_DTYPES, is_inexact
from .errors import listed, require
from .inference import infer_outputs
from .meta import TensorMeta, require_shape
from .schema import Gradient, Input, OpDef, Output, Slot, Trait
from .split import derive_grad_split

_INEXACT = FLOAT_DTYPES + COMPLEX_DTYPES


def grad_aliases(slot: Slot) -> tuple[str, ...]:
    return tuple(f"{alias}@GRAD" for alias in slot.aliases)


def with_implied_fields(forward: OpDef, gradient: Gradient) -> Gradient:
    """The gradient with the fields that its rule implies."""
    if gradient.rule is None:
        return gradient
    require(callable(gradient.rule), "a gradient's rule must be a function.")
    inputs, outputs = forward.input_names, forward.output_names
    taken = inspect.signature(gradient.rule).parameters
    known = [*inputs, *outputs, *(f"{name}_grad" for name in outputs)]
    known += [*(f"{name}_shape" for name in inputs), *(attr.name for attr in forward.attrs)]
    for name, parameter in taken.items():
        require(
            name in known or parameter.kind is parameter.VAR_KEYWORD,
            f"the gradient's rule takes {name!r}; its parameters may be {listed(known)}.",
        )
    reads = gradient.reads or [name for name in inputs + outputs if name in taken]
    real = [slot.name for slot in forward.inputs if is_inexact(slot.dtype.allowed(FLOAT32)[0])]
    return replace(
        gradient,
        of=gradient.of or [name for name in outputs if f"{name}_grad" in taken],
        wrt=gradient.wrt or real,
        reads=reads,
        shape_only=[name for name in inputs if name not in reads],
    )


def call_rule(rule: Callable[..., Any], known: Mapping[str, Any], attrs: Mapping[str, Any]) -> Any:
    """Give a rule the tensors, shapes and attributes that it names."""
    shapes = {
        f"{name}_shape": [each.shape for each in x] if isinstance(x, tuple) else x.shape
        for name, x in known.items()
        if x is not None
    }
    offered = shapes | dict(known) | dict(attrs)
    parameters = inspect.signature(rule).parameters.values()
    named = {
        each.name: offered.get(each.name) for each in parameters if each.kind != each.VAR_KEYWORD
    }
    return rule(**(dict(attrs) if len(named) < len(parameters) else {}) | named)


def apply_rule(grad_op: OpDef, ctx: Any, /, *inputs: Any, **attrs: Any) -> Any:
    """The composite of a grad op that has a rule."""
    gradient = grad_op.forward.gradient if grad_op.forward else None
    assert gradient is not None
    assert gradient.rule is not None
    return call_rule(gradient.rule, dict(zip(grad_op.input_names, inputs, strict=True)), attrs)


def derive_grad_op(forward: OpDef, gradient: Gradient) -> OpDef:
    _check_wiring(forward, gradient)
    slots = {slot.name: slot for slot in (*forward.inputs, *forward.outputs)}
    saved = [
        Input(
            slot.name,
            "Only its shape is read." if slot.name in gradient.shape_only else slot.doc,
            variadic=slot.variadic,
            optional=slot.optional and isinstance(slot, Input),
            dtype=slot.dtype,
            aliases=slot.aliases,
        )
        for slot in (slots[name] for name in (*gradient.reads, *gradient.shape_only))
    ]
    cotangents = [
        Input(
            f"{slot.name}_grad",
            f"The loss's gradient with respect to {slot.name}.",
            dtype=slot.dtype,
            aliases=grad_aliases(slot),
            variadic=slot.variadic,
        )
        for slot in (slots[name] for name in gradient.of)
    ]
    outputs = [
        Output(
            f"{slot.name}_grad",
            f"Shape and dtype of {slot.name}.",
            optional=slot.optional,
            aliases=grad_aliases(slot),
            variadic=slot.variadic,
        )
        for slot in (slots[name] for name in gradient.wrt)
    ]
    inputs = (*saved, *cotangents)
    inherited = [case for case in forward.cases if case.inherited and case.kind != "invalid"]
    dtypes = tuple(name for name in forward.dtypes if not gradient.rule or name in _INEXACT)
    return OpDef(
        name=f"{forward.name}_grad",
        doc=gradient.doc or f"The gradient of {forward.name}.",
        inputs=inputs,
        attrs=tuple(_for_gradient(attr, gradient) for attr in forward.attrs),
        outputs=tuple(outputs),
        dtypes=dtypes,
        key=forward.key if forward.key in [slot.name for slot in saved] else inputs[0].name,
        infer_shape=gradient.infer_shape or functools.partial(_infer_grad, forward, gradient),
        split=gradient.split or derive_grad_split(forward, gradient),
        aliases=tuple(f"{alias}_grad" for alias in forward.aliases),
        forward=forward,
        cases=(*inherited, *gradient.cases),
        accuracy=gradient.accuracy,
        traits=forward.traits & (Trait.PURE | Trait.PRODUCT),
        builtin=forward.builtin,
    )


def _for_gradient(attr: Attr, gradient: Gradient) -> Attr:
    """The attribute for the grad op. An axis of an unread input refers to its `shaped_like`."""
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
        ("shape_only", gradient.shape_only, inputs),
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
    known = (*gradient.reads, *gradient.shape_only, *gradient.shaped_like)
    unread = [name for name in inputs if name not in known]
    require(
        gradient.infer_shape or not unread,
        f"the gradient does not read {listed(unread)}, so it needs shape_only, shaped_like "
        "or an infer_shape.",
    )


def _infer_grad(forward: OpDef, gradient: Gradient, /, *metas: Any, **attrs: Any) -> Any:
    """The grad op's InferShape: it checks saved outputs and cotangents against the forward one."""
    names = [*gradient.reads, *gradient.shape_only, *(f"{name}_grad" for name in gradient.of)]
    given: dict[str, Any] = dict(zip(names, metas, strict=True))
    given |= {name: given[twin] for name, twin in gradient.shaped_like.items()}
    primals = tuple(given[name] for name in forward.input_names)
    results = infer_outputs(forward, _as_list(given[forward.key])[0].dtype, primals, attrs)
    for slot, result in zip(forward.outputs, results, strict=True):
        why = f"as {forward.name} gives {slot.name}"
        for name in (slot.name, f"{slot.name}_grad"):
            if result is None or name not in given:
                continue
            found, expected = _as_list(given[name]), _as_list(result)
            require(len(found) == len(expected), f"{name} must be {len(expected)} tensors, {why}.")
            for meta, other in zip(found, expected, strict=True):
                require_shape(name, meta, other.shape, why)
                require(
                    slot.dtype is not ANY or meta.dtype == other.dtype,
                    f"{name} must have dtype {other.dtype} ({why}), got {meta.dtype}.",
                )
    gradients = tuple(given[name] for name in gradient.wrt)
    return gradients if len(gradients) > 1 else gradients[0]


def _as_list(value: TensorMeta | tuple[TensorMeta, ...]) -> tuple[TensorMeta, ...]:
    return value if isinstance(value, tuple) else (value,)
