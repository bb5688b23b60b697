"""Activations, normalization, dropout and losses."""

from typing import Any

from placeops.program import Tensor
from placeops.registry import run_op

from .entries import LAYOUTS, Float, axis_of, entry, op, same

same("relu relu6 sigmoid logsigmoid silu swish hardswish softsign")
same("softmax log_softmax", "axis")
same("gelu", "approximate")
same("leaky_relu", "negative_slope")
same("elu celu", "alpha")
same("selu", "scale alpha")
same("hardsigmoid", "slope offset")
same("hardtanh", "t_min t_max")
same("softplus", "beta threshold")
entry("tanh_shrink")(lambda x: x - x.tanh())
entry("hardshrink")(lambda x, *, threshold: x.where(~(x.abs() <= threshold), 0))
entry("softshrink")(lambda x, *, threshold: x - x.maximum(-threshold).minimum(threshold))
entry("thresholded_relu")(lambda x, *, threshold, value=0: x.where(x > threshold, value))


@entry("mish")
def _mish(x: Tensor, *, lambda_: float) -> Tensor:
    # Above 20, tanh(softplus(x)) rounds to 1 with or without the threshold.
    return op("mish", x) if lambda_ >= 20 else x * op("softplus", x, threshold=lambda_).tanh()


@entry("rrelu", is_test=[True])
def _rrelu(x: Tensor, *, lower: float, upper: float) -> Tensor:
    return op("leaky_relu", x, negative_slope=(lower + upper) / 2)


@entry("prelu", data_format=LAYOUTS, mode=["all", "channel", "element"])
def _prelu(x: Tensor, alpha: Tensor, *, data_format: str, mode: str) -> Tensor:
    channel = [-1] if data_format[-1] == "C" else [-1, *[1] * (x.ndim - 2)]
    alpha = alpha.reshape({"all": (), "channel": channel, "element": x.shape[1:]}[mode])
    return x.where(x > 0, x * alpha)


@entry("maxout")
def _maxout(x: Tensor, *, groups: int, axis: int) -> Any:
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
    return x if mode == "upscale_in_train" else x * (1 - p)


same("layer_norm", "epsilon begin_norm_axis")
same("instance_norm", "epsilon")
same("spectral_norm", "dim power_iters eps")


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
def _bilinear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    out = ((x @ weight) * y).sum(-1).T
    return out if bias is None else out + bias


@entry("cross_entropy_with_softmax", use_softmax=[True], numeric_stable_mode=None)
def _cross_entropy_with_softmax(
    x: Tensor, label: Tensor, *, soft_label: bool, ignore_index: int, axis: int
) -> Any:
    if soft_label:
        loss = -(label * op("log_softmax", x, axis=axis)).sum(axis, keepdims=True)
        return op("softmax", x, axis=axis), loss
    return tuple(
        run_op(
            "placeops::cross_entropy_with_softmax", x, label, ignore_index=ignore_index, axis=axis
        )
    )
