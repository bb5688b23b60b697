"""pool2d: the maximum or the average of each window of an image."""

import math
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from placeops.program import Tensor
from placeops.registry import (
    FLOAT_DTYPES,
    UNKNOWN,
    Accuracy,
    Array,
    BoolAttr,
    ChoiceAttr,
    Gradient,
    Input,
    Output,
    Shape,
    Split,
    TensorMeta,
    Trait,
    get_op,
    register_op,
    require,
    require_host_memory,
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
    ragged,
    random_size,
    sum_growth,
)
from ..common.windows import (
    DATA_FORMAT,
    PADDING_ALGORITHM,
    PADDINGS,
    STRIDES,
    SpatialAttr,
    fold,
    in_format,
    require_images,
    unfold,
    windows_of,
)


class PoolAxis(NamedTuple):
    """The windows along one axis. A 2-D window is a pair of these."""

    axis: int
    size: int
    out_size: int
    kernel: int
    stride: int
    before: int
    adaptive: bool
    """If set, the windows divide the axis evenly, and kernel, stride and before do not apply."""
    exclusive: bool

    def bounds(self) -> tuple[Array, Array, Array]:
        """Where each window starts and stops within the axis, and what its average divides by."""
        require_host_memory(8 * 8 * self.out_size)
        out_index = np.arange(self.out_size, dtype=np.int64)
        if self.adaptive:
            start, stop = (
                out_index * self.size // self.out_size,
                -((out_index + 1) * -self.size // self.out_size),
            )
        else:
            start = out_index * self.stride - self.before
            # Paddle counts as much padding after the axis as before it, whatever is there.
            stop = np.minimum(start + self.kernel, self.size + self.before)
        first, last = start.clip(0, self.size), stop.clip(0, self.size)
        return first, last, np.maximum(last - first if self.exclusive else stop - start, 1)

    def positions(self) -> Array:
        """Each tap's input position, as [taps, out_size]. A short window is padded with `size`."""
        start, stop, _ = self.bounds()
        taps = max(int((stop - start).max()), 1)
        require_host_memory(4 * 8 * taps * self.out_size)
        at = start + np.arange(taps)[:, None]
        return np.where(at < stop, at, self.size)

    def along(self, values: Array) -> Array:
        """Reshapes `values` to broadcast against the image, with its last axis on this one."""
        return values.reshape(*values.shape, *[1] * (3 - self.axis))


def pool_axes(
    shape: Shape,
    *,
    kernel_size: Shape | None,
    ceil_mode: bool,
    exclusive: bool,
    data_format: str,
    global_pooling: bool,
    adaptive: bool,
    **window: Any,
) -> list[PoolAxis]:
    """The PoolAxis of the height, and that of the width."""
    require(not (global_pooling and adaptive), "give global_pooling or adaptive, not both.")
    require(global_pooling or kernel_size, "give kernel_size, or global_pooling=True.")
    first = 2 if data_format == "NCHW" else 1
    kernel = kernel_size if kernel_size and not global_pooling else (1, 1)
    axes = []
    for axis, each in enumerate(windows_of(shape[first : first + 2], kernel, **window), first):
        if adaptive or global_pooling:
            axes.append(PoolAxis(axis, each.size, each.kernel, 1, 1, 0, True, True))
            continue
        # Paddle divides toward 0, so a first window may overhang by less than a stride.
        slack = each.slack + (each.stride - 1) * ceil_mode
        require(
            not each.is_known or slack > -each.stride,
            f"kernel_size {kernel} does not fit in x {shape}, with its padding.",
        )
        out_size = max(slack, 0) // each.stride + 1 if each.is_known else UNKNOWN
        sliding = each.kernel, each.stride, each.before
        axes.append(PoolAxis(axis, each.size, out_size, *sliding, False, exclusive))
    return axes


def infer_shape(x: TensorMeta, *, pooling_type: str, **attrs: Any) -> Shape:
    batch, channels, *_ = require_images("x", x, attrs["data_format"])
    out = [each.out_size for each in pool_axes(x.shape, **attrs)]
    return in_format((batch, channels, *out), attrs["data_format"])


def _split(x: TensorMeta, *, data_format: str, **attrs: Any) -> Split:
    labels = in_format(("samples", "channels", None, None), data_format)
    return Split({"x": labels, "out": labels})


def pooled(x: Tensor, along: PoolAxis, pooling_type: str) -> Tensor:
    """Pools along one axis. Max and average are separable, so two passes pool the image."""
    positions, axis = along.positions(), along.axis
    if pooling_type == "max":
        return _windows(x, along, positions, -math.inf).max(axis)
    return _windows(x, along, positions, 0).sum(axis) / _divisors(x, along)


def _windows(x: Tensor, along: PoolAxis, positions: Array, fill: float) -> Tensor:
    if positions.shape == (along.size, 1):  # the whole axis
        return x.reshape(*x.shape[: along.axis + 1], 1, *x.shape[along.axis + 1 :])
    return unfold(x, along.axis, positions, fill)


def _divisors(like: Tensor, along: PoolAxis) -> Tensor:
    return like.constant(along.along(along.bounds()[2]).astype(like.dtype))


def _max_grad(x: Tensor, grad: Tensor, along: PoolAxis) -> Tensor:
    """Sends each window's gradient to its first NaN, or else its first maximum; never to padding."""
    positions, axis = along.positions(), along.axis
    windows = _windows(x, along, positions, -math.inf)
    ranks = np.arange(len(positions), 0, -1)[:, None] * (positions < along.size)
    rank = x.constant(along.along(ranks).astype(x.dtype))
    is_top = windows == windows.max(axis, keepdims=True)
    score = rank.where(is_top, 0).where(windows == windows, rank)
    grad = grad.reshape(*grad.shape[:axis], 1, *grad.shape[axis:])
    return fold(grad.where(score == score.max(axis, keepdims=True), 0), axis, positions, along.size)


def _average_grad(grad: Tensor, along: PoolAxis) -> Tensor:
    positions, axis = along.positions(), along.axis
    share = (grad / _divisors(grad, along)).reshape(*grad.shape[:axis], 1, *grad.shape[axis:])
    shares = share.broadcast_to((*grad.shape[:axis], len(positions), *grad.shape[axis:]))
    return fold(shares, axis, positions, along.size)


def _rule(x: Tensor, out_grad: Tensor, pooling_type: str, **attrs: Any) -> Tensor:
    height, width = pool_axes(x.shape, **attrs)
    if pooling_type == "avg":
        return _average_grad(_average_grad(out_grad, height), width)
    # The first row that holds the maximum, and the first column in it.
    return _max_grad(x, _max_grad(pooled(x, width, "max"), out_grad, height), width)


def _on_magnitudes(name: str, call: SimpleNamespace, *inputs: Array) -> Array:
    op = get_op(f"placeops::{name}")
    return run_op(op, *inputs, place="cpu", **{x.name: getattr(call, x.name) for x in op.attrs})


def _growth(call: SimpleNamespace) -> Array:
    """The growth of each window's sum. Windows that mostly overlap share one's."""
    attrs = {x.name: getattr(call, x.name) for x in get_op("placeops::pool2d").attrs}
    del attrs["pooling_type"]
    height, width = axes = pool_axes(call.x.shape, **attrs)
    windows = np.pad(call.x, [(0, int(k in (height.axis, width.axis))) for k in range(4)])
    steps = [max(min(each.kernel, each.size) // (2 * each.stride), 1) for each in axes]
    for each, step in zip(axes[::-1], steps[::-1], strict=True):
        windows = windows.take(each.positions()[:, ::step], each.axis)
    taps = height.axis, width.axis + 1
    growth = sum_growth(windows, taps).squeeze(taps)
    for each, step in zip(axes, steps, strict=True):
        growth = growth.take(np.arange(each.out_size) // step, each.axis)
    return growth


def _error_scale(call: SimpleNamespace) -> dict[str, Any]:
    if call.pooling_type == "max":
        return {"out": 0.0}
    growth = _growth(call) if call.x.size and call.out.size else 0
    return {"out": _on_magnitudes("pool2d", call, np.abs(call.x)) + growth * np.abs(call.out)}


def _grad_error_scale(call: SimpleNamespace) -> dict[str, Array]:
    return {"x_grad": _on_magnitudes("pool2d_grad", call, call.x, np.abs(call.out_grad))}


_AVERAGE = {"pooling_type": "avg"}
_PAIRS = {"kernel_size": (1, 2), "strides": (1, 2)}


def _distinct(*shape: int) -> Any:
    """Values far enough apart that finite differences do not change a maximum."""
    return lambda rng, dtype: (rng.permutation(math.prod(shape)).reshape(shape) - 100) / 32


# fmt: off
_CASES = [
    ordinary("max", x=_distinct(2, 2, 8, 8), kernel_size=(3, 3), strides=(2, 2), paddings=(1, 1)),
    ordinary("global_average", x=normal(2, 8, 4, 4), global_pooling=True, **_AVERAGE),
    ragged("average_uneven_nhwc", x=normal(2, 7, 5, 3), kernel_size=(3, 2), strides=(2, 1), paddings=(1, 2, 0, 1), ceil_mode=True, data_format="NHWC", **_AVERAGE),
    ragged("adaptive_max", x=_distinct(1, 3, 7, 3), kernel_size=(3, 5), adaptive=True),
    hard("ceil_mode_counts_no_overhang", x=[[[[1, 2, 3, 4, 5]]]], **_PAIRS, ceil_mode=True, exclusive=False, **_AVERAGE),
    hard("minus_infinity_and_a_late_nan", x=[[[[-math.inf, -math.inf, -math.inf, 1, math.nan, 2, 2]]]], **_PAIRS, paddings=(0, 1)),
    hard("window_in_the_padding", x=normal(1, 1, 2, 3), **_PAIRS, paddings=(0, 1), ceil_mode=True),
    hard("sum_overflows_float16", x=full(1, 2, 40, 40, value=100.1), global_pooling=True, **_AVERAGE),
    empty("no_samples", x=normal(0, 2, 4, 4), kernel_size=(2, 2)),
    empty("no_channels", x=normal(2, 0, 4, 4), kernel_size=(2, 2), **_AVERAGE),
    invalid("rank", "rank 4", x=normal(2, 4, 4), kernel_size=(2, 2)),
    invalid("no_pixels", "1 or more", x=normal(1, 1, 0, 4), global_pooling=True),
    invalid("no_kernel", "give kernel_size", x=normal(1, 1, 4, 4)),
    invalid("kernel_too_large", "does not fit", x=normal(1, 1, 4, 4), kernel_size=(2, 5)),
]
# fmt: on


def _fuzz(rng: Any) -> dict[str, Any]:
    data_format, kernel = one_of(rng, "NCHW", "NHWC"), rng.integers(1, 6, 2).tolist()
    sizes = [taps + random_size(rng, 20) for taps in kernel]
    return {
        "x": normal(*in_format((random_size(rng, 3), random_size(rng, 9), *sizes), data_format)),
        "kernel_size": kernel,
        "strides": rng.integers(1, 4, 2).tolist(),
        "paddings": rng.integers(0, 3, one_of(rng, 2, 4)).tolist(),
        "ceil_mode": one_of(rng, False, True),
        "exclusive": one_of(rng, False, True),
        "data_format": data_format,
        "pooling_type": one_of(rng, "max", "avg"),
        "padding_algorithm": one_of(rng, "EXPLICIT", "EXPLICIT", "SAME", "VALID"),
        **one_of(rng, {}, {}, {}, {"adaptive": True}, {"global_pooling": True}),
    }


register_op(
    "pool2d",
    traits=Trait.PURE,
    doc="The maximum or the average of each window. One with no pixel gives -inf or 0.",
    inputs=[Input("x", "[N, C, H, W], or [N, H, W, C].", aliases=["X"])],
    attrs=[
        SpatialAttr("kernel_size", "If adaptive, the output's size.", minimum=1, default=None),
        STRIDES,
        PADDINGS,
        BoolAttr("ceil_mode", "Keep a last window that overhangs.", default=False),
        BoolAttr("exclusive", "An average does not count the padding.", default=True),
        DATA_FORMAT,
        ChoiceAttr(
            "pooling_type", "The maximum, or the average.", choices=["max", "avg"], default="max"
        ),
        BoolAttr("global_pooling", "The whole image is one window.", default=False),
        BoolAttr("adaptive", "The windows divide the image evenly.", default=False),
        PADDING_ALGORITHM,
    ],
    outputs=[Output("out", "A pixel for each window, in x's layout.", aliases=["Out"])],
    dtypes=FLOAT_DTYPES,
    infer_shape=infer_shape,
    split=_split,
    cases=_CASES,
    fuzz=_fuzz,
    accuracy=Accuracy(_error_scale, exact_specials=True),
    gradient=Gradient(rule=_rule, accuracy=Accuracy(_grad_error_scale)),
)
