"""Layers that are a few lines of other ops."""

from typing import Any

from placeops.program import Tensor
from placeops.registry import (
    SAME_OR_WIDENED,
    UNKNOWN,
    Accuracy,
    BoolAttr,
    Gradient,
    Input,
    Output,
    Shape,
    Split,
    TensorMeta,
    broadcast_shapes,
    require,
    require_rank,
    shapes_agree,
)

from ..casekit import empty, full, hard, invalid, normal, ordinary, ragged, uniform
from ..common.channels import (
    as_group_norm,
    infer_channels,
    normalized,
    normalized_grad,
    per_channel,
)
from ..common.rows import EPSILON
from ..common.shorthand import define
from ..norms.group_norm import error_scale, grad_error_scale
from ..primitives.indexing import concat


def _infer_instance_norm(
    x: TensorMeta, scale: TensorMeta | None, bias: TensorMeta | None, *, epsilon: float
) -> Shape:
    require_rank("x", x, at_least=3)
    return (x.shape[0], *infer_channels(x, 1, epsilon, scale=scale, bias=bias), *x.shape[2:])


def _split_instance_norm(*inputs: TensorMeta | None, epsilon: float) -> Split:
    return Split({"x": ["n", "c"], "y": ["n", "c"], "scale": ["c"], "bias": ["c"]})


def _infer_rotary(x: TensorMeta, sin: TensorMeta, cos: TensorMeta, *, interleaved: bool) -> Shape:
    require_rank("x", x, at_least=1)
    size = x.shape[-1]
    require(size == UNKNOWN or size % 2 == 0, f"x's last size must be even, got shape {x.shape}.")
    pairs = (*x.shape[:-1], size // 2)
    for name, table in {"sin": sin, "cos": cos}.items():
        require(
            shapes_agree(table.shape[-1:], pairs[-1:])
            and shapes_agree(broadcast_shapes(table.shape, pairs), pairs),
            f"{name} must have half of x's last size and broadcast to {pairs}, got {table.shape}.",
        )
    return x.shape


def _split_rotary(x: TensorMeta, sin: TensorMeta, cos: TensorMeta, *, interleaved: bool) -> Split:
    ranks = {"x": x.ndim, "sin": sin.ndim, "cos": cos.ndim, "out": x.ndim}
    return Split({name: range(-rank, -1) for name, rank in ranks.items()})


def _pairs(x: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    half = x.shape[-1] // 2
    return (x[..., ::2], x[..., 1::2]) if interleaved else (x[..., :half], x[..., half:])


def _rotated(x: Tensor, sin: Tensor, cos: Tensor, *, interleaved: bool) -> Tensor:
    a, b = _pairs(x, interleaved)
    parts = [a * cos - b * sin, b * cos + a * sin]
    return concat([each[..., None] for each in parts] if interleaved else parts, -1)


def _rotary_rule(x: Tensor, sin: Tensor, cos: Tensor, out_grad: Tensor, interleaved: bool) -> Any:
    (a, b), (a_grad, b_grad) = _pairs(x, interleaved), _pairs(out_grad, interleaved)
    x_grad = _rotated(out_grad, -sin, cos, interleaved=interleaved)
    return x_grad, b_grad * a - a_grad * b, a_grad * a + b_grad * b


# fmt: off
NAMES = (
    define(
        "instance_norm", "group_norm with one channel to a group.",
        lambda x, scale, bias, epsilon: normalized(x, scale, bias, epsilon).y,
        gradient=Gradient(
            rule=lambda x, scale, bias, y_grad, epsilon: normalized_grad(x, scale, bias, y_grad, epsilon),
            widen=False,
            accuracy=Accuracy(lambda call: grad_error_scale(as_group_norm(call, call.x, call.y_grad))),
        ),
        inputs=[Input("x", "[N, C, ...], of rank 3 or more."), per_channel("scale"), per_channel("bias")],
        attrs=[EPSILON], outputs=[Output("y", "Like x.")],
        widen=False, infer_shape=_infer_instance_norm, split=_split_instance_norm,
        accuracy=Accuracy(lambda call: {"y": error_scale(as_group_norm(call, call.x))["y"]}),
        cases=[
            ordinary("images", x=normal(2, 4, 4, 4), scale=normal(4, mean=1), bias=normal(4)),
            hard("offset", x=normal(2, 3, 37, mean=1000), epsilon=1e-3),
            hard("constant", x=full(1, 2, 33, value=1234.567), bias=normal(2)),
            empty("no_samples", x=normal(0, 3, 2), scale=normal(3)),
            invalid("rank2", "rank 3", x=normal(2, 3)),
            invalid("scale_shape", "scale must have shape", x=normal(2, 3, 4), scale=normal(4)),
        ],
    ),
    define(
        "rotary_embedding", "Each pair (a, b) of x's last axis becomes (a cos - b sin, b cos + a sin).",
        _rotated,
        _rotary_rule,
        inputs=[Input("x", "[..., D], with D even."), *(Input(name, "[..., D / 2], broadcast against x.", dtype=SAME_OR_WIDENED) for name in ("sin", "cos"))],
        attrs=[BoolAttr("interleaved", "Pair neighbours, and not the two halves.", default=False)],
        infer_shape=_infer_rotary, split=_split_rotary,
        cases=[
            ordinary("halves", x=normal(2, 4, 2, 16), sin=uniform(4, 1, 8), cos=uniform(4, 1, 8)),
            ragged("interleaved", x=normal(5, 6), sin=uniform(5, 3), cos=uniform(5, 3), interleaved=True),
            empty("no_positions", x=normal(0, 4), sin=uniform(2), cos=uniform(2), interleaved=True),
            invalid("odd", "must be even", x=normal(2, 3), sin=uniform(1), cos=uniform(1)),
            invalid("whole_tables", "half of", x=normal(2, 4), sin=uniform(4), cos=uniform(4)),
        ],
    ),
)
# fmt: on
