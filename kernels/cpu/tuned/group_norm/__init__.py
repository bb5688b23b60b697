"""group_norm and its gradient: picks the loop for the layout, and allocates."""

import functools
import math
from types import ModuleType
from typing import NamedTuple

import numpy as np

from placeops.registry import Array, Context, DType, Shape

from ...threads import run_tasks
from ..jit import flat
from ..simd import LANES
from . import columns, runs
from .schedule import schedule

_NO_SUMS = np.empty(0)
_WIDEST_FOLDED_ROW = 1024


class _Layout(NamedTuple):
    loops: ModuleType
    units: int
    channels: int
    step: int
    """`span` for runs, and the number of channels for columns."""
    repeats: int
    """How many times the loops want each value of scale and bias: in place, or row after row."""

    def expand(self, vector: Array, absent: float, dtype: DType) -> Array:
        if vector is None:
            return np.full(self.channels * self.repeats, absent, dtype)
        if vector.itemsize == 2:
            vector = vector.astype(dtype)
        if self.repeats == 1:
            return vector
        return (np.repeat if self.loops is runs else np.tile)(vector, self.repeats)

    def contract(self, sums: Array) -> Array:
        """[tasks, 2, expanded] as [2, channels]."""
        if self.loops is runs:
            return sums.reshape(-1, 2, self.channels, self.repeats).sum((0, 3))
        return sums.reshape(-1, 2, self.repeats, self.channels).sum((0, 2))


@functools.lru_cache(maxsize=256)
def _layout(shape: Shape, groups: int, data_layout: str) -> _Layout:
    batch, channels = shape[0], shape[1 if data_layout == "NCHW" else -1]
    spatial = math.prod(shape) // (batch * channels)
    if data_layout == "NCHW" or spatial == 1:
        if spatial < LANES // 2:  # a vector per channel would be mostly empty
            return _Layout(runs, batch * groups, channels, 1, spatial)
        return _Layout(runs, batch * groups, channels, spatial, 1)
    fold = LANES // math.gcd(channels, LANES)
    if fold * channels > _WIDEST_FOLDED_ROW or spatial < 2 * fold:
        fold = 1
    return _Layout(columns, batch, channels, channels, fold)


def group_norm(
    ctx: Context, x: Array, scale: Array, bias: Array, *, groups: int, epsilon: float, data_layout: str
) -> tuple[Array, Array, Array]:
    shape, dtype = x.shape, x.dtype
    wide = dtype if x.itemsize != 2 else np.dtype(np.float32)
    y = np.empty(shape if ctx.outputs.y else 0, dtype)
    mean, variance = np.zeros((shape[0], groups), wide), np.zeros((shape[0], groups), wide)
    if x.size:
        layout = _layout(shape, groups, data_layout)
        tasks, parts = schedule(layout.units, 2 * x.nbytes)
        run_tasks(
            layout.loops.forward[dtype],
            tasks,
            flat(x),
            layout.expand(scale, 1, wide),
            layout.expand(bias, 0, wide),
            flat(y),
            mean.ravel(),
            variance.ravel(),
            _NO_SUMS if parts == 1 else np.empty(tasks * groups),
            parts,
            groups,
            layout.step,
            epsilon,
        )
    return y, mean, variance


def group_norm_grad(
    ctx: Context,
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    y_grad: Array,
    *,
    groups: int,
    epsilon: float,
    data_layout: str,
) -> tuple[Array, Array, Array]:
    x_grad = np.empty(x.shape if ctx.outputs.x_grad else 0, x.dtype)
    if x.size == 0:
        return x_grad, *(v if v is None else np.zeros_like(v) for v in (scale, bias))
    layout = _layout(x.shape, groups, data_layout)
    scales = layout.expand(scale, 1, mean.dtype)
    tasks, parts = schedule(layout.units, 3 * x.nbytes)
    writers = tasks if parts == 1 else tasks // 2
    affine_grads = np.zeros(writers * 2 * scales.size)
    run_tasks(
        layout.loops.backward[x.dtype],
        tasks,
        flat(x),
        flat(y_grad),
        scales,
        mean.ravel(),
        variance.ravel(),
        flat(x_grad),
        affine_grads,
        _NO_SUMS if parts == 1 else np.empty(writers * 3 * scales.size),
        parts,
        groups,
        layout.step,
        epsilon,
    )
    with np.errstate(all="ignore"):
        pairs = zip(layout.contract(affine_grads), (scale, bias), strict=True)
        scale_grad, bias_grad = (v if v is None else sums.astype(v.dtype) for sums, v in pairs)
    return x_grad, scale_grad, bias_grad
