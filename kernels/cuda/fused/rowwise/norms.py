"""What layer_norm, rms_norm and group_norm share."""

import math
from typing import Any

from placeops.opdefs.common.activation import SATURATED
from placeops.opdefs.common.rows import matrix_shape
from placeops.registry import compute_dtype

from ...schedule import Buffer, Schedule, vector_width
from .passes import over_rows_and_columns
from .tiling import KernelSet


def norm_scalars(count: int, epsilon: float) -> dict[str, float]:
    return {"inverse_count": 1 / max(count, 1), "root_epsilon": math.sqrt(epsilon)}


def norm_kernels(
    name: str,
    width: int,
    x: Buffer,
    scale: Buffer | None,
    bias: Buffer | None,
    *,
    inputs: int = 1,
    silu: bool = False,
) -> KernelSet:
    """Returns the kernels of a file built on norm.cuh. An absent scale or bias has x's dtype."""
    types: dict[str, Any] = {"Scale": (scale or x).dtype, "Bias": (bias or x).dtype}
    activation: dict[str, Any] = {"SILU": silu, "SATURATED": int(SATURATED)}
    return KernelSet.of(name, x.dtype, width, inputs=inputs, state=4, **types, **activation)


def norm_grad_kernels(
    name: str, width: int, x: Buffer, scale: Buffer | None, *, centered: bool, **sizes: Any
) -> KernelSet:
    """Returns the kernels of a file built on norm_grad.cuh."""
    parameters = {"Scale": (scale or x).dtype, "CENTERED": centered, **sizes}
    return KernelSet.of(name, x.dtype, width, inputs=2, state=3, **parameters)


def row_norm_grad(
    schedule: Schedule,
    begin_norm_axis: int,
    epsilon: float,
    *,
    x: Buffer,
    y_grad: Buffer,
    scale: Buffer | None,
    mean: Buffer | None,
    variance_or_inv_rms: Buffer,
) -> None:
    """Queues layer_norm's gradient, given a mean and a variance, or rms_norm's, given inv_rms."""
    if x.size == 0:
        schedule.zero(*schedule.outputs)
        return
    x_grad, *affine = schedule.outputs
    rows, length = matrix_shape(x, begin_norm_axis)
    width = vector_width(x.dtype, length, x, y_grad, scale)
    kernels = norm_grad_kernels(
        "row_norm_grad", width, x, scale, centered=mean is not None, column_sums=len(affine)
    )
    fields = {"x": x, "y_grad": y_grad, "scale": scale, "x_grad": x_grad}
    fields |= {"mean": mean, "variance_or_inv_rms": variance_or_inv_rms}
    scalars = norm_scalars(length, epsilon)
    over_rows_and_columns(
        schedule, kernels, rows, length, affine, compute_dtype(x.dtype), **fields, **scalars
    )
