from typing import Any

from placeops.opdefs.composed.common import call
from placeops.program import Tensor


def _signed(codes: Tensor, zero_point: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """int8 codes, as a matrix unit takes, and the int32 zero point that keeps their meaning."""
    zero_point = None if zero_point is None else zero_point.astype("int32")
    if codes.dtype == "int8":
        return codes, zero_point
    shifted = codes.astype("int32") - 128
    return shifted.astype("int8"), (shifted.constant(0) if zero_point is None else zero_point) - 128


def matmul_integer(
    ctx: Any, x: Tensor, y: Tensor, x_zero_point: Tensor | None, y_zero_point: Tensor | None
) -> Tensor:
    """Σ (x - a)(y - b) = Σ x y - b Σ x - a Σ (y - b), which holds modulo 2³² too."""
    (x, a), (y, b) = _signed(x, x_zero_point), _signed(y, y_zero_point)
    out = call("widening_matmul", x, y)
    if b is not None:
        out = out - b * x.astype("int32").sum(-1, keepdims=True)
    if a is not None:
        columns = y.astype("int32").sum(-2, keepdims=True)
        out = out - a * (columns if b is None else columns - b * y.shape[-2])
    return out
