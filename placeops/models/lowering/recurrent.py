"""Recurrent layers: one product for the inputs of all steps, and then the op recurrence."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from placeops.opdefs.composed.recurrent import BLOCK
from placeops.program import Tensor
from placeops.registry import is_symbolic, require

from .common import iota, op, op_outputs, tracer_of
from .formulas import widened


class Direction(NamedTuple):
    """One pass over a sequence. Gates are in the order of the op recurrence."""

    input_weight: Tensor
    hidden_weight: Tensor
    input_bias: Tensor | None
    hidden_bias: Tensor | None
    h: Tensor | None
    c: Tensor | None
    attrs: Mapping[str, Any]
    """Those of recurrence."""
    is_reversed: bool = False
    peepholes: Tensor | None = None


def _run(x: Tensor, mask: Tensor | None, own: Direction) -> Sequence[Tensor | None]:
    size, order = own.hidden_weight.shape[-1], -1 if own.is_reversed else 1
    bias, hidden_bias, inner = own.input_bias, own.hidden_bias, own.peepholes
    if hidden_bias is not None:
        if own.attrs["mode"] == "GRU":  # r may scale that of n, so it stays in the step
            inner = hidden_bias[None, 2 * size :]
            hidden_bias = op("concat", [hidden_bias[: 2 * size], hidden_bias.full(0, (size,))])
        bias = hidden_bias if bias is None else bias + hidden_bias
    steps, batch, width = x.shape
    x = x[::order].reshape(steps * batch, width).matmul(own.input_weight, transpose_y=True)
    x = (x if bias is None else x + bias).reshape(steps, batch, x.shape[-1])
    h = widened(x.full(0, (batch, size)) if own.h is None else own.h)
    c, mask = None if own.c is None else widened(own.c), None if mask is None else mask[::order]
    # A few steps, as in streaming, join the Program, and so are fused with their neighbours.
    name = "recurrence" if is_symbolic(steps) or steps > BLOCK else "recurrent_steps"
    out, *state = op_outputs(name, x, own.hidden_weight, h, c, inner, mask, **own.attrs)
    return [out[::order], *(None if y is None else y.astype(x.dtype) for y in state)]


def recurrent_layer(
    x: Tensor, lengths: Tensor | None, directions: Sequence[Direction]
) -> tuple[Tensor, list[Tensor]]:
    """From [steps, batch, features] to [steps, batch, directions, size], and the last states.

    Each state is [directions, batch, size]. Beyond a sample's length, its output is 0.
    """
    require(x.ndim == 3, f"the sequence must have rank 3, got rank {x.ndim}.")
    mask = None
    if lengths is not None:
        require(lengths.shape == x.shape[1:2], "there must be one length for each sample.")
        allowed = iota(tracer_of(x), x.shape[0] + 1)  # gather refuses any other length
        mask = allowed[:-1, None] < allowed.take(lengths, 0)
    outs, *states = zip(*(_run(x, mask, each) for each in directions), strict=True)
    return op("stack", outs, axis=2), [op("stack", x) for x in states if x[0] is not None]
