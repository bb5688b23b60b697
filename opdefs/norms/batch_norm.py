"""batch_norm: normalize each channel, by the batch's statistics or by running ones."""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np

from placeops.program import Tensor
from placeops.registry import (
    FLOAT_DTYPES,
    WIDENED,
    Accuracy,
    Array,
    BoolAttr,
    FloatAttr,
    Gradient,
    Input,
    LayoutAttr,
    Output,
    Shape,
    Split,
    TensorMeta,
    Trait,
    register_op,
)

from ..casekit import (
    empty,
    full,
    hard,
    invalid,
    normal,
    ordinary,
    planted,
    ragged,
    sum_error_scale,
    uniform,
)
from ..common.channels import as_group_norm, infer_channels, normalized_grad, per_channel
from ..common.ranges import SMALL_EPSILON, finite_or_nan, loss_scale, one_for_zero
from ..common.rows import EPSILON
from . import group_norm

_STATISTICS = ("mean_out", "variance_out", "saved_mean", "saved_variance")


def is_training(*, is_test: bool, use_global_stats: bool, **_: Any) -> bool:
    return not (is_test or use_global_stats)


def _channel_axis(x: TensorMeta, data_format: str) -> int:
    return 1 if data_format == "NCHW" else x.ndim - 1


def by_channel(x: Array, data_format: str) -> Array:
    """An array or a Tensor as [outer, C, inner]."""
    axis = _channel_axis(x, data_format)
    return x.reshape(math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))


def as_one_sample(x: Tensor) -> tuple[Tensor, str]:
    """[outer, C, inner] as one sample for group_norm, and its layout."""
    outer, channels, inner = x.shape
    if inner == 1:
        return x.reshape(1, outer, channels), "NHWC"
    return x.transpose(1, 0, 2).reshape(1, channels, outer * inner), "NCHW"


def as_batch(sample: Tensor, shape: Shape) -> Tensor:
    outer, channels, inner = shape
    return sample if inner == 1 else sample.reshape(channels, outer, inner).transpose(1, 0, 2)


def running_std(variance: Tensor, epsilon: float) -> Tensor:
    if epsilon == 0 or 1e-30 < epsilon < 1e30:
        return (variance + epsilon).sqrt()
    # This epsilon may round to 0, or overflow the sum.
    unit = variance.maximum(0).sqrt().maximum(math.sqrt(epsilon)).detach()
    return (variance / unit / unit + (math.sqrt(epsilon) / unit) ** 2).sqrt() * unit


def times_gain(x: Tensor, scale: Tensor | None, std: Tensor) -> Tensor:
    """x * scale / std for [outer, C, inner]. The quotient may be out of range, but not its root."""
    if scale is None:
        return x / std[:, None]
    scale_root, std_root = one_for_zero(scale.maximum(-scale)).sqrt().detach(), std.sqrt()
    return x * (scale / scale_root / std_root)[:, None] * (scale_root / std_root)[:, None]


def infer_shape(x: TensorMeta, *vectors: TensorMeta | None, **attrs: Any) -> Any:
    named = dict(zip(["mean", "variance", "scale", "bias"], vectors, strict=True))
    channels = infer_channels(x, _channel_axis(x, attrs["data_format"]), attrs["epsilon"], **named)
    return x.shape, *[channels if is_training(**attrs) else None] * len(_STATISTICS)


def split(x: TensorMeta, *vectors: TensorMeta | None, **attrs: Any) -> Split:
    axis = _channel_axis(x, attrs["data_format"])
    labels = [k if k == axis or not is_training(**attrs) else None for k in range(x.ndim)]
    per_vector = dict.fromkeys(["mean", "variance", "scale", "bias", *_STATISTICS], (axis,))
    return Split({"x": labels, "out": labels, **per_vector})


def _rule(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    out_grad: Tensor,
    **attrs: Any,
) -> Any:
    x, out_grad = (by_channel(each, attrs["data_format"]) for each in (x, out_grad))
    if is_training(**attrs):
        (sample, layout), y_grad = as_one_sample(x), as_one_sample(out_grad)[0]
        x_grad, *others = normalized_grad(sample, scale, bias, y_grad, attrs["epsilon"], layout)
        return as_batch(x_grad, x.shape), *others
    std = running_std(variance, attrs["epsilon"])
    x_grad, bias_grad = times_gain(out_grad, scale, std), out_grad.sum((0, 2))
    if attrs["epsilon"] < SMALL_EPSILON:
        factor = loss_scale(std)
        out_grad, std = out_grad * factor[:, None], std * factor
    return x_grad, finite_or_nan((out_grad * (x - mean[:, None])).sum((0, 2))) / std, bias_grad


class _Channels:
    """A call's tensors as [1, C, all else], for the error scales."""

    def __init__(self, call: SimpleNamespace) -> None:
        self.axis = _channel_axis(call.x, call.data_format)
        self.moved = np.moveaxis(call.x, self.axis, 0).shape
        self.x = self.split(call.x)
        rstd = 1 / np.sqrt(call.variance + call.epsilon)[:, None]
        # A sound kernel may fold the running mean into the bias.
        self.xn = (np.abs(self.x) + np.abs(call.mean)[:, None]) * rstd
        self.scale = 1 if call.scale is None else np.abs(call.scale)[:, None]
        self.gain = self.scale * rstd

    def split(self, x: Array) -> Array:
        return np.moveaxis(x, self.axis, 0).reshape(1, self.moved[0], math.prod(self.moved[1:]))

    def join(self, x: Array) -> Array:
        return np.moveaxis(x.reshape(self.moved), 0, self.axis)


def _error_scale(call: SimpleNamespace) -> dict[str, Array]:
    view = _Channels(call)
    if not is_training(**vars(call)):
        bias = 0 if call.bias is None else np.abs(call.bias)[:, None]
        return {"out": view.join(view.xn * view.scale + bias)}
    scales = group_norm.error_scale(as_group_norm(call, view.x))
    mean, variance = (scales[name].ravel()[: len(call.mean)] for name in ("mean", "variance"))
    return {
        "out": view.join(scales["y"]),
        "mean_out": np.abs(call.mean) + mean,
        "variance_out": np.abs(call.variance) + variance,
        "saved_mean": mean,
        "saved_variance": variance,
    }


def _grad_error_scale(call: SimpleNamespace) -> dict[str, Array]:
    view = _Channels(call)
    out_grad = view.split(call.out_grad)
    if is_training(**vars(call)):
        scales = group_norm.grad_error_scale(as_group_norm(call, view.x, out_grad))
        return scales | {"x_grad": view.join(scales["x_grad"])}
    return {
        "x_grad": view.join(np.abs(out_grad) * view.gain),
        "scale_grad": sum_error_scale(out_grad * view.xn, (0, 2)),
        "bias_grad": sum_error_scale(out_grad, (0, 2)),
    }


def _running(channels: int) -> dict[str, Any]:
    return {"mean": normal(channels), "variance": uniform(channels, low=0.5, high=2)}


def _vectors(channels: int) -> dict[str, Any]:
    return _running(channels) | {"scale": normal(channels, mean=1), "bias": normal(channels)}


# fmt: off
_CASES = [
    ordinary("inference", x=normal(2, 8, 4, 4), **_vectors(8), is_test=True),
    ordinary("training", x=normal(4, 8, 2, 2, mean=1, std=2), **_vectors(8)),
    ragged("frozen_nhwc", x=normal(2, 3, 5, 7), **_running(7), use_global_stats=True, data_format="NHWC", epsilon=0.5),
    ragged("training_nhwc", x=normal(3, 5, 7), **_running(7), data_format="NLC", momentum=0.25),
    hard("offset", x=normal(37, 3, mean=1000), **_vectors(3)),
    hard("constant", x=full(3, 2, 11, value=1234.567), **_vectors(2)),
    hard("nan_stays_in_its_channel", x=planted(normal(2, 3, 5), (1, 1, 2), math.nan), **_running(3)),
    hard("zero_variance", x=normal(2, 2, 3), mean=[0, 1], variance=[0, 0], is_test=True),
    empty("no_samples", x=normal(0, 3, 2), **_vectors(3)),
    invalid("rank1", "rank 2", x=normal(3), **_running(3)),
    invalid("other_layout", "mean must have shape", x=normal(2, 3, 4), **_running(4)),
]
# fmt: on

register_op(
    "batch_norm",
    traits=Trait.PURE,
    doc="out = (x - mean) / sqrt(variance + epsilon) * scale + bias, for each channel. Training "
    "takes the batch's mean and variance, and also gives the statistics, which are otherwise None.",
    inputs=[
        Input("x", "Rank 2 or more, with C channels."),
        per_channel("mean", optional=False),
        per_channel("variance", optional=False),
        per_channel("scale"),
        per_channel("bias"),
    ],
    attrs=[
        BoolAttr("is_test", "Inference: use the given mean and variance.", default=False),
        FloatAttr("momentum", "The old statistics' share.", default=0.9, minimum=0, maximum=1),
        EPSILON,
        LayoutAttr(
            "data_format",
            synonyms=dict.fromkeys(["NC", "NCL", "NCDHW"], "NCHW")
            | dict.fromkeys(["NLC", "NDHWC"], "NHWC"),
            aliases=["data_layout"],
        ),
        BoolAttr("use_global_stats", "As is_test.", default=False),
    ],
    outputs=[
        Output("out", "Like x."),
        Output("mean_out", "The new running mean.", optional=True, dtype=WIDENED),
        Output("variance_out", "The new running variance.", optional=True, dtype=WIDENED),
        Output("saved_mean", "The batch's.", optional=True, dtype=WIDENED),
        Output("saved_variance", "The batch's; biased.", optional=True, dtype=WIDENED),
    ],
    dtypes=FLOAT_DTYPES,
    infer_shape=infer_shape,
    split=split,
    cases=_CASES,
    accuracy=Accuracy(_error_scale, bounds={"saved_variance": (0, math.inf)}),
    gradient=Gradient(rule=_rule, wrt=["x", "scale", "bias"], accuracy=Accuracy(_grad_error_scale)),
)
