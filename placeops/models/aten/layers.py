"""Products, softmax and the norms, with their backward operators."""

import functools
import math
import string
from collections.abc import Sequence
from typing import Any

from placeops.program import Tensor
from placeops.registry import compute_dtype

from ..lowering import formulas
from ..lowering.common import iota, on_axis, op, op_outputs, tracer_of
from ..lowering.einsum import einsum
from ..lowering.gradients import gradients
from ..lowering.table import Call
from .entries import Unread, entry, supported

Maybe = Tensor | None

entry("mm bmm mv dot")(lambda a, b: formulas.matmul(a, b))


@entry("addmm baddbmm")
def _addmm(c: Tensor, a: Tensor, b: Tensor, *, beta: float, alpha: float) -> Tensor:
    return formulas.gemm(a, b, c, alpha, beta)


@entry("addbmm")
def _addbmm(c: Tensor, a: Tensor, b: Tensor, *, beta: float, alpha: float) -> Tensor:
    depth = b.shape[0] * b.shape[1]
    a, b = a.transpose(1, 0, 2).reshape(a.shape[1], depth), b.reshape(depth, b.shape[2])
    return formulas.gemm(a, b, c, alpha, beta)


@entry("_trilinear", unroll_dim=None)
def _trilinear(a: Tensor, b: Tensor, c: Tensor, *axes: Any) -> Tensor:
    """Lists of the axes that each factor lacks come first, and then those that are summed."""
    labels = string.ascii_letters[: a.ndim + len(axes[0])]
    *terms, out = ("".join(x for k, x in enumerate(labels) if k not in each) for each in axes[:4])
    return einsum(f"{','.join(terms)}->{out}", [a, b, c])


@entry("_linalg_eigh")
def _eigenvalues(x: Tensor, uplo: str, _: bool, *, call: Call) -> Tensor:
    supported(not call.has_output(1), "eigenvectors")
    return op("eigvalsh", x, uplo=uplo, is_test=True)


def _along(name: str, dim: int, *given: Tensor) -> Tensor:
    return op(name, *given, axis=dim) if given[0].ndim else op(name, *(x[None] for x in given))[0]


for _name in ("softmax", "log_softmax"):
    entry(f"_{_name}", half_to_float=None)(
        lambda x, dim, *, call, name=_name: _along(name, dim, x.astype(call.dtype))
    )
    # log_softmax_grad takes the input, and the output is an input that gives itself.
    entry(f"_{_name}_backward_data", input_dtype=None)(
        lambda grad, out, dim, *, name=_name: _along(f"{name}_grad", dim, out, grad)
    )


@entry("_safe_softmax", dtype=None)
def _safe_softmax(x: Tensor, dim: int, *, call: Call) -> Tensor:
    """A row that is all masked gives zeros."""
    x = x.astype(call.dtype)
    is_seen = (x != -math.inf).max(dim if x.ndim else None, keepdims=True)
    return _along("softmax", dim, x).where(is_seen, 0)


@entry("nll_loss_backward nll_loss2d_backward")
def _nll_loss_backward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Maybe,
    reduction: int,
    ignore_index: int,
    total_weight: Tensor,
) -> Tensor:
    """One pass over the result, where torch's rule scatters into zeros."""
    axis, is_counted = min(x.ndim - 1, 1), target != ignore_index
    slope = -(grad / total_weight if reduction == 1 else grad)  # 1 is the mean
    slope = slope if weight is None else slope * weight.take(target.where(is_counted, 0), 0)
    shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    classes = on_axis(iota(tracer_of(x), x.shape[axis]), axis, x.ndim).astype(target.dtype)
    slope = slope.where(is_counted, 0).reshape(shape)
    return slope.where(classes == target.reshape(shape), 0)


# Norms. torch saves 1 / std where our grad ops take the variance, so those find their own.


def _normalized(name: str, x: Tensor, *vectors: Maybe, **attrs: Any) -> Any:
    """Under autocast the vectors may be wider than x, and then they are not rounded."""
    if any(each is not None and each.dtype != x.dtype for each in vectors):
        wide = compute_dtype(x.dtype)
        x, vectors = x.astype(wide), tuple(v if v is None else v.astype(wide) for v in vectors)
    return op_outputs(name, x, *vectors, **attrs)


def _as_rows(statistic: Tensor, x: Tensor) -> Tensor:
    return statistic.reshape(*statistic.shape, *[1] * (x.ndim - statistic.ndim))


def _wanted(found: Sequence[Maybe], mask: Sequence[bool]) -> tuple[Maybe, ...]:
    return tuple(x if is_wanted else None for x, is_wanted in zip(found, mask, strict=True))


def _affine_gradients(
    forward: Any, grad: Tensor, x: Tensor, scale: Maybe, shape: Sequence[int], *fixed: Maybe
) -> tuple[Maybe, ...]:
    """No gradient depends on the bias's values, and torch may ask for that of an absent scale."""
    scale = x.full(1, tuple(shape)) if scale is None else scale
    return gradients(lambda *given: forward(*given)[0], [x, scale, scale.full(0)], grad, fixed)


@entry("native_layer_norm")
def _layer_norm(x: Tensor, shape: Sequence[int], scale: Maybe, bias: Maybe, eps: float) -> Any:
    attrs = {"epsilon": eps, "begin_norm_axis": x.ndim - len(shape)}
    y, mean, variance = _normalized("layer_norm", x, scale, bias, **attrs)
    return y, _as_rows(mean, x), _as_rows(op("rsqrt", variance + eps), x)


@entry("native_layer_norm_backward")
def _layer_norm_backward(
    grad: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Unread,
    rstd: Unread,
    scale: Maybe,
    bias: Unread,
    mask: Sequence[bool],
    *,
    eps: float,
) -> Any:
    def forward(x: Tensor, scale: Tensor, bias: Tensor) -> Any:
        return _layer_norm(x, shape, scale, bias, eps)

    return _wanted(_affine_gradients(forward, grad, x, scale, shape), mask)


@entry("native_group_norm", n=None, c=None, hxw=None)
def _group_norm(x: Tensor, weight: Maybe, bias: Maybe, *, group: int, eps: float) -> Any:
    y, mean, variance = _normalized("group_norm", x, weight, bias, groups=group, epsilon=eps)
    return y, mean, op("rsqrt", variance + eps)


@entry("native_group_norm_backward", n=None, c=None, hxw=None)
def _group_norm_backward(
    grad: Tensor,
    x: Tensor,
    mean: Unread,
    rstd: Unread,
    scale: Maybe,
    *,
    group: int,
    output_mask: Sequence[bool],
    eps: float,
) -> Any:
    forward = functools.partial(_group_norm, group=group, eps=eps)
    return _wanted(_affine_gradients(forward, grad, x, scale, x.shape[1:2]), output_mask)


@entry("_fused_rms_norm")
def _rms_norm(x: Tensor, shape: Sequence[int], scale: Maybe, eps: float | None) -> Any:
    if eps is None:
        eps = 2.0 ** (-52 if x.dtype == "float64" else -23)
    y, inverse = _normalized("rms_norm", x, scale, epsilon=eps, begin_norm_axis=x.ndim - len(shape))
    return y, _as_rows(inverse, x)


@entry("_fused_rms_norm_backward")
def _rms_norm_backward(
    grad: Tensor,
    x: Tensor,
    shape: Sequence[int],
    rstd: Unread,
    scale: Maybe,
    mask: Sequence[bool],
    *,
    eps: float | None,
) -> Any:
    return _wanted(gradients(lambda x, w: _rms_norm(x, shape, w, eps)[0], [x, scale], grad), mask)


@entry("native_batch_norm _native_batch_norm_legit_functional")
def _batch_norm(
    x: Tensor,
    scale: Maybe,
    bias: Maybe,
    mean: Maybe,
    variance: Maybe,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    wide = compute_dtype(x.dtype)
    mean, variance = (
        x.constant(value).astype(wide).full(value, x.shape[1:2]) if v is None else v.astype(wide)
        for v, value in ((mean, 0), (variance, 1))
    )
    if any(v is not None and v.dtype != x.dtype for v in (scale, bias)):
        x, scale, bias = (v if v is None else v.astype(wide) for v in (x, scale, bias))  # type: ignore[assignment]
    made = op_outputs(
        "batch_norm", x, mean, variance, scale, bias, epsilon=eps, is_test=not training
    )
    if not training:
        return made.out, mean[:0], mean[:0], mean, variance
    count = x.size // x.shape[1]  # torch's running variance is unbiased, and Paddle's is not
    unbiased = made.saved_variance * count / (count - 1)
    running = [
        old * (1 - momentum) + new * momentum
        for old, new in ((mean, made.saved_mean), (variance, unbiased))
    ]
    return made.out, made.saved_mean, op("rsqrt", made.saved_variance + eps), *running


@entry("_native_batch_norm_legit_no_training")
def _batch_norm_no_training(
    x: Tensor, scale: Maybe, bias: Maybe, mean: Tensor, variance: Tensor, *rest: Any
) -> Any:
    return _batch_norm(x, scale, bias, mean, variance, False, *rest)


@entry("_native_batch_norm_legit.no_stats")
def _batch_norm_no_statistics(x: Tensor, scale: Maybe, bias: Maybe, *rest: Any) -> Any:
    return _batch_norm(x, scale, bias, None, None, *rest)


@entry("native_batch_norm_backward")
def _batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    scale: Maybe,
    mean: Maybe,
    variance: Maybe,
    saved_mean: Unread,
    saved_invstd: Unread,
    training: bool,
    eps: float,
    mask: Sequence[bool],
) -> Any:
    forward = functools.partial(_batch_norm, training=training, momentum=0, eps=eps)
    fixed = (None, None) if training else (mean, variance)
    return _wanted(_affine_gradients(forward, grad, x, scale, x.shape[1:2], *fixed), mask)


@entry("_weight_norm_interface_backward")
def _weight_norm_backward(grad: Tensor, v: Tensor, g: Tensor, norms: Unread, dim: int) -> Any:
    axes = [k for k in range(v.ndim) if k != dim % v.ndim]
    return gradients(lambda v, g: v * (g / formulas.norm(v, 2, axes, True)), [v, g], grad)
