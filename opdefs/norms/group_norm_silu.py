"""group_norm_silu: the pair that opens each residual block of a diffusion UNet."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from placeops.program import Tensor
from placeops.registry import (
    FLOAT_DTYPES,
    Accuracy,
    Array,
    Gradient,
    Output,
    Split,
    Trait,
    float_info,
    register_op,
    run_op,
)

from ..casekit import empty, full, hard, invalid, normal, ordinary, planted, ragged
from ..common.ranges import SMALL_EPSILON, finite_or_nan
from . import group_norm


def _rule(
    x: Tensor, scale: Tensor | None, bias: Tensor | None, y_grad: Tensor, **attrs: Any
) -> Any:
    normed, *saved = run_op("placeops::group_norm", x, scale, bias, **attrs)

    def pullback(y_grad: Tensor) -> Any:
        normed_grad = run_op("placeops::silu_grad", normed, y_grad)
        return run_op("placeops::group_norm_grad", x, scale, bias, *saved, normed_grad, **attrs)

    if attrs["epsilon"] >= SMALL_EPSILON:
        return pullback(y_grad)
    # 1 / std would magnify what underflows in silu's gradient. A factor of 1 / eps is enough.
    eps = float(float_info(x.dtype).eps)
    return tuple(g if g is None else finite_or_nan(g) * eps for g in pullback(y_grad / eps))


def _norm(call: SimpleNamespace) -> SimpleNamespace:
    attrs = {attr.name: getattr(call, attr.name) for attr in group_norm.ATTRS}
    return group_norm.exact_call(call.x, call.scale, call.bias, **attrs)


def _error_scale(call: SimpleNamespace) -> dict[str, Array]:
    """group_norm's error scale times silu's steepest slope, 1.1, plus silu's own rounding."""
    return {"y": 1.1 * group_norm.error_scale(_norm(call))["y"] + np.abs(call.y)}


def _grad_error_scale(call: SimpleNamespace) -> dict[str, Array]:
    """The gradient's error scale. |silu''| <= 1/2, so the slope gets half of the norm's error."""
    norm = _norm(call)
    norm.y_grad = call.y_grad * (1 + group_norm.error_scale(norm)["y"] / 2)
    return group_norm.grad_error_scale(norm)


def _affine(channels: int) -> dict[str, Any]:
    return {"scale": normal(channels, mean=1), "bias": normal(channels)}


_LAST = {"data_layout": "NHWC"}

# fmt: off
_CASES = [
    ordinary("nchw", x=normal(2, 8, 8, 8), **_affine(8), groups=2),
    ordinary("nhwc", x=normal(2, 4, 4, 32), **_affine(32), groups=8, **_LAST),
    ragged("rank2_no_affine", x=normal(5, 21), groups=3, epsilon=0.5),
    ragged("nchw_odd", x=normal(3, 6, 7, 5), **_affine(6), groups=2),
    ragged("nhwc_odd", x=normal(3, 7, 5, 6), **_affine(6), groups=2, **_LAST),
    hard("offset_nhwc", x=normal(2, 16, 16, 8, mean=1000), **_affine(8), groups=2, **_LAST),
    hard("constant", x=full(1, 4, 33, value=1234.567), **_affine(4), groups=2),
    hard("saturated", x=normal(2, 4, 9), bias=[-1000, -90, 90, 1000], groups=2),
    hard("nan", x=planted(normal(2, 6, 5), (1, 2, 3), np.nan), **_affine(6), groups=3),
    empty("no_samples", x=normal(0, 4, 3), **_affine(4), groups=2),
    empty("no_positions", x=normal(2, 0, 4), **_affine(4), groups=2, **_LAST),
    invalid("groups_not_divisor", "must divide", x=normal(2, 4, 3), groups=3),
]
# fmt: on

register_op(
    "group_norm_silu",
    traits=Trait.PURE,
    doc="y = silu(group_norm(x)).",
    inputs=group_norm.INPUTS,
    attrs=group_norm.ATTRS,
    outputs=[Output("y", "Like x.")],
    dtypes=FLOAT_DTYPES,
    infer_shape=lambda *inputs, **attrs: group_norm.infer_shape(*inputs, **attrs)[0],
    split=lambda *inputs, **attrs: Split({"x": ["samples"], "y": ["samples"]}),
    cases=_CASES,
    fuzz=group_norm.fuzz,
    accuracy=Accuracy(_error_scale),
    gradient=Gradient(rule=_rule, accuracy=Accuracy(_grad_error_scale)),
)
