"""A short form of `register_op`, for the ops that take a few lines each."""

from collections.abc import Callable, Mapping
from typing import Any

from placeops.registry import FLOAT_DTYPES, Gradient, Input, Output, Trait, register_op

_DEFAULTS: dict[str, Any] = {
    "inputs": [Input("x", "Any shape.")],
    "outputs": [Output("out", "Like x.")],
    "dtypes": FLOAT_DTYPES,
    "traits": Trait.NONE,
    "widen": True,
}


def define(
    name: str,
    doc: str,
    composite: Callable[..., Any] | None = None,
    rule: Callable[..., Any] | None = None,
    *,
    like: Mapping[str, Any] | None = None,
    **fields: Any,
) -> str:
    """Registers a pure op, by default from x to out on floats, and returns its name.

    `rule` is that of its gradient, and `widen` holds for it too. `like` has the fields that a
    family of ops shares, and the keywords override those.
    """
    fields = {**_DEFAULTS, **(like or {}), **fields}
    fields["traits"] |= Trait.PURE
    if composite:
        fields["composite"] = composite
    if rule:
        fields["gradient"] = Gradient(rule=rule, widen=fields["widen"])
    return register_op(name, doc=doc, **fields).name
