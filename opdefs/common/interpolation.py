"""What the two interpolations share. Along each axis, an output pixel is a weighted sum of taps."""

import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from placeops.program import Tensor
from placeops.registry import (
    FLOAT_DTYPES,
    UNKNOWN,
    Accuracy,
    Array,
    Attr,
    BoolAttr,
    Case,
    FloatAttr,
    Gradient,
    Input,
    IntAttr,
    LayoutAttr,
    Output,
    Shape,
    Split,
    TensorMeta,
    Trait,
    is_symbolic,
    register_op,
    require,
)

from ..casekit import empty, invalid, normal, ordinary, ragged
from ..primitives.indexing import scatter_rule


class Axis(NamedTuple):
    """One spatial axis of a call."""

    dim: int
    size: int
    out: int
    ratio: float
    """Input pixels per output pixel."""

    def within(self, source: Array) -> Array:
        """Clips positions. One that misses a pixel only by rounding is put on it."""
        source = source.clip(0, self.size - 1)
        return np.where(
            abs(source - source.round()) < 2.0**-50 * (source + 1), source.round(), source
        )


class _Scale(Attr):
    allowed = "a factor above 0, or a list of those for the height and the width"
    _factor = FloatAttr("scale", minimum=1e-9, maximum=1e9)

    def convert(self, value: Any) -> tuple[float, ...] | None:
        is_list = isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1
        factors = [self._factor.convert(each) for each in (value if is_list else [value] * 2)]
        valid = tuple(each for each in factors if each is not None)
        return valid if len(valid) == len(factors) and len(valid) in (0, 2) else None


def scaled_size(size: int, factor: float) -> int:
    """int(size * factor). A symbolic size stays so if the factor is a simple fraction p / q."""
    if is_symbolic(size) and factor < 1000:
        q = next((q for q in range(1, 101) if round(factor * q) / q == factor), 0)
        p, (top, bottom) = round(factor * q), factor.as_integer_ratio()
        # A factor that was rounded down can take a whole product to just below itself.
        if q and (top * q >= p * bottom or size * p % q):
            return size * p // q
    return size if size == UNKNOWN else int(size * factor)


def _resized(
    shape: Shape, *, out_h: int, out_w: int, scale: tuple[float, ...], data_format: str, **_: Any
) -> tuple[Shape, list[int], list[int]]:
    """The spatial axes, with their sizes before and after."""
    indices = (2, 3) if data_format == "NCHW" else (1, 2)
    sizes = [shape[index] for index in indices]
    return indices, sizes, list(map(scaled_size, sizes, scale)) if scale else [out_h, out_w]


def spatial_axes(shape: Shape, *, align_corners: bool, **attrs: Any) -> list[Axis]:
    (indices, sizes, outs), scale = _resized(shape, **attrs), attrs["scale"]

    def ratio(k: int) -> float:
        """The step. As in Paddle, a lone output pixel is the first, and an equal shape a copy."""
        if outs[k] <= 1:
            return 0
        if align_corners:
            return (sizes[k] - 1) / (outs[k] - 1)
        return 1 / scale[k] if scale and outs != sizes else sizes[k] / outs[k]

    return [Axis(index, sizes[k], outs[k], ratio(k)) for k, index in enumerate(indices)]


def infer_shape(x: TensorMeta, **attrs: Any) -> Shape:
    require(x.ndim == 4, f"x must have rank 4, got shape {x.shape}.")
    sizes = attrs["out_h"], attrs["out_w"]
    require(
        all(size <= 0 if attrs["scale"] else size > 0 for size in sizes),
        f"give either out_h and out_w, or scale; got {sizes} and {attrs['scale']}.",
    )
    shape = list(x.shape)
    for axis, size, out in zip(*_resized(x.shape, **attrs), strict=True):
        require(size, f"x {x.shape} has no pixels to interpolate.")
        require(out, f"scale {attrs['scale']} leaves no pixels of x {x.shape}.")
        shape[axis] = out
    return tuple(shape)


def split(x: TensorMeta, *, data_format: str, **_: Any) -> Split:
    labels = [each if each in "NC" else None for each in data_format]
    return Split({"x": labels, "out": labels})


Taps = Callable[..., Sequence[tuple[Array, Array]]]
"""A function from an Axis and the attributes to each tap's positions and weights (None for 1)."""


def weighted(x: Tensor, weights: Array, axis: int) -> Tensor:
    if weights is None:
        return x
    weights = weights.astype(x.dtype).reshape(-1, *[1] * (x.ndim - axis - 1))
    return (x * x.constant(weights)).where(weights != 0, 0)  # 0 * inf is NaN


def resampled(x: Tensor, taps: Taps, attrs: dict[str, Any]) -> Tensor:
    for axis in spatial_axes(x.shape, **attrs):
        first, *others = (
            weighted(x.take(positions, axis.dim), weights, axis.dim)
            for positions, weights in taps(axis, **attrs)
        )
        x = sum(others, first)
    return x


def register_interp(name: str, doc: str, taps: Taps, cases: list[Case], accuracy: Accuracy) -> None:
    def rule(x_shape: Shape, out_grad: Tensor, **attrs: Any) -> Tensor:
        """Scatters through the forward taps, so the gradient goes to the pixels that were read."""
        for axis in spatial_axes(x_shape, **attrs):
            k = axis.dim
            shape = (*out_grad.shape[:k], axis.size, *out_grad.shape[k + 1 :])
            first, *others = (
                scatter_rule(shape, out_grad.constant(positions), weighted(out_grad, weights, k), k)
                for positions, weights in taps(axis, **attrs)
            )
            out_grad = sum(others, first)
        return out_grad

    def grad_error_scale(call: SimpleNamespace) -> dict[str, Array]:
        attrs = {each.name: getattr(call, each.name) for each in _ATTRS}
        scale, axes = np.abs(call.out_grad), spatial_axes(call.x.shape, **attrs)
        for axis in axes:
            terms = np.moveaxis(scale, axis.dim, 0)
            sums = np.zeros((axis.size, *terms.shape[1:]))
            for positions, weights in taps(axis, **attrs):
                np.add.at(sums, positions, terms)
                if weights is not None:  # a coordinate that rounds across a pixel's centre
                    for side in (-1, 1):
                        np.add.at(sums, (positions + side).clip(0, axis.size - 1), terms)
            scale = np.moveaxis(sums, 0, axis.dim)
        has_weights = taps(axes[0], **attrs)[0][1] is not None
        growth = math.sqrt(math.prod(axis.out / axis.size for axis in axes)) / 16
        return {"x_grad": scale * (1 + growth + has_weights * coordinate_error(axes))}

    register_op(
        name,
        doc=doc,
        traits=Trait.PURE,
        inputs=[Input("x", "[N, C, H, W], or [N, H, W, C].")],
        attrs=_ATTRS,
        outputs=[Output("out", "The resized images, in x's layout.")],
        dtypes=FLOAT_DTYPES,
        infer_shape=infer_shape,
        split=split,
        cases=[*_CASES, *cases],
        accuracy=accuracy,
        gradient=Gradient(rule=rule, accuracy=Accuracy(grad_error_scale)),
    )


def coordinate_error(axes: Sequence[Axis]) -> float:
    """The error scale added by a kernel that rounds a coordinate twice, and so its weights."""
    return sum(axis.size for axis in axes) / 8


# fmt: off
_ATTRS = [
    IntAttr("out_h", "The output's height; 0 or -1 if there is a scale.", minimum=-1, default=0),
    IntAttr("out_w", "Its width, likewise.", minimum=-1, default=0),
    _Scale("scale", "The size is then floor(size * scale), and the step 1 / scale.", default=()),
    LayoutAttr("data_format"),
    BoolAttr("align_corners", "The centres of the corner pixels coincide.", default=True),
    IntAttr("align_mode", "For bilinear without align_corners: 0 aligns the images' edges, and 1 the first pixels' centres.", minimum=0, maximum=1, default=1),
]
_CASES = [
    ordinary("double", x=normal(2, 2, 4, 4), scale=2, align_corners=False, align_mode=0),
    ragged("corners", x=normal(1, 2, 3, 7), out_h=8, out_w=4),
    ragged("nhwc", x=normal(1, 5, 4, 3), scale=(0.7, 1.6), data_format="NHWC", align_corners=False),
    empty("no_samples", x=normal(0, 2, 3, 3), out_h=2, out_w=1),
    invalid("no_size", "give either", x=normal(1, 1, 2, 2), out_h=4),
    invalid("size_and_scale", "give either", x=normal(1, 1, 2, 2), out_h=4, out_w=4, scale=2),
    invalid("no_pixels", "no pixels", x=normal(1, 1, 0, 2), scale=2),
    invalid("rank", "rank 4", x=normal(1, 2, 2), scale=2),
]
# fmt: on
