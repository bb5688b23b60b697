"""Each op as a `torch.library` op: its schema, and calls in both directions.

Attributes and options are keywords that default to None. An output that is not computed is empty.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from placeops.opdefs.common.windows import migrated_attrs
from placeops.registry import (
    Attr,
    BoolAttr,
    ChoiceAttr,
    DTypeAttr,
    FloatAttr,
    IntAttr,
    IntListAttr,
    OpDef,
)
from placeops.registry.internal import name_in_errors, shown_outputs

from .call import Call, Tensors, device_of

OPTIONS = ("place", "variant", "fallback")
_TYPES: dict[Any, str] = {
    IntAttr.convert: "SymInt",
    IntListAttr.convert: "SymInt[]",
    FloatAttr.convert: "float",
    BoolAttr.convert: "bool",
    ChoiceAttr.convert: "str",
    DTypeAttr.convert: "str",
}
"""The schema type for each kind of attribute. Any other kind travels as JSON."""


def _type_of(attr: Attr) -> str | None:
    return _TYPES.get(type(attr).convert)


def schema_of(op: OpDef) -> str:
    inputs = [f"Tensor{'?' * slot.optional} {slot.name}" for slot in op.inputs]
    keywords = [(_type_of(attr) or "str", attr.name) for attr in op.attrs]
    keywords += [("str", name) for name in ("outputs", *OPTIONS)]
    arguments = [*inputs, "*", *(f"{kind}? {name}=None" for kind, name in keywords)]
    return f"({', '.join(arguments)}) -> ({', '.join(['Tensor'] * len(op.outputs))})"


def keywords_of(call: Call) -> dict[str, Any]:
    keywords = {**call.options, "outputs": ",".join(call.outputs)}
    for attr in call.op.attrs:
        if (value := call.attrs.get(attr.name)) is not None:
            keywords[attr.name] = value if _type_of(attr) else json.dumps(value, default=int)
    return {name: value for name, value in keywords.items() if value is not None}


def call_from(op: OpDef, keywords: Mapping[str, Any]) -> Call:
    """The inverse of `keywords_of`."""
    attrs, names = {}, keywords.get("outputs")
    with name_in_errors(op):
        for attr in op.attrs:
            if (value := keywords.get(attr.name)) is not None:
                attrs[attr.name] = attr.check(value if _type_of(attr) else json.loads(value))
        shown = shown_outputs(op, None if names is None else [*filter(None, names.split(","))])
    if names is not None:  # as in a saved program, where `run_op` wrote the keywords
        attrs = migrated_attrs(op, attrs)
    options = {name: keywords.get(name) for name in OPTIONS}
    return Call(op, attrs, options, [name for name in op.output_names if name in shown])


def returned(results: Tensors, inputs: Tensors) -> Any:
    """Packs the results as the torch op returns them, with an empty tensor for None."""
    filled = [torch.empty(0, device=device_of(inputs)) if x is None else x for x in results]
    return filled[0] if len(filled) == 1 else tuple(filled)


def received(call: Call, inputs: Tensors, result: Any) -> Sequence[torch.Tensor | None]:
    """The inverse of `returned`."""
    results = result if isinstance(result, tuple | list) else [result]
    return [
        x if meta else None for x, meta in zip(results, call.infer(inputs).outputs, strict=True)
    ]
