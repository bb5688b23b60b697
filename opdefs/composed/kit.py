from collections.abc import Callable
from typing import Any

from placeops.registry import Input, Output, register_composite, register_op


def moved(name: str, doc: str, composite: Callable[..., Any], **fields: Any) -> str:
    """An op whose `composite(ctx, ...)` does no arithmetic, and so needs no wider dtype."""
    defaults: dict[str, Any] = {"inputs": [Input("x")], "outputs": [Output("out")]}
    op = register_op(name, doc=doc, opset=2, **defaults | fields)
    register_composite(op, widen=False)(composite)
    return name
