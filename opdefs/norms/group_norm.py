"""group_norm: normalize each sample over groups of neighbouring channels."""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np

from placeops.registry import (
    FLOAT_DTYPES,
    HALF_DTYPES,
    SAME_OR_WIDENED,
    UNKNOWN,
    WIDENED,
    Accuracy,
    Array,
    Gradient,
    Input,
    IntAttr,
    LayoutAttr,
    Output,
    Shape,
    Split,
    TensorMeta,
    Trait,
    register_op,
    require,
    require_rank,
    require_shape,
    run_op,
)

from ..casekit import (
    empty,
    full,
    hard,
    invalid,
    normal,
    one_of,
    ordinary,
    planted,
    ragged,
    random_shape,
    random_size,
    sum_error_scale,
    sum_growth,
    toward_limit,
)
from ..common.rows import EPSILON, require_epsilon


def infer_shape(
    x: TensorMeta,
    scale: TensorMeta | None,
    bias: TensorMeta | None,
    *,
    groups: int,
    epsilon: float,
    data_layout: str,
) -> tuple[Shape, Shape, Shape]:
    require_rank("x", x, at_least=2)
    require_epsilon(x, epsilon)
    axis = 1 if data_layout == "NCHW" else x.ndim - 1
    channels = x.shape[axis]
    where = f"axis {axis} of x {x.shape} in {data_layout}"
    for name, vector in (("scale", scale), ("bias", bias)):
        if vector is not None:
            (channels,) = require_shape(name, vector, (channels,), f"the channels, {where}")
    require(
        channels == UNKNOWN or channels % groups == 0,
        f"groups={groups} must divide the {channels} channels ({where}).",
    )
    statistics = (x.shape[0], groups)
    return (*x.shape[:axis], channels, *x.shape[axis + 1 :]), statistics, statistics


def split(*inputs: TensorMeta | None, **attrs: Any) -> Split:
    return Split({name: ["samples"] for name in ("x", "y", "mean", "variance")})


class _Grouped:
    """A call's tensors as [N, groups, channels per group, spatial], for the error scales."""

    def __init__(self, call: SimpleNamespace) -> None:
        self.axis = 1 if call.data_layout == "NCHW" else -1
        self.channels_first = np.moveaxis(call.x, self.axis, 1).shape
        batch, channels, *spatial = self.channels_first
        self.shape = (batch, call.groups, channels // call.groups, math.prod(spatial))
        self.count = max(self.shape[2] * self.shape[3], 1)
        x = self.split(call.x)
        self.rstd = 1 / np.sqrt(call.variance + call.epsilon)[..., None, None]
        deviations = x - call.mean[..., None, None]
        # The variance's terms, kept in range by a power of two. The mean's are no more alike.
        squares = np.square(deviations * np.ldexp(1.0, np.frexp(self.rstd)[1]))
        self.growth = 1 + sum_growth(squares, (2, 3))
        # xn is off by eps relative to itself, and by eps absolutely through the mean.
        self.xn = np.abs(deviations) * self.rstd + 1
        self.scale = self.per_channel(call.scale, absent=1.0)

    def split(self, tensor: Array) -> Array:
        return np.moveaxis(tensor, self.axis, 1).reshape(self.shape)

    def join(self, grouped: Array) -> Array:
        return np.moveaxis(grouped.reshape(self.channels_first), 1, self.axis)

    def per_channel(self, vector: Array, absent: float) -> Array:
        return absent if vector is None else np.abs(vector).reshape(*self.shape[1:3], 1)

    def mean(self, grouped: Array) -> Array:
        return (grouped / self.count).sum((2, 3), keepdims=True)


def exact_call(x: Array, scale: Array, bias: Array, **attrs: Any) -> SimpleNamespace:
    """A call with its outputs, for the error scale of an op that is built on this one."""
    scale, bias = (each if each is None else each.ravel() for each in (scale, bias))
    outputs = run_op(
        "placeops::group_norm", x, scale, bias, place="cpu", variant="reference", **attrs
    )
    return SimpleNamespace(x=x, scale=scale, bias=bias, **outputs._asdict(), **attrs)


def error_scale(call: SimpleNamespace) -> dict[str, Array]:
    view = _Grouped(call)
    return {
        "y": view.join(view.growth * view.xn * view.scale + view.per_channel(call.bias, 0.0)),
        "mean": np.abs(call.mean) + view.growth[..., 0, 0] * np.sqrt(call.variance),
        "variance": view.growth[..., 0, 0] * call.variance,
    }


def grad_error_scale(call: SimpleNamespace) -> dict[str, Array]:
    view = _Grouped(call)
    y_grad = view.split(call.y_grad)
    g = np.abs(y_grad) * view.scale
    means = view.mean(g) + view.xn * view.mean(g * view.xn)
    return {
        "x_grad": view.join(view.rstd * (g + view.growth * means)),
        "scale_grad": sum_error_scale(y_grad * view.xn, (0, 3)).ravel(),
        "bias_grad": sum_error_scale(y_grad, (0, 3)).ravel(),
    }


def _affine(channels: int) -> dict[str, Any]:
    return {"scale": normal(channels, mean=1), "bias": normal(channels)}


def _channel_offsets(rng: Any, dtype: Any) -> Array:
    return 0.05 * rng.standard_normal((2, 8, 9, 9)) + 20 * rng.standard_normal((2, 8, 1, 1))


_LAST = {"data_layout": "NHWC"}
_WIDE = ("float32", "float64")
_FLOAT32_SCALE = np.linspace(-2, 2, 8, dtype=np.float32)

# fmt: off
_CASES = [
    ordinary("nchw", x=normal(2, 8, 8, 8), **_affine(8), groups=2),
    ordinary("nhwc", x=normal(2, 8, 8, 32), **_affine(32), groups=4, **_LAST),
    ordinary("no_affine", x=normal(2, 4, 4, 4, mean=3, std=2), groups=2),
    ordinary("scale_only", x=normal(2, 4, 4, 4), scale=normal(4), groups=4),
    ordinary("bias_only", x=normal(2, 4, 4, 4), bias=normal(4), groups=1, **_LAST),
    ordinary("large_epsilon", x=normal(2, 4, 8, std=0.5), **_affine(4), groups=2, epsilon=0.5),
    ordinary("float32_affine", x=normal(2, 8, 16), scale=_FLOAT32_SCALE, bias=normal(8), groups=2).only(*HALF_DTYPES),
    ragged("nchw_odd", x=normal(3, 6, 7, 5), **_affine(6), groups=2),
    ragged("nhwc_odd", x=normal(3, 7, 5, 6), **_affine(6), groups=2, **_LAST),
    ragged("nhwc_wide", x=normal(2, 3, 7, 150), **_affine(150), groups=10, **_LAST),
    ragged("rank2", x=normal(5, 21), **_affine(21), groups=3),
    ragged("rank3_short", x=normal(4, 15, 3), **_affine(15), groups=3, data_layout="NCL"),
    ragged("rank5", x=normal(2, 3, 2, 5, 9), **_affine(9), groups=3, data_layout="NDHWC"),
    ragged("one_long_group", x=normal(1, 3, 67, 61), **_affine(3), groups=1),
    ragged("one_long_group_nhwc", x=normal(1, 67, 61, 3), **_affine(3), groups=1, **_LAST),
    hard("one_element_groups", x=normal(3, 4), **_affine(4), groups=4),
    hard("offset", x=normal(2, 8, 16, 16, mean=1000), **_affine(8), groups=2),
    hard("offset_nhwc", x=normal(2, 16, 16, 8, mean=1000), **_affine(8), groups=2, **_LAST),
    hard("narrow_offset", x=normal(2, 8, 16, 16, mean=1000, std=0.01), **_affine(8), groups=2).only(*_WIDE),
    hard("narrow_offset_nhwc", x=normal(2, 16, 16, 8, mean=1000, std=0.01), **_affine(8), groups=2, **_LAST).only(*_WIDE),
    hard("channel_offsets", x=_channel_offsets, **_affine(8), groups=2),
    hard("constant", x=full(1, 4, 33, 33, value=1234.567), **_affine(4), groups=2),
    hard("constant_nhwc", x=full(1, 33, 33, 4, value=1234.567), **_affine(4), groups=2, **_LAST),
    hard("zeros_tiny_epsilon", x=full(2, 4, 5, 5, value=0), **_affine(4), groups=2, epsilon=1e-12),
    hard("epsilon_below_float32", x=full(1, 2, 3, value=0), **_affine(2), groups=1, epsilon=1e-50),
    hard("small_variance", x=normal(2, 4, 6, 6, std=3e-3), **_affine(4), groups=2),
    hard("zero_epsilon", x=normal(2, 4, 6, 6, std=1e-3), **_affine(4), groups=2, epsilon=0),
    hard("outlier_first", x=planted(normal(1, 2, 48, 48), (0, 0, 0, 0), 3e4), **_affine(2), groups=1),
    hard("square_overflows_float16", x=normal(2, 4, 16, 16, std=300), **_affine(4), groups=2),
    hard("sum_of_squares_overflows", x=toward_limit(normal(2, 4, 16, 16, std=0.2), 0.5), **_affine(4), groups=2),
    hard("sum_of_squares_overflows_nhwc", x=toward_limit(normal(2, 16, 16, 4, std=0.2), 0.5), **_affine(4), groups=2, **_LAST),
    hard("sum_overflows", x=toward_limit(full(1, 4, 9, value=0.5), 1), **_affine(4), groups=2),
    hard("zero_scale", x=normal(2, 4, 5, 5), scale=[0, 1, 1, 1], bias=normal(4), groups=2),
    hard("tiny_scale", x=normal(2, 4, 5, 5), scale=full(4, value=1e-6), bias=full(4, value=1), groups=2),
    hard("nan", x=planted(normal(2, 6, 5, 5), (1, 2, 3, 3), np.nan), **_affine(6), groups=3),
    hard("infinity_nhwc", x=planted(normal(2, 5, 5, 6), (0, 1, 1, 4), np.inf), **_affine(6), groups=3, **_LAST),
    empty("no_samples", x=normal(0, 4, 3, 3), **_affine(4), groups=2),
    empty("no_positions", x=normal(2, 4, 0, 3), **_affine(4), groups=2),
    empty("no_channels", x=normal(2, 3, 0), **_affine(0), groups=2, epsilon=0, **_LAST),
    invalid("rank1", "rank 2", x=normal(4), groups=2),
    invalid("groups_missing", "groups is required", x=normal(2, 4)),
    invalid("groups_zero", "groups must be", x=normal(2, 4), groups=0),
    invalid("groups_not_divisor", "must divide", x=normal(2, 4, 3), groups=3),
    invalid("epsilon_negative", "epsilon must be", x=normal(2, 4), groups=2, epsilon=-2),
    invalid("epsilon_beyond_float32", "epsilon must be", x=normal(2, 4), groups=2, epsilon=1e39),
    invalid("epsilon_far_below_float32", "at least 1e-60", x=normal(2, 4), groups=2, epsilon=1e-80).only("float16", "float32"),
    invalid("epsilon_nan", "epsilon must be", x=normal(2, 4), groups=2, epsilon=math.nan),
    invalid("layout_unknown", "data_layout must be", x=normal(2, 4), groups=2, data_layout="CHWN"),
    invalid("scale_for_other_layout", "scale must have shape", x=normal(2, 4, 6), scale=normal(4), groups=2, **_LAST),
    invalid("bias_rank2", "bias must have shape", x=normal(2, 4), bias=normal(4, 1), groups=2),
    invalid("integer_x", "dtype int32", x=np.ones((2, 4), np.int32), groups=2),
    invalid("wider_scale", "scale has dtype", x=normal(2, 4), scale=np.ones(4), groups=2).only("float32", *HALF_DTYPES),
]

_GRAD_CASES = [
    hard("one_hot_cotangent", x=[[[[0, 1]], [[2, 5]]]], y_grad=[[[[1, 0]], [[0, 0]]]], groups=1),
    hard("cotangent_with_offset", x=normal(4, 4, 24, 24), **_affine(4), y_grad=normal(4, 4, 24, 24, mean=5), groups=2),
    hard("nan_cotangent", x=normal(2, 4, 9), **_affine(4), y_grad=planted(normal(2, 4, 9), (0, 3, 8), np.nan), groups=2),
    invalid("y_grad_shape", "y_grad must have shape", x=normal(2, 4, 3), y_grad=normal(2, 4, 2), groups=2),
    invalid("mean_shape", "mean must have shape", x=normal(2, 4, 3), mean=normal(2, 4), groups=2),
]
# fmt: on


def fuzz(rng: Any) -> dict[str, Any]:
    batch = random_size(rng, 4)
    groups = 1 + random_size(rng, 7)
    layout = one_of(rng, "NCHW", "NHWC")
    channels, spatial = groups * random_size(rng, 20), random_shape(rng, rng.integers(4), 600)
    shape = (batch, channels, *spatial) if layout == "NCHW" else (batch, *spatial, channels)
    affine = {name: recipe for name, recipe in _affine(channels).items() if rng.random() < 0.7}
    x = normal(*shape, mean=one_of(rng, 0, 1, -100), std=one_of(rng, 1, 0.1, 30))
    return {
        "x": x,
        **affine,
        "groups": groups,
        "epsilon": one_of(rng, 1e-5, 1e-3, 1),
        "data_layout": layout,
    }


INPUTS = [
    Input("x", "Rank 2 or more, with C channels.", aliases=["X"]),
    Input("scale", "[C].", optional=True, dtype=SAME_OR_WIDENED, aliases=["Scale"]),
    Input("bias", "[C].", optional=True, dtype=SAME_OR_WIDENED, aliases=["Bias"]),
]
ATTRS = [
    IntAttr("groups", "Divides C; a group is C/groups neighbouring channels.", minimum=1),
    EPSILON,
    LayoutAttr(
        "data_layout",
        synonyms={"NCL": "NCHW", "NCDHW": "NCHW", "NLC": "NHWC", "NDHWC": "NHWC"},
        aliases=["data_format"],
    ),
]

register_op(
    "group_norm",
    traits=Trait.PURE,
    doc="y = (x - mean) / sqrt(variance + epsilon) * scale + bias, over groups of channels.",
    inputs=INPUTS,
    attrs=ATTRS,
    outputs=[
        Output("y", "Like x.", aliases=["Y"]),
        Output("mean", "[N, groups].", dtype=WIDENED, aliases=["Mean"]),
        Output(
            "variance", "[N, groups]; biased, without epsilon.", dtype=WIDENED, aliases=["Variance"]
        ),
    ],
    dtypes=FLOAT_DTYPES,
    infer_shape=infer_shape,
    split=split,
    cases=_CASES,
    fuzz=fuzz,
    accuracy=Accuracy(error_scale, bounds={"variance": (0, math.inf)}),
    gradient=Gradient(
        doc="With xn the normalized x and g = y_grad * scale: "
        "x_grad = (g - mean(g) - xn * mean(g * xn)) / sqrt(variance + epsilon).",
        of=["y"],
        wrt=["x", "scale", "bias"],
        # x rather than y: xn cannot be recovered from y where scale is 0.
        reads=["x", "scale", "bias", "mean", "variance"],
        cases=_GRAD_CASES,
        accuracy=Accuracy(grad_error_scale),
    ),
)
