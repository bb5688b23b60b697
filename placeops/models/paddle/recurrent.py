"""rnn, which paddle.nn.LSTM, GRU and SimpleRNN save."""

from typing import Any, Literal

from placeops.program import Tensor
from placeops.registry import require

from ..lowering.common import op
from ..lowering.recurrent import Direction, recurrent_layer
from .entries import entry

_PLAIN = {"RNN_TANH": "tanh", "RNN_RELU": "relu"}


@entry("rnn", dropout_prob=None, is_test=None, input_size=None, hidden_size=None, seed=None)
def _rnn(
    x: Tensor,
    state: list[Tensor],
    weights: list[Tensor],
    lengths: Tensor | None,
    dropout_state: Tensor | None,
    *,
    mode: Literal["LSTM", "GRU", "RNN_TANH", "RNN_RELU"],
    is_bidirec: bool,
    num_layers: int,
) -> tuple[Tensor, None, list[Tensor]]:
    """`weights` has two matrices for each layer and direction, and then as many biases or none."""
    count, lasts = 1 + is_bidirec, []
    matrices = 2 * count * num_layers
    require(
        num_layers > 0 and len(weights) in (matrices, 2 * matrices),
        f"{len(weights)} weights and biases do not fit {num_layers} layers of {count} directions.",
    )
    attrs = (
        {"mode": "RNN", "candidate_activation": _PLAIN[mode]} if mode in _PLAIN else {"mode": mode}
    )
    for layer in range(num_layers):
        directions = []
        for k in range(layer * count, (layer + 1) * count):
            parts: list[Any] = weights[2 * k : 2 * k + 2]
            parts += weights[matrices + 2 * k : matrices + 2 * k + 2] or [None, None]
            parts += [state[0][k], state[1][k] if mode == "LSTM" else None, attrs, k % count == 1]
            directions.append(Direction(*parts))
        out, last = recurrent_layer(x, lengths, directions)
        x = out.reshape(*out.shape[:2], count * out.shape[3])
        lasts.append(last)
    return x, None, [op("concat", each) for each in zip(*lasts, strict=True)]
