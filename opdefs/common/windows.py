"""What the sliding-window ops share: attributes, geometry, and windows as gathers of a Tensor."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from placeops.program import Tensor
from placeops.registry import (
    UNKNOWN,
    Array,
    ChoiceAttr,
    IntListAttr,
    InvalidArgumentError,
    LayoutAttr,
    OpDef,
    Shape,
    TensorMeta,
    require,
    require_host_memory,
)

from ..primitives.indexing import concat

Pads: TypeAlias = Sequence[tuple[int, int]]


class SpatialAttr(IntListAttr):
    """Integers for the height and the width. With 32 bits each, positions fit in 64."""

    def __init__(
        self, name: str, doc: str = "", *, minimum: int, lengths: Shape = (2,), **common: Any
    ) -> None:
        self.minimum, self.lengths = minimum, lengths
        super().__init__(name, doc, minimum=minimum, **common)

    @property
    def allowed(self) -> str:
        lengths = " or ".join(map(str, self.lengths))
        return f"a list of {lengths} integers >= {self.minimum} and < 2**31"

    def convert(self, value: Any) -> Shape | None:
        items = super().convert(value)
        fits = items is not None and len(items) in self.lengths and max(items, default=0) < 2**31
        return items if fits else None


STRIDES = SpatialAttr(
    "strides", "The steps between windows, as [down, across].", minimum=1, default=(1, 1)
)
PADDINGS = SpatialAttr(
    "paddings",
    "[height, width], or [top, bottom, left, right].",
    minimum=0,
    lengths=(2, 4),
    default=(0, 0),
)
PADDING_ALGORITHM = ChoiceAttr(
    "padding_algorithm",
    "SAME and VALID take the place of paddings.",
    choices=["EXPLICIT", "SAME", "VALID"],
    default="EXPLICIT",
)
DATA_FORMAT = LayoutAttr("data_format")


class Window(NamedTuple):
    """The windows along one axis. Tap t of window i is at i * stride + t * dilation - before."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def slack(self) -> int:
        """How far a window can move in the padded axis."""
        return self.before + self.size + self.after - self.span

    @property
    def out_size(self) -> int:
        """How many whole windows fit."""
        return max(self.slack // self.stride + 1, 0)

    @property
    def is_known(self) -> bool:
        return UNKNOWN not in (self.size, self.kernel)

    def positions(self) -> Array:
        """Each tap's input position, as [kernel, out_size]. A tap in the padding gets `size`."""
        require_host_memory(4 * 8 * self.kernel * self.out_size)
        taps, out_index = (np.arange(n, dtype=np.int64) for n in (self.kernel, self.out_size))
        at = taps[:, None] * self.dilation + out_index * self.stride - self.before
        return np.where((at >= 0) & (at < self.size), at, self.size)


def migrated_attrs(op: OpDef, attrs: Mapping[str, Any]) -> dict[str, Any]:
    """A stored call's attributes. In files of version 1, SAME padding sets the dilations to 1."""
    is_ignored = op.builtin and "dilations" in attrs and attrs.get("padding_algorithm") == "SAME"
    return {**attrs, "dilations": (1, 1)} if is_ignored else dict(attrs)


def windows_of(
    sizes: Shape,
    kernel: Shape,
    *,
    strides: Shape,
    paddings: Shape,
    padding_algorithm: str,
    dilations: Shape = (1, 1),
) -> list[Window]:
    """Paddle's attributes, resolved for each axis."""
    windows = []
    for axis, (size, taps, stride) in enumerate(zip(sizes, kernel, strides, strict=True)):
        pads = paddings[2 * axis : 2 * axis + 2] if len(paddings) == 4 else (paddings[axis],) * 2
        if padding_algorithm == "SAME" and dilations[axis] > 1 and taps > 1:
            raise InvalidArgumentError(
                f"padding_algorithm='SAME' takes no dilations, got {tuple(dilations)}.\n"
                "Paddle ignores them there, and torch and ONNX apply them.\n"
                "Give dilations=(1, 1) for Paddle's result, or explicit paddings to dilate."
            )
        if padding_algorithm != "EXPLICIT":
            is_padded = padding_algorithm == "SAME" and taps != 1
            total = taps - 1 - (size - 1) % stride if is_padded else 0
            total = total if taps >= stride else max(total, 0)  # which spares a guard
            pads = total // 2, total - total // 2
        windows.append(Window(size, taps, stride, dilations[axis], *pads))
    return windows


def nchw(shape: Shape, data_format: str) -> Shape:
    return shape if data_format == "NCHW" else (shape[0], shape[3], shape[1], shape[2])


def in_format(axes: Sequence[Any], data_format: str) -> tuple[Any, ...]:
    """Reorders sizes or labels from NCHW to `data_format`."""
    return tuple(axes) if data_format == "NCHW" else (axes[0], axes[2], axes[3], axes[1])


def channels_first(x: Array, data_format: str) -> Array:
    """A Tensor or a NumPy array, transposed from `data_format` to NCHW."""
    return x if data_format == "NCHW" else x.transpose(0, 3, 1, 2)


def from_channels_first(x: Array, data_format: str) -> Array:
    return x if data_format == "NCHW" else x.transpose(0, 2, 3, 1)


def require_images(name: str, x: TensorMeta, data_format: str) -> Shape:
    """Checks that x is a batch of images, and returns its shape as NCHW."""
    require(x.ndim == 4, f"{name} must have rank 4 ({data_format}), got shape {x.shape}.")
    shape = nchw(x.shape, data_format)
    require(
        0 not in shape[2:],
        f"{name} must have a height and a width of 1 or more, got {x.shape} ({data_format}).",
    )
    return shape


def _with_fill(x: Tensor, axis: int, positions: Array, fill: float | Tensor) -> Tensor:
    """Appends one slice of `fill`, which stands for all the padding, if any position reads it."""
    if positions.max(initial=-1) < x.shape[axis]:
        return x
    shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    padding = fill.broadcast_to(shape) if isinstance(fill, Tensor) else x.full(fill, shape)
    return concat([x, padding], axis)


def unfold(x: Tensor, axis: int, positions: Array, fill: float | Tensor) -> Tensor:
    """Gathers windows: `axis` becomes the two axes of `positions`. Padding reads `fill`."""
    return _with_fill(x, axis, positions, fill).take(positions, axis)


def fold(x: Tensor, axis: int, positions: Array, size: int) -> Tensor:
    """The transpose of `unfold`. Each position gathers its own terms, so it needs no scatter."""
    require_host_memory(8 * 8 * (positions.size + size))
    flat = positions.ravel()
    counts = np.bincount(flat, minlength=size)[:size]
    sources = np.argsort(flat, kind="stable")[: counts.sum()]
    targets, most = flat[sources], max(int(counts.max(initial=0)), 1)
    require_host_memory(2 * 8 * most * size)
    table = np.full((most, size), flat.size, np.int64)
    table[np.arange(sources.size) - (np.cumsum(counts) - counts)[targets], targets] = sources
    x = x.reshape(*x.shape[:axis], flat.size, *x.shape[axis + 2 :])
    return unfold(x, axis, table[0], 0) if most == 1 else unfold(x, axis, table, 0).sum(axis)


def im2col(x: Tensor, windows: Sequence[Window], fill: float | Tensor) -> Tensor:
    """[N, C, *spatial] -> [N, C, taps, *out], with the taps in row-major order.

    It is one gather for each axis, so that no table of indices is as large as an image.
    """
    tables = [each.positions() for each in windows]
    for axis, positions in enumerate(tables, 2):
        x = _with_fill(x, axis, positions, fill)
    taps, out = 1, list[int]()
    for axis, positions in reversed(list(enumerate(tables, 2))):
        # The axis is merged with the later axes' taps, so its own land before those, untransposed.
        x = x.reshape(*x.shape[:axis], x.shape[axis] * taps, *out)
        require_host_memory(2 * 8 * positions.size * taps)
        indices = (positions[:, None] * taps + np.arange(taps)[:, None]).ravel()
        if not np.array_equal(indices, np.arange(x.shape[axis])):
            x = x.take(indices, axis)
        taps, out = taps * len(positions), [positions.shape[1], *out]
        x = x.reshape(*x.shape[:axis], taps, *out)
    return x.reshape(*x.shape[:2], math.prod(each.kernel for each in windows), *out)
