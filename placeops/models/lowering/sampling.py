"""Grids for the op grid_sample."""

from collections.abc import Sequence

from placeops.program import Tensor
from placeops.registry import InvalidArgumentError

from .common import on_axis, range_of, require_sizes, tracer_of
from .formulas import in_compute_dtype


@in_compute_dtype
def affine_grid(theta: Tensor, shape: Sequence[int], align_corners: bool) -> Tensor:
    """theta, [N, d, d + 1], applied to each pixel's centre in images of shape [N, C, ...].

    It takes no matmul, which mixed precision would round to fewer bits than a position needs.
    """
    require_sizes(shape)
    sizes = shape[2:]
    if not sizes or theta.shape != (shape[0], len(sizes), len(sizes) + 1):
        raise InvalidArgumentError(f"theta {theta.shape} does not fit images of shape {shape}.")
    theta = theta[(slice(None), *[None] * len(sizes))]
    grid = theta[..., -1]
    for axis, size in enumerate(sizes):
        at = range_of(tracer_of(theta), (1 - size, size, 2), theta.dtype)
        at = at / (max(size - 1, 1) if align_corners else size)  # a lone pixel is at 0
        grid = grid + theta[..., -2 - axis] * on_axis(at, axis, len(sizes) + 1)
    return grid
