"""The geometry of sliding windows, and im2col and col2im. Images are [N, C, *spatial]."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from placeops.opdefs.common import windows as gathers
from placeops.opdefs.common.windows import Pads, Window
from placeops.program import Tensor
from placeops.registry import require

from .common import require_table
from .formulas import in_compute_dtype

Windows = Sequence[Window]
"""One for each spatial axis."""


def sliding(
    sizes: Sequence[int],
    kernel: Sequence[int],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Pads = (),
) -> list[Window]:
    """Check a node's numbers, and make windows of them. An empty list has the default."""
    rank = len(sizes)
    require(rank, "the input must have a spatial axis, and so rank 3 or more.")
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    for name, values in {
        "kernel sizes": kernel,
        "strides": strides,
        "dilations": dilations,
    }.items():
        is_valid = len(values) == rank and min(values) > 0
        require(is_valid, f"{name} must be {rank} positive numbers, got {list(values)}.")
    pads = pads or [(0, 0)] * rank
    is_valid = len(pads) == rank and min(map(min, pads)) >= 0
    require(is_valid, f"pads must be {2 * rank} numbers from 0, got {list(pads)}.")
    return list(map(Window, sizes, kernel, strides, dilations, *zip(*pads, strict=True)))


def with_total_padding(window: Window, total: int, *, more_after: bool = True) -> Window:
    small, large = total // 2, total - total // 2
    before, after = (small, large) if more_after else (large, small)
    return window._replace(before=before, after=after)


def same(window: Window, *, more_after: bool = True) -> Window:
    """Pad an axis so that it has ceil(size / stride) windows."""
    total = window.span - 1 - (window.size - 1) % window.stride
    total = total if window.span >= window.stride else max(total, 0)  # which spares a guard
    return with_total_padding(window, total, more_after=more_after)


def require_fit(windows: Windows) -> None:
    for x in windows:
        problem = f"a window of {x.span} does not fit in {x.size} with pads of {x.before}"
        require(x.slack >= 0, f"{problem} and {x.after}.")


def taps_of(window: Window) -> NDArray[np.int64]:
    """The [kernel, out_size] positions that the windows read. A tap in the padding gets `size`."""
    require_fit([window])
    require_table(window.kernel, window.out_size)
    taps: NDArray[np.int64] = window.positions()
    return taps


def attrs_2d(windows: Windows) -> dict[str, Any]:
    """The strides and paddings of one or two axes, as our 2-D ops take them."""
    both = [Window(1, 1, 1, 1, 0, 0), *windows][-2:]
    pads = [pad for x in both for pad in (x.before, x.after)]
    return {"strides": [x.stride for x in both], "paddings": pads}


def as_2d(x: Tensor) -> Tensor:
    return x[:, :, None] if x.ndim == 3 else x


def patches(x: Tensor, windows: Windows, fill: float) -> Tensor:
    """[N, C, taps, *out], with the taps in row-major order."""
    require_fit(windows)
    return gathers.im2col(x, windows, fill)


def im2col(x: Tensor, windows: Windows) -> Tensor:
    """[N, C * taps, windows]."""
    shape = (columns := patches(x, windows, 0)).shape
    return columns.reshape(shape[0], shape[1] * shape[2], math.prod(shape[3:]))


@in_compute_dtype
def col2im(x: Tensor, windows: Windows) -> Tensor:
    """The transpose of `im2col`: overlapping windows add up."""
    tables, rank = list(map(taps_of, windows)), len(windows)
    kernel, out = zip(*(table.shape for table in tables), strict=True)
    require(
        x.ndim == 3 and x.shape[1] % math.prod(kernel) == 0 and x.shape[2] == math.prod(out),
        f"{x.shape} does not hold {list(out)} windows of {list(kernel)}.",
    )
    x = x.reshape(x.shape[0], x.shape[1] // math.prod(kernel), *kernel, *out)
    x = x.transpose(0, 1, *(2 + axis + k * rank for axis in range(rank) for k in (0, 1)))
    for axis, (table, window) in enumerate(zip(tables, windows, strict=True), 2):
        x = gathers.fold(x, axis, table, window.size)
    return x
