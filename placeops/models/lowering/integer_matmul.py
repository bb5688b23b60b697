"""Matrix products of int32 and int64, for which no device has a kernel."""

from placeops.program import Tensor
from placeops.registry import require


def integer_matmul(
    x: Tensor, y: Tensor, transpose_x: bool = False, transpose_y: bool = False
) -> Tensor:
    """As NumPy's @, and exact up to wrapping around. It holds every term before it sums them."""
    require(x.ndim and y.ndim, "a scalar has no matrix product.")
    rows = _swapped(x) if transpose_x and x.ndim > 1 else x
    columns = y if transpose_y or y.ndim == 1 else _swapped(y)
    require(rows.shape[-1] == columns.shape[-1], f"{x.shape} and {y.shape} do not fit.")
    if min(x.ndim, y.ndim) > 1:
        rows, columns = rows[..., None, :], columns[..., None, :, :]
    return (rows * columns).sum(-1).astype(x.dtype)


def _swapped(x: Tensor) -> Tensor:
    return x.transpose(*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)
