"""The sequential part of an LSTM, a GRU or a plain RNN: what is left after the input's projection.

A Program has no loop. `recurrent_steps` is traced with its steps written out. `recurrence` is one
call for a sequence of any length, which it runs as blocks of those steps.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from placeops.program import Tensor
from placeops.registry import (
    FLOAT_DTYPES,
    UNKNOWN,
    WIDENED,
    Array,
    BoolAttr,
    Case,
    ChoiceAttr,
    FloatAttr,
    Input,
    Output,
    Shape,
    TensorMeta,
    Trait,
    fixed_dtype,
    register_composite,
    require,
    require_rank,
    require_shape,
)

from ..casekit import empty, hard, invalid, normal, ordinary
from ..common.shorthand import define
from ..primitives.indexing import concat
from .arithmetic import clip as clipped
from .common import call

BLOCK = 8
"""The most steps that `recurrence` traces together. A power of two."""
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
_ACTIVATIONS: dict[str, Callable[[Tensor, float, float], Tensor]] = {
    "sigmoid": lambda x, *_: call("sigmoid", x),
    "tanh": lambda x, *_: x.tanh(),
    "relu": lambda x, *_: call("relu", x),
    "softsign": lambda x, *_: call("softsign", x),
    "softplus": lambda x, *_: call("softplus", x),
    "elu": lambda x, alpha, _: call("elu", x, alpha=alpha),
    "leaky_relu": lambda x, alpha, _: call("leaky_relu", x, negative_slope=alpha),
    "thresholded_relu": lambda x, alpha, _: x.constant(0).where(x <= alpha, x),
    "hardsigmoid": lambda x, alpha, beta: call("hardsigmoid", x, slope=alpha, offset=beta),
    "scaled_tanh": lambda x, alpha, beta: alpha * (beta * x).tanh(),
    "affine": lambda x, alpha, beta: alpha * x + beta,
}
_ROLES = {
    "gate": ("the gates", "sigmoid"),
    "candidate": ("g, n or a plain RNN", "tanh"),
    "cell": ("c, on its way to h", "tanh"),
}


class _Cell:
    """One step, from the projected input x and the state (h, c) to the next state."""

    def __init__(self, weight: Tensor, bias: Tensor | None, attrs: dict[str, Any]) -> None:
        self.weight, self.bias, self.attrs, self.size = weight, bias, attrs, weight.shape[1]

    def activate(self, role: str, x: Tensor) -> Tensor:
        name, alpha, beta = (self.attrs[f"{role}_{x}"] for x in ("activation", "alpha", "beta"))
        bound = math.inf if role == "cell" else self.attrs["clip"]
        return _ACTIVATIONS[name](clipped(x, -bound, bound), alpha, beta)

    def gates(self, x: Tensor) -> list[Tensor]:
        count = GATES[self.attrs["mode"]]
        return [x[..., k * self.size : (k + 1) * self.size] for k in range(count)]

    def rnn(self, x: Tensor, h: Tensor, c: None) -> tuple[Tensor, None]:
        return self.activate("candidate", x + h.matmul(self.weight, transpose_y=True)), None

    def lstm(self, x: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        i, f, g, o = self.gates(x + h.matmul(self.weight, transpose_y=True))

        def gate(x: Tensor, peephole: int, c: Tensor) -> Tensor:
            return self.activate("gate", x if self.bias is None else x + self.bias[peephole] * c)

        i = gate(i, 0, c)
        c = (1 - i if self.attrs["input_forget"] else gate(f, 1, c)) * c + i * self.activate(
            "candidate", g
        )
        return gate(o, 2, c) * self.activate("cell", c), c

    def gru(self, x: Tensor, h: Tensor, c: None) -> tuple[Tensor, None]:
        (r, z, n), split = self.gates(x), 2 * self.size
        is_first = self.attrs["linear_before_reset"]
        own = h.matmul(self.weight if is_first else self.weight[:split], transpose_y=True)
        r = self.activate("gate", r + own[:, : self.size])
        z = self.activate("gate", z + own[:, self.size : split])
        own = own[:, split:] if is_first else (r * h).matmul(self.weight[split:], transpose_y=True)
        own = own if self.bias is None else own + self.bias[0]
        return (1 - z) * self.activate(
            "candidate", n + (r * own if is_first else own)
        ) + z * h, None


def _steps(
    x: Tensor, weight: Tensor, h: Tensor, c: Any, bias: Any, mask: Tensor | None, **attrs: Any
) -> tuple[Tensor, Tensor, Any]:
    step = getattr(_Cell(weight, bias, attrs), attrs["mode"].lower())
    c = h.full(0) if c is None and attrs["mode"] == "LSTM" else c
    outs = [h.full(0, (0, *h.shape))]
    for t in range(len(x)):
        out, new_c = step(x[t], h, c)
        if mask is None:
            h, c = out, new_c
        else:
            is_real = mask[t][:, None]
            h, c = out.where(is_real, h), c if c is None else new_c.where(is_real, c)
            out = out.where(is_real, 0)
        outs.append(out[None])
    return concat(outs, 0), h, c


def _in_blocks(
    ctx: Any, x: Array, weight: Array, h: Array, c: Any, bias: Any, mask: Any, **attrs: Any
) -> Any:
    """Cuts the sequence at powers of two, so that all lengths share a few plans."""
    length = x.shape[0]
    cut = 2 ** (max(length - 1, 1).bit_length() - 1)
    if length <= 1 or (length <= BLOCK and length == 2 * cut):
        return ctx.run_op("placeops::recurrent_steps", x, weight, h, c, bias, mask, **attrs)
    outs = []
    for start, end in ((0, cut), (cut, length)):
        part = functools.partial(
            ctx.run_op, "placeops::slice", axes=[0], starts=[start], ends=[end]
        )
        own_mask = None if mask is None else part(mask)
        out, h, c = _in_blocks(ctx, part(x), weight, h, c, bias, own_mask, **attrs)
        outs.append(out)
    return ctx.run_op("placeops::concat", outs), h, c


def _infer(
    x: TensorMeta, weight: TensorMeta, h: TensorMeta, c: Any, bias: Any, mask: Any, **attrs: Any
) -> tuple[Shape, Shape, Shape | None]:
    require_rank("x", x, at_least=3)
    require_rank("h", h, at_least=2)
    mode, steps, batch, size = attrs["mode"], x.shape[0], h.shape[0], h.shape[1]
    width = UNKNOWN if size == UNKNOWN else GATES[mode] * size
    require(c is None or mode == "LSTM", "only an LSTM takes c.")
    require(bias is None or mode != "RNN", "a plain RNN takes no bias; add it to x.")
    for name, meta, shape in [
        ("h", h, (batch, size)),
        ("x", x, (steps, batch, width)),
        ("weight", weight, (width, size)),
        ("c", c, (batch, size)),
        ("bias", bias, (3 if mode == "LSTM" else 1, size)),
        ("mask", mask, (steps, batch)),
    ]:
        if meta is not None:
            require_shape(name, meta, shape, f"for this {mode}'s h and x")
    return (steps, batch, size), h.shape, h.shape if mode == "LSTM" else None


def _case(kind: Callable[..., Case], name: str, mode: str, steps: int, **more: Any) -> Case:
    width = 4 * GATES[mode]
    state = {"h": normal(2, 4)} | ({"c": normal(2, 4)} if mode == "LSTM" else {})
    weight = normal(width, 4, std=0.4)
    return kind(name, x=normal(steps, 2, width), weight=weight, **state, mode=mode, **more)


# fmt: off
_RECURRENT = {
    "inputs": [
        Input("x", "[steps, batch, gates * size]: the projected input, with the biases. An LSTM's gates are i, f, g and o, and a GRU's r, z and n."),
        Input("weight", "[gates * size, size], for the hidden state."),
        Input("h", "[batch, size]: the first hidden state.", dtype=WIDENED),
        Input("c", "An LSTM's first cell state, like h; by default, 0.", dtype=WIDENED, optional=True),
        Input("bias", "A GRU's hidden bias of n, [1, size]; or an LSTM's peepholes of i, f and o, [3, size].", optional=True),
        Input("mask", "[steps, batch]. Where it is False, the state is kept and out is 0.", dtype=fixed_dtype("bool"), optional=True),
    ],
    "attrs": [
        ChoiceAttr("mode", "The cell.", choices=tuple(GATES)),
        *(ChoiceAttr(f"{role}_activation", f"That of {what}.", choices=tuple(_ACTIVATIONS), default=default) for role, (what, default) in _ROLES.items()),
        *(FloatAttr(f"{role}_{name}", f"A parameter of {role}_activation, as in ONNX.", default=default) for role in _ROLES for name, default in (("alpha", 1), ("beta", 0))),
        FloatAttr("clip", "The bound on the magnitude of what the gates' and the candidate's activations get.", default=math.inf, minimum=0, finite=False),
        BoolAttr("input_forget", "An LSTM's f is 1 - i.", default=False),
        BoolAttr("linear_before_reset", "A GRU applies r after the product, and not to h.", default=True),
    ],
    "outputs": [
        Output("out", "[steps, batch, size]: h after each step."),
        Output("last_h", "Like h.", dtype=WIDENED),
        Output("last_c", "An LSTM's last cell state.", dtype=WIDENED, optional=True),
    ],
    "infer_shape": _infer,
    "traits": Trait.PRODUCT,
}
NAMES = (
    define(
        "recurrent_steps", "recurrence, as one traced Program for each number of steps. It is for a few.",
        _steps,
        like=_RECURRENT,
        cases=[_case(ordinary, "lstm", "LSTM", 1), _case(hard, "gru", "GRU", 1, bias=normal(1, 4)).only("float16")],
    ),
    define(
        "recurrence", "The steps of an LSTM, a GRU or a plain RNN over a sequence of any length.",
        like=_RECURRENT,
        cases=[
            _case(ordinary, "masked", "RNN", 3, mask=np.array([[1, 1], [1, 0], [0, 0]], bool)),
            _case(empty, "no_steps", "LSTM", 0),
            invalid("gates", "x must have shape", x=normal(1, 2, 4), weight=normal(12, 4), h=normal(2, 4), mode="GRU"),
        ],
    ),
)
# fmt: on

for _dtype in FLOAT_DTYPES:
    _needs = [(f"placeops::{op}", _dtype) for op in ("recurrent_steps", "slice", "concat")]
    register_composite("placeops::recurrence", dtypes=[_dtype], needs=_needs)(_in_blocks)
