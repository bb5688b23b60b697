"""What batch_norm and instance_norm share. Each is group_norm with one channel to a group."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from placeops.program import Tensor
from placeops.registry import (
    SAME_OR_WIDENED,
    Array,
    Input,
    Shape,
    TensorMeta,
    require_rank,
    require_shape,
    run_op,
)

from .rows import require_epsilon


def per_channel(name: str, *, optional: bool = True) -> Input:
    return Input(name, "[C].", optional=optional, dtype=SAME_OR_WIDENED)


def infer_channels(x: TensorMeta, axis: int, epsilon: float, **vectors: TensorMeta | None) -> Shape:
    """The shape (C,) of x's channels, after checking that every vector has it."""
    require_rank("x", x, at_least=2)
    require_epsilon(x, epsilon)
    shape: Shape = (x.shape[axis],)
    for name, vector in vectors.items():
        if vector is not None:
            shape = require_shape(name, vector, shape, f"the channels, axis {axis} of x {x.shape}")
    return shape


def _attrs(x: Array, epsilon: float, layout: str) -> dict[str, Any]:
    channels = x.shape[1 if layout == "NCHW" else -1]
    return {"groups": max(channels, 1), "epsilon": epsilon, "data_layout": layout}


def normalized(
    x: Tensor, scale: Tensor | None, bias: Tensor | None, epsilon: float, layout: str = "NCHW"
) -> Any:
    return run_op("placeops::group_norm", x, scale, bias, **_attrs(x, epsilon, layout))


def normalized_grad(
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    y_grad: Tensor,
    epsilon: float,
    layout: str = "NCHW",
) -> Any:
    saved = x, scale, bias, *normalized(x, scale, bias, epsilon, layout)[1:]
    return run_op("placeops::group_norm_grad", *saved, y_grad, **_attrs(x, epsilon, layout))


def as_group_norm(call: SimpleNamespace, x: Array, y_grad: Array = None) -> SimpleNamespace:
    """The call that group_norm's error scales take, for x of shape [N, C, ...]."""
    attrs = _attrs(x, call.epsilon, "NCHW")
    rows = x.reshape(len(x), attrs["groups"], -1 if x.size else 0)
    rows = rows if rows.size else np.zeros((*rows.shape[:2], 1))
    statistics = {"mean": rows.mean(2), "variance": rows.var(2)}
    vectors = {"scale": call.scale, "bias": call.bias}
    return SimpleNamespace(x=x, y_grad=y_grad, **vectors, **statistics, **attrs)
