"""Activations, normalization, dropout and losses."""

import math

from placeops.program import Tensor

from ..lowering.common import (
    axis_of,
    op,
    op_outputs,
)
from ..lowering.formulas import in_compute_dtype, widened
from ..lowering.table import Call, Float
from .entries import LAYOUTS, entry, one_to_one

one_to_one("relu relu6 sigmoid logsigmoid silu swish hardswish softsign")
one_to_one("gelu", "approximate")
one_to_one("leaky_relu", "negative_slope")
one_to_one("elu celu", "alpha")
one_to_one("selu", "scale alpha")
one_to_one("hardsigmoid", "slope offset")
one_to_one("hardtanh", "t_min t_max")
one_to_one("softplus", "beta threshold")
entry("tanh_shrink")(in_compute_dtype(lambda x: x - x.tanh()))
entry("hardshrink")(lambda x, *, threshold: x.constant(0).where(x.abs() < threshold, x))
entry("thresholded_relu")(
    lambda x, *, threshold, value=0: x.constant(value).where(x <= threshold, x)
)


@entry("softmax log_softmax")
def _softmax(x: Tensor, *, call: Call, axis: int) -> Tensor:
    return op(call.node.kind, x if x.ndim else x[None], axis=axis).reshape(x.shape)


@entry("softshrink")
@in_compute_dtype
def _softshrink(x: Tensor, *, threshold: float) -> Tensor:
    return x - x.maximum(-threshold).minimum(threshold)


@entry("mish")
def _mish(x: Tensor, *, lambda_: float) -> Tensor:
    if lambda_ >= 20:  # there tanh(softplus(x)) rounds to 1, with or without the threshold
        return op("mish", x)
    wide = widened(x)
    return (wide * op("softplus", wide, threshold=lambda_).tanh()).astype(x.dtype)


@entry("rrelu", is_test=[True])
def _rrelu(x: Tensor, *, lower: float, upper: float) -> Tensor:
    return op("leaky_relu", x, negative_slope=(lower + upper) / 2)


@entry("prelu", data_format=LAYOUTS, mode=["all", "channel", "element"])
def _prelu(x: Tensor, alpha: Tensor, *, data_format: str, mode: str) -> Tensor:
    channel = [-1] if data_format[-1] == "C" else [-1, *[1] * (x.ndim - 2)]
    alpha = alpha.reshape({"all": (), "channel": channel, "element": x.shape[1:]}[mode])
    return op("prelu", x, alpha)


@entry("maxout")
def _maxout(x: Tensor, *, groups: int, axis: int) -> Tensor:
    axis = axis_of(axis, x.ndim)
    shape = *x.shape[:axis], x.shape[axis] // groups, groups, *x.shape[axis + 1 :]
    return x.reshape(shape).max(axis + 1)


@entry(
    "dropout",
    is_test=[True],
    mode=["upscale_in_train", "downgrade_in_infer"],
    seed=None,
    fix_seed=None,
)
def _dropout(x: Tensor, _seed: Tensor | None, p: Float, *, mode: str) -> Tensor:
    return x if mode == "upscale_in_train" else op("scale", x, scale=1 - p)


one_to_one("layer_norm", "epsilon begin_norm_axis")
one_to_one("instance_norm", "epsilon")
one_to_one("spectral_norm", "dim power_iters eps")


def _layout(data_format: str) -> str:
    return "NHWC" if data_format[-1] == "C" and data_format != "NC" else "NCHW"


# Momentum moves only the running statistics, and a pass that updates those does not read them.
@entry("batch_norm batch_norm_ sync_batch_norm_", data_format=LAYOUTS, momentum=None)
def _batch_norm(
    *inputs: Tensor | None,
    is_test: bool,
    epsilon: float,
    data_format: str,
    use_global_stats: bool,
    trainable_statistics: bool,
) -> Tensor:
    is_test = use_global_stats or (is_test and not trainable_statistics)
    attrs = {"is_test": is_test, "use_global_stats": is_test, "epsilon": epsilon}
    return op("batch_norm", *inputs, **attrs, data_format=_layout(data_format))


@entry("group_norm", data_format=LAYOUTS)
def _group_norm(*inputs: Tensor | None, epsilon: float, groups: int, data_format: str) -> Tensor:
    return op(
        "group_norm", *inputs, epsilon=epsilon, groups=groups, data_layout=_layout(data_format)
    )


@entry("rms_norm")
def _rms_norm(
    x: Tensor, scale: Tensor | None, *, normalized_shape: list[int], epsilon: float
) -> Tensor:
    return op("rms_norm", x, scale, epsilon=epsilon, begin_norm_axis=x.ndim - len(normalized_shape))


@entry("bilinear")
@in_compute_dtype
def _bilinear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = ((x @ weight) * y).sum(-1).T
    return out if bias is None else out + bias


@entry("cross_entropy_with_softmax", use_softmax=[True], numeric_stable_mode=None)
def _cross_entropy_with_softmax(
    x: Tensor, label: Tensor, *, soft_label: bool, ignore_index: int, axis: int
) -> tuple[Tensor, ...]:
    if soft_label:
        logs = op("log_softmax", widened(x), axis=axis)
        is_masked = (label == 0) & (logs == -math.inf)  # 0 log 0 is 0
        terms = widened(label) * logs.where(~is_masked, 0)
        return op("softmax", x, axis=axis), (-terms.sum(axis, keepdims=True)).astype(x.dtype)
    attrs = {"ignore_index": ignore_index, "axis": axis}
    return tuple(op_outputs("cross_entropy_with_softmax", x, label, **attrs))
