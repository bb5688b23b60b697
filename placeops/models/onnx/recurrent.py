"""LSTM, GRU and RNN."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np

from placeops.program import Tensor
from placeops.registry import require

from ..graph import text
from ..lowering.recurrent import Direction, recurrent_layer
from ..lowering.table import Call, Flag
from .entries import entry

_GATES = {"LSTM": [0, 2, 3, 1], "GRU": [1, 0, 2], "RNN": [0]}
"""Where ONNX has each of our gates: its orders are i, o, f, g and z, r, n."""
_ROLES = {"LSTM": ["gate", "candidate", "cell"], "GRU": ["gate", "candidate"], "RNN": ["candidate"]}
_ACTIVATIONS: dict[str, tuple[Any, ...]] = {
    **{name: (name,) for name in ("sigmoid", "tanh", "relu", "softsign", "softplus")},
    "elu": ("elu", 1.0),
    "leakyrelu": ("leaky_relu", 0.01),
    "thresholdedrelu": ("thresholded_relu", 1.0),
    "hardsigmoid": ("hardsigmoid", 0.2, 0.5),
    "scaledtanh": ("scaled_tanh", 1.0, 1.0),
    "affine": ("affine", 1.0, 0.0),
}
"""Our name for each, and the defaults of the alpha and the beta that it takes."""


def _activations(
    names: Sequence[Any], alphas: Sequence[float], betas: Sequence[float]
) -> Iterator[dict[str, Any]]:
    """Only an activation that has an alpha or a beta takes the next one."""
    given = {"alpha": iter(alphas), "beta": iter(betas)}
    for each in names:
        name = (each.decode(errors="replace") if isinstance(each, bytes) else each).lower()
        require(name in _ACTIVATIONS, f"the activation {text(name)} is not one of ONNX's.")
        ours, *defaults = _ACTIVATIONS[name]
        pairs = zip(given, defaults, strict=False)
        yield {"activation": ours} | {key: next(given[key], default) for key, default in pairs}


def _reordered(x: Tensor, order: list[int]) -> Tensor:
    gates = x.reshape(len(order), len(x) // len(order), *x.shape[1:])
    return gates.take(np.array(order), 0).reshape(x.shape) if order[1:] else x


@entry("LSTM GRU RNN", hidden_size=None)
def recurrent(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    c: Tensor | None = None,
    p: Tensor | None = None,
    *,
    call: Call,
    direction: Literal["forward", "reverse", "bidirectional"] = "forward",
    layout: Flag = 0,
    activations: Sequence[Any] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float = math.inf,
    input_forget: Flag = 0,
    linear_before_reset: int = 0,
) -> tuple[Tensor, ...]:
    mode, count = call.node.kind, 1 + (direction == "bidirectional")
    if layout:
        x, h, c = (None if y is None else y.transpose(1, 0, 2) for y in (x, h, c))  # type: ignore[assignment]
    for y in (w, r, b, h, c, p):
        require(y is None or y.shape[:1] == (count,), f"a weight or state is not for {direction}.")
    functions = list(_activations(activations, activation_alpha, activation_beta))
    roles, order, directions = _ROLES[mode], _GATES[mode], []
    require(not functions or len(functions) >= count * len(roles), "some activations are missing.")
    for k in range(count):
        attrs = {"mode": mode, "clip": clip, "input_forget": bool(input_forget)}
        attrs["linear_before_reset"] = bool(linear_before_reset)
        for role, function in zip(roles, functions[k * len(roles) :], strict=False):
            attrs |= {f"{role}_{key}": value for key, value in function.items()}
        biases = (None, None) if b is None else b[k].reshape(2, r.shape[1])
        parts: list[Any] = [y if y is None else _reordered(y, order) for y in (w[k], r[k], *biases)]
        parts += [y if y is None else y[k] for y in (h, c)]
        peepholes = None if p is None else _reordered(p[k], [0, 2, 1]).reshape(3, r.shape[2])
        is_reversed = k == 1 or direction == "reverse"
        directions.append(Direction._make([*parts, attrs, is_reversed, peepholes]))
    out, states = recurrent_layer(x, lengths, directions)
    if lengths is not None:  # onnxruntime gives a sample with no steps the state 0
        states = [y.where((lengths > 0)[:, None], 0) for y in states]
    if layout:
        return out.transpose(1, 0, 2, 3), *(y.transpose(1, 0, 2) for y in states)
    return out.transpose(0, 2, 1, 3), *states
