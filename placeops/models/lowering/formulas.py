"""Functions that the readers compose from several ops.

Each computes 16-bit input in float32, so that no intermediate overflows and the result is rounded
once. A branch that `where` discards is kept finite, or its zero cotangent would become NaN.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

from placeops.program import Tensor
from placeops.program.tensor import with_vectors
from placeops.registry import DType, compute_dtype, float_info, is_float8, is_inexact, require

from .common import op

_Params = ParamSpec("_Params")


def widened(x: Tensor) -> Tensor:
    """Cast a narrow float to float32, and leave any other dtype as it is."""
    return x.astype(compute_dtype(x.dtype))


def saturating_cast(x: Tensor, dtype: DType) -> Tensor:
    """A cast that stops at the largest finite float8, even from an infinity."""
    if is_float8(dtype):
        x = x if x.dtype == "float64" else x.astype("float32")  # exact within that range
        largest = float(float_info(dtype).max)
        x = x.maximum(-largest).minimum(largest)
    return x.astype(dtype)


def in_compute_dtype(formula: Callable[_Params, Tensor]) -> Callable[_Params, Tensor]:
    """Widen a formula's positional tensors, and round its result to their dtype."""

    @functools.wraps(formula)
    def wrapper(*args: _Params.args, **kwargs: _Params.kwargs) -> Tensor:
        dtypes = {x.dtype for x in args if isinstance(x, Tensor)}
        if len(dtypes) != 1:  # the ops refuse mixed dtypes, and widening would hide them
            return formula(*args, **kwargs)
        wide: Any = [widened(x) if isinstance(x, Tensor) else x for x in args]
        return formula(*wide, **kwargs).astype(*dtypes)

    return wrapper


def through_floats(formula: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Give a formula an integer x as a float that holds it, and cut the result toward 0."""

    @functools.wraps(formula)
    def wrapper(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if is_inexact(x.dtype):
            return formula(x, *args, **kwargs)
        wide = x.astype("float32" if x.dtype.itemsize < 4 else "float64")
        return formula(wide, *args, **kwargs).astype(x.dtype)

    return wrapper


# Elementwise


@in_compute_dtype
def log(x: Tensor, base: float) -> Tensor:
    return x.log() / math.log(base)


def fmod(x: Tensor, y: Tensor) -> Tensor:
    """Return C's remainder, which has the sign of x."""
    if is_inexact(x.dtype):
        size = abs(x) % abs(y)
        return (-size).where(x < 0, x.where((x == 0) & (size == 0), size))  # -0 stays
    rest = x % y  # abs would overflow at the lowest integer
    return (rest - y).where((rest != 0) & ((x < 0) != (y < 0)), rest)


def truncated_divide(x: Tensor, y: Tensor) -> Tensor:
    """Divide integers as C does, rounding toward 0."""
    # Where the signs differ, this moves x toward 0 by |y| - 1, which cannot overflow.
    step = (y + 1).where(y < 0, y - 1)
    return (x + step).where((x < 0) != (y < 0), x) // y


def add_n(*terms: Tensor) -> Tensor:
    def total(*terms: Tensor) -> Tensor:
        result: Tensor = functools.reduce(operator.add, terms)
        return result

    return (in_compute_dtype(total) if len(terms) > 2 else total)(*terms)


# Reductions


@in_compute_dtype
def logsumexp(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    peak = x.max(axes, keepdims=True).detach()  # the result does not depend on the shift
    peak = peak.where(abs(peak) < math.inf, 0)
    total = (x - peak).exp().sum(axes, keepdims=keepdims)
    return total.log() + peak.reshape(total.shape)


def root_of_powers(x: Tensor, order: float, axes: Sequence[int], keepdims: bool) -> Tensor:
    """Return (sum of x^order)^(1 / order), with a gradient of 0 and not infinity at the origin."""
    if order == 1:
        return x.sum(axes, keepdims=keepdims)
    if not axes:  # the op reads [] as all axes
        return root_of_powers(x[None], order, [0], False)
    return op("root_of_powers", x, order=order, axis=axes, keepdim=keepdims)


@in_compute_dtype
def norm(x: Tensor, order: float, axes: Sequence[int], keepdims: bool) -> Tensor:
    """Return the vector norm over some axes, with the orders of `numpy.linalg.norm`."""
    if order == 0:
        return (x != 0).astype(x.dtype).sum(axes, keepdims=keepdims)
    if math.isinf(order):
        return (abs(x).max if order > 0 else abs(x).min)(axes, keepdims=keepdims)
    # Through abs, the second derivative of a square would be 0 at 0.
    return root_of_powers(x if order == 2 else abs(x), order, axes, keepdims)


# Products


def matmul(x: Tensor, y: Tensor, transpose_x: bool = False, transpose_y: bool = False) -> Tensor:
    """Multiply as NumPy's @ does. An operand that is a vector is never transposed."""
    require(x.ndim and y.ndim, "a scalar has no matrix product.")
    transpose_x, transpose_y = transpose_x and x.ndim > 1, transpose_y and y.ndim > 1

    def product(rows: Tensor, columns: Tensor) -> Any:
        if is_inexact(x.dtype):
            return rows.matmul(columns, transpose_x=transpose_x, transpose_y=transpose_y)
        # No device has a kernel for this, so every term is held before they are summed.
        rows, columns = rows.mT if transpose_x else rows, columns if transpose_y else columns.mT
        require(rows.shape[-1] == columns.shape[-1], f"{x.shape} and {y.shape} do not fit.")
        return (rows[..., None, :] * columns[..., None, :, :]).sum(-1)

    return with_vectors(product, x, y)


def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    alpha: float,
    beta: float,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Tensor:
    """Return alpha a b + beta c. As in BLAS, c is not read if beta is 0."""

    def formula(a: Tensor, b: Tensor, c: Tensor | None) -> Tensor:
        y = matmul(a, b, transpose_a, transpose_b)
        y = y if alpha == 1 else y * alpha
        if c is None or beta == 0:
            return y
        total = y + (c if beta == 1 else c * beta)
        require(total.shape == y.shape, f"the addend {c.shape} does not broadcast to {y.shape}.")
        return total

    # A plain linear layer stays in 16 bits, so that the passes can fuse its bias.
    is_plain = alpha == 1 and (c is None or beta in (0, 1))
    return (formula if is_plain else in_compute_dtype(formula))(a, b, c)
