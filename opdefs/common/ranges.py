"""How the norms' composites keep to the range of their dtype."""

from placeops.program import Tensor
from placeops.registry import float_info

SMALL_EPSILON = 2.0**-32
"""Below this, 1 / std can be large enough to bring an underflow back into the normal range."""


def finite_or_nan(x: Tensor) -> Tensor:
    return x + x.detach() * 0


def normal_or_nan(x: Tensor) -> Tensor:
    """NaN for 0, a subnormal or an infinity. 4 / x overflows from the least normal number down."""
    return x + (x + 4 / x).detach() * 0


def one_for_zero(x: Tensor) -> Tensor:
    return x.constant(1).where(x == 0, x)


def loss_scale(std: Tensor) -> Tensor:
    """A factor for a cotangent, so that what underflows stays negligible once divided by `std`.

    It is 1, or about 2^-12 / std. As a whole number, it multiplies even a subnormal exactly.
    """
    whole = 1 / float(float_info(std.dtype).eps)
    return ((2.0**-12 / std.detach() + whole) - whole).maximum(1)
