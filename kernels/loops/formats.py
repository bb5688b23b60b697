"""How each dtype is held, and the conversions between them.

A loop's values are held as memory holds them, so an op in a fused loop rounds as it does alone.
"""

from placeops.registry import DTYPES

from .code import Value, bits_of, call, where

_NARROW = {"float16": 10, "bfloat16": 7, "float8_e4m3fn": 3, "float8_e5m2": 2}
"""The floats that are held as unsigned integers, with the bits of their mantissas."""


def carrier(dtype: str) -> str:
    """The machine's type that holds a dtype."""
    return f"uint{DTYPES[dtype].bits}" if dtype in _NARROW or dtype == "bool" else dtype


def _layout(dtype: str) -> tuple[int, int, int, int]:
    """The sign's bit, the exponent's bias, the mantissa's bits that float32 has beyond it, and the
    lowest code that is not finite. float8_e4m3fn has no infinity, and one NaN."""
    sign, mantissa = DTYPES[dtype].bits - 1, _NARROW[dtype]
    overflow = 2**sign - (1 if dtype == "float8_e4m3fn" else 2**mantissa)
    return sign, 2 ** (sign - mantissa - 1) - 1, 23 - mantissa, overflow


def decode(x: Value, dtype: str) -> Value:
    """A held value in the type for its arithmetic: float32 for the narrower floats."""
    if dtype not in _NARROW:
        return x.differs(0) if dtype == "bool" else x
    if f"from_{dtype}" in x.code.spelled:
        return x.code.apply(f"from_{dtype}", "float32", x)
    word, (sign, bias, dropped, overflow) = x.to("uint32"), _layout(dtype)
    if bias == 127:
        return (word << 16).view("float32")
    size = word & 2**sign - 1
    subnormal = (size.to("int32").to("float32") * 2.0 ** (dropped - 22 - bias)).view("uint32")
    finite = where(size < 2 ** (23 - dropped), subnormal, (size << dropped) + (127 - bias << 23))
    bits = where(size < overflow, finite, size << dropped | 0x7F800000)
    return (bits | word >> sign << 31).view("float32")


def encode(x: Value, dtype: str) -> Value:
    """The reverse of `decode`. It rounds to nearest, with ties to even."""
    if dtype not in _NARROW:
        return x.to(carrier(dtype))
    if f"to_{dtype}" in x.code.spelled:
        return x.code.apply(f"to_{dtype}", carrier(dtype), x)
    word, (sign, bias, dropped, overflow) = x.view("uint32"), _layout(dtype)
    size = word & 0x7FFFFFFF
    # A carry out of the mantissa raises the exponent, as it should.
    code = size + (2 ** (dropped - 1) - 1) + (size >> dropped & 1) >> dropped
    if bias != 127:
        # The last place of `shift` is the smallest subnormal, so adding it rounds to a multiple.
        shift = x.like(2.0 ** (1 - bias + dropped))
        subnormal = (abs(x) + shift).view("uint32") - shift.view("uint32")
        normal = code - (127 - bias << 23 - dropped)
        code = where(size < 128 - bias << 23, subnormal, where(normal < overflow, normal, overflow))
    return (where(x.equals(x), code, 2**sign - 1) | word >> 31 << sign).to(carrier(dtype))


def _rounded_to_odd(x: Value) -> Value:
    """Truncates to float32, and sets the last bit if anything was lost.

    Rounding that to fewer bits gives what rounding x would, whereas the nearest float32 can land
    on a tie that x is not on.
    """
    size = abs(x) if x.is_float else where(x < 0, -x.to("uint64"), x.to("uint64"))
    near = size.to("float32")
    back = near.to(size.dtype)
    bits = near.view("uint32") - (back > size).to("uint32") | back.differs(size).to("uint32")
    return call("copysign", bits.view("float32"), x.to("float32"))


def integer_range(dtype: str) -> tuple[int, int]:
    low = 0 if dtype.startswith("u") else -(2 ** (bits_of(dtype) - 1))
    return low, low + 2 ** bits_of(dtype) - 1


def convert(x: Value, dtype: str) -> Value:
    """The primitive cast, between decoded values."""
    if dtype == "bool":
        return x if x.dtype == "bool" else x.differs(0)
    if dtype in _NARROW:
        is_exact = x.dtype == "float32" or bits_of(x.dtype) < 32
        return x.to("float32") if is_exact else _rounded_to_odd(x)
    if x.is_float and DTYPES[dtype].kind != "float":  # C leaves NaN and overflow undefined
        low, high = integer_range(dtype)
        whole = where((x > low) & (x < high + 1), x, 0).to(dtype)
        return where(x <= low, low, where(x >= high + 1, high, whole))
    if (x.dtype, dtype) == ("int64", "float32"):
        # Some compilers go through float64. A sticky bit keeps that from rounding twice.
        is_inexact = ((x > 2**53) | (x < -(2**53))) & (x & 0x7FF).differs(0)
        x = where(is_inexact, x & ~0x7FF | 0x800, x)
    return x.to(dtype)
