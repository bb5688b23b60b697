from typing import Any

from placeops.kernels.common import ceil_div
from placeops.registry import compute_dtype

from ..runtime.launch import Scheduled
from ..schedule import WARP, Buffer, Schedule, next_power_of_two, vector_width
from .rowwise import tiling
from .rowwise.norms import norm_grad_kernels, norm_kernels, norm_scalars
from .rowwise.passes import column_sums, launch, over_rows, partials_for, sums_for
from .rowwise.tiling import LARGE_THREADS, THREADS, ColumnTiling, Grid, KernelSet

_SHARED_BYTES = 40 * 1024
"""group_norm_grad.cu has this much shared memory, for the sums of each vector of a group."""


class _Sizes:
    def __init__(self, x: Buffer, groups: int, data_layout: str) -> None:
        self.samples, self.channels = x.shape[0], x.shape[1 if data_layout == "NCHW" else -1]
        self.positions = x.size // (self.samples * self.channels)
        self.groups, self.channels_per_group = groups, self.channels // groups
        self.rows, self.length = self.samples * groups, self.channels_per_group * self.positions
        self.channels_last = data_layout == "NHWC" and self.positions > 1

    def channels_first(self, threads_per_channel: int = 1) -> dict[str, int]:
        """Returns the fields that the struct ChannelsFirst adds to Rows."""
        names = ("positions", "groups", "channels_per_group")
        return {name: getattr(self, name) for name in names} | {
            "threads_per_channel": threads_per_channel
        }

    def channels_last_grids(
        self, kernels: KernelSet, multiprocessors: int
    ) -> tuple[list[Grid], int]:
        """Returns the grids for the geometry ChannelsLast, and their number of partial results."""
        shape, size = (self.samples, self.positions, self.channels), self.channels_per_group
        columns = tiling.line_columns(kernels.vector_bytes, lines=2)
        column_tiling = ColumnTiling.of(
            shape, kernels.width, columns, 2 * kernels.small, padded=True
        )
        channels = column_tiling.columns * kernels.width
        pieces = min(ceil_div(size - 1, channels) + 1, ceil_div(self.channels, channels))
        pieces = pieces if channels % size else 1
        groups = min(ceil_div(channels, size), self.groups)
        grid = tiling.column_parts(column_tiling, multiprocessors)
        threads = min(WARP, max(1, grid.threads // next_power_of_two(groups, 1, grid.threads)))
        grid.geometry.update(
            channels_per_group=size, groups=self.groups, pieces=pieces, threads_per_group=threads
        )
        states = pieces * grid.geometry["parts"]
        names = ["both"] if states == 1 else ["reduce", "apply"]
        return [grid._replace(kernel=name) for name in names], self.rows * states


def normalize(
    schedule: Schedule,
    x: Buffer,
    scale: Buffer | None,
    bias: Buffer | None,
    *,
    groups: int,
    epsilon: float,
    data_layout: str,
    silu: bool = False,
) -> None:
    """Queues group_norm. With `silu` it queues group_norm_silu, whose only output is y."""
    if x.size == 0:
        schedule.zero(*schedule.outputs)
        return
    y, mean, variance = (*schedule.outputs, None, None) if silu else schedule.outputs
    sizes = _Sizes(x, groups, data_layout)
    fields: dict[str, Any] = {"x": x, "scale": scale, "bias": bias, "y": y}
    fields |= {"mean": mean, "variance": variance, **norm_scalars(sizes.length, epsilon)}
    if sizes.channels_last:
        width = vector_width(x.dtype, sizes.channels, x, scale, bias)
        kernels = norm_kernels("group_norm_nhwc", width, x, scale, bias, silu=silu)
        grids, states = sizes.channels_last_grids(kernels, schedule.multiprocessors)
        partials = partials_for(schedule, kernels, states)
        for grid in grids:
            launch(schedule, kernels, grid, partials=partials, **fields)
    else:
        width = vector_width(x.dtype, sizes.positions, x)
        kernels = norm_kernels("group_norm", width, x, scale, bias, silu=silu)
        over_rows(schedule, kernels, sizes.rows, sizes.length, sizes.channels_first(), **fields)


group_norm = Scheduled(normalize)


@Scheduled
def group_norm_grad(
    schedule: Schedule,
    x: Buffer,
    scale: Buffer | None,
    bias: Buffer | None,
    mean: Buffer,
    variance: Buffer,
    y_grad: Buffer,
    *,
    groups: int,
    epsilon: float,
    data_layout: str,
) -> None:
    if x.size == 0:
        schedule.zero(*schedule.outputs)
        return
    (x_grad, *affine), sizes = schedule.outputs, _Sizes(x, groups, data_layout)
    real, multiprocessors = compute_dtype(x.dtype), schedule.multiprocessors
    fields: dict[str, Any] = {"x": x, "y_grad": y_grad, "scale": scale, "x_grad": x_grad}
    fields |= {"mean": mean, "variance_or_inv_rms": variance, **norm_scalars(sizes.length, epsilon)}
    if sizes.channels_last:
        width = vector_width(x.dtype, sizes.channels, x, y_grad, scale)
        items = 24 // width  # each lane also holds its group's statistics, and two sums
        kernels = norm_grad_kernels(
            "group_norm_nhwc_grad", width, x, scale, centered=True, most_items=items
        )
        grids, states = sizes.channels_last_grids(kernels, multiprocessors)
    else:
        width = vector_width(x.dtype, sizes.positions, x, y_grad)
        items = _SHARED_BYTES // (LARGE_THREADS * 2 * real.itemsize)
        kernels = norm_grad_kernels(
            "group_norm_grad", width, x, scale, centered=True, most_items=items
        )
        grids = _channels_first_grids(kernels, sizes, multiprocessors)
        states = grids[0].blocks if len(grids) > 1 else 0
    partials = partials_for(schedule, kernels, states) if states else None
    sums = sums_for(schedule, affine, sizes.samples * grids[-1].geometry["parts"], real)
    for grid in grids:
        launch(schedule, kernels, grid, partials=partials, sums=sums, **fields)
    column_sums(schedule, sums, affine)


def _channels_first_grids(kernels: KernelSet, sizes: _Sizes, multiprocessors: int) -> list[Grid]:
    vectors = sizes.positions // kernels.width
    if whole := tiling.whole_rows(kernels, sizes.rows, sizes.length):
        share = whole.geometry["group_size"] // sizes.channels_per_group
        whole.geometry.update(sizes.channels_first(next_power_of_two(min(share, vectors), 1, WARP)))
        return [whole]
    first = tiling.row_parts(kernels, sizes.rows, sizes.length, multiprocessors)
    first.geometry.update(sizes.channels_first())
    # The second launch cuts each channel into parts, no longer than those of the first.
    parts = ceil_div(sizes.positions, first.geometry["chunk"])
    size = min(THREADS, tiling.group_size(kernels, ceil_div(vectors, parts), kernels.small))
    chunk = ceil_div(vectors, parts * size) * size * kernels.width
    parts = ceil_div(sizes.positions, chunk)
    geometry = first.geometry | {"chunk": chunk, "parts": parts, "group_size": size}
    return [first, tiling.over_groups("apply", sizes.samples * sizes.channels * parts, geometry)]
