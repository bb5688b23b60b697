"""The dtype table, and the rules that tie a tensor's dtype to the dtype that keys its op."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from .errors import InvalidArgumentError, brief
from .state import delay_fork

DType: TypeAlias = np.dtype[Any]
"""A NumPy dtype. bfloat16 and float8 are those of ml_dtypes."""

FLOAT32: DType = np.dtype(np.float32)


class DTypeInfo(NamedTuple):
    """A row of the dtype table."""

    kind: Literal["float", "complex", "int", "uint", "bool"]
    """NumPy's own kind is no guide: it is "f" for float8_e5m2, and "V" for float8_e4m3fn."""
    bits: int
    accumulator: str
    """The dtype in which sums and products of it are kept."""
    c: str
    """Its type in C and C++. A name with a capital is a struct that the source must define."""
    onnx: int
    """Its number in ONNX's TensorProto."""
    paddle: str
    """Its name in a Paddle program."""
    paddle_code: int
    """Its number in a Paddle weights file."""
    dlpack: int
    """Its DLDataTypeCode."""
    cuda: int
    """Its cudaDataType, as cuBLAS takes it. bool has that of a byte."""


# ruff: noqa: E501
# fmt: off
DTYPES: Mapping[str, DTypeInfo] = MappingProxyType({
    "float16":       DTypeInfo("float",    16, "float32",    "Half",          10, "t_f16",       4,  2,    2),
    "bfloat16":      DTypeInfo("float",    16, "float32",    "BFloat16",      16, "t_bf16",     22,  4,   14),
    "float32":       DTypeInfo("float",    32, "float32",    "float",          1, "t_f32",       5,  2,    0),
    "float64":       DTypeInfo("float",    64, "float64",    "double",        11, "t_f64",       6,  2,    1),
    "complex64":     DTypeInfo("complex",  64, "complex64",  "Complex64",     14, "t_c64",      23,  5,    4),
    "complex128":    DTypeInfo("complex", 128, "complex128", "Complex128",    15, "t_c128",     24,  5,    5),
    "int32":         DTypeInfo("int",      32, "int32",      "int",            6, "t_i32",       2,  0,   10),
    "int64":         DTypeInfo("int",      64, "int64",      "long long",      7, "t_i64",       3,  0,   24),
    "bool":          DTypeInfo("bool",      8, "bool",       "bool",           9, "t_bool",      0,  6,    8),
    "int8":          DTypeInfo("int",       8, "int32",      "signed char",    3, "t_i8",       21,  0,    3),
    "uint8":         DTypeInfo("uint",      8, "int32",      "unsigned char",  2, "t_ui8",      20,  1,    8),
    "int16":         DTypeInfo("int",      16, "int32",      "short",          5, "t_i16",       1,  0,   20),
    "float8_e4m3fn": DTypeInfo("float",     8, "float32",    "Float8E4M3",    17, "t_f8e4m3fn", 32, 10,   28),
    "float8_e5m2":   DTypeInfo("float",     8, "float32",    "Float8E5M2",    19, "t_f8e5m2",   33, 12,   29),
})
"""Every dtype that a built-in op takes, by name."""
# fmt: on


def _names(kinds: Container[str], bits: Container[int]) -> tuple[str, ...]:
    return tuple(name for name, x in DTYPES.items() if x.kind in kinds and x.bits in bits)


FLOAT_DTYPES = _names(["float"], [16, 32, 64])
"""The names of the real floating-point dtypes that have arithmetic."""
HALF_DTYPES = _names(["float"], [16])
"""The names of the 16-bit floats."""
COMPLEX_DTYPES = _names(["complex"], [64, 128])
"""The names of the complex dtypes."""
INT_DTYPES = _names(["int"], [32, 64])
"""The names of the integer dtypes that have arithmetic."""
SMALL_INT_DTYPES = _names(["int", "uint"], [8, 16])
"""The names of the 8-bit and 16-bit integers."""
FLOAT8_DTYPES = _names(["float"], [8])
"""The names of the 8-bit floats."""
STORAGE_DTYPES = SMALL_INT_DTYPES + FLOAT8_DTYPES
"""The names of the dtypes that built-in ops only move, compare and cast."""


def _is_from_ml_dtypes(name: str) -> bool:
    """A checked function may take any of its float8 formats, and not only those in the table."""
    return name == "bfloat16" or name.startswith("float8_")


def as_dtype(spec: Any) -> DType:
    """The native-order NumPy dtype that a name, scalar type or dtype stands for."""
    if isinstance(spec, np.dtype) and spec.isnative:
        return spec
    if type(spec).__module__ == "torch":
        spec = str(spec).removeprefix("torch.")
    if isinstance(spec, str) and _is_from_ml_dtypes(spec):
        with delay_fork():
            import ml_dtypes  # only now: it can take longer to import than NumPy

        spec = getattr(ml_dtypes, spec, spec)
    try:
        dtype: DType = np.dtype(spec)
    except (TypeError, ValueError, SyntaxError):
        pass
    else:
        if spec is not None:  # NumPy would read None as float64
            return dtype if dtype.isnative else dtype.newbyteorder("=")
    raise InvalidArgumentError(f"{brief(spec)} is not a dtype; use a name such as 'float32'.")


def is_bfloat16(dtype: DType) -> bool:
    """Is it bfloat16? This does not import ml_dtypes."""
    return bool(dtype.type.__name__ == "bfloat16")


def is_ml_float(dtype: DType) -> bool:
    """Is it bfloat16 or a float8, which NumPy can neither save nor exchange through DLPack?"""
    return _is_from_ml_dtypes(dtype.type.__name__)


def is_float(dtype: DType) -> bool:
    """Is it a real floating-point dtype, bfloat16 and float8 included?"""
    return dtype.kind == "f" or is_ml_float(dtype)


def is_inexact(dtype: DType) -> bool:
    """Is it a real or complex floating-point dtype, bfloat16 and float8 included?"""
    return dtype.kind in "fc" or is_ml_float(dtype)


def is_half(dtype: DType) -> bool:
    """Is it float16 or bfloat16?"""
    return dtype.type.__name__ in HALF_DTYPES


def is_float8(dtype: DType) -> bool:
    """Is it an 8-bit float?"""
    return dtype.itemsize == 1 and is_ml_float(dtype)


def is_narrow_float(dtype: DType) -> bool:
    """Is it a float of 8 or 16 bits, which kernels widen to float32?"""
    return dtype.itemsize < 4 and is_float(dtype)


def is_complex(dtype: DType) -> bool:
    """Is it a complex dtype?"""
    return dtype.kind == "c"


def is_integral(dtype: DType) -> bool:
    """Is it a signed or unsigned integer dtype?"""
    return dtype.kind in "iu"


def float_info(dtype: DType) -> Any:
    """`numpy.finfo`, for bfloat16 and float8 too."""
    if not is_ml_float(dtype):
        return np.finfo(dtype)
    import ml_dtypes

    return ml_dtypes.finfo(dtype)


def compute_dtype(dtype: DType) -> DType:
    """The dtype in which kernels do arithmetic: float32 for the narrower floats."""
    return FLOAT32 if is_narrow_float(dtype) else dtype


def numpy_carrier(dtype: DType) -> DType:
    """The dtype itself if NumPy has it, and otherwise the unsigned integer that holds its bits."""
    return np.dtype(f"u{dtype.itemsize}") if is_ml_float(dtype) else dtype


def rounded(values: Any, dtype: DType) -> Any:
    """A host array in another dtype, rounded once. ml_dtypes would round through float32."""
    array = np.asarray(values)
    with np.errstate(all="ignore"):
        if is_ml_float(dtype) and array.dtype.itemsize > 2 and array.dtype != FLOAT32:
            # Rounding to odd leaves a trace of what was dropped, for the second rounding to see.
            exact = array.astype(np.longdouble if is_integral(array.dtype) else array.dtype)
            near = array.astype(FLOAT32)
            is_inexact_and_even = (near != exact) & np.isfinite(near) & (near.view("u4") % 2 == 0)
            toward = np.where(exact > near, np.inf, -np.inf).astype(FLOAT32)
            array = np.where(is_inexact_and_even, np.nextafter(near, toward), near)
        return array.astype(dtype)


def real_dtype(dtype: DType) -> DType:
    """The dtype of a complex dtype's real part; any other stays as it is."""
    return np.dtype(f"f{dtype.itemsize // 2}") if is_complex(dtype) else dtype


@dataclass(frozen=True)
class DTypeRule:
    """The dtypes a tensor may have, given the key dtype. Lists and outputs take the first."""

    doc: str
    allowed: Callable[[DType], tuple[DType, ...]]


SAME = DTypeRule("", lambda key: (key,))
"""The default rule: the dtype that selects the kernel, which is called the key."""
WIDENED = DTypeRule("float32 for 16-bit input", lambda key: (compute_dtype(key),))
"""float32 if the key is a 16-bit float, and otherwise the key. For saved statistics."""
SAME_OR_WIDENED = DTypeRule(
    "may be float32 for 16-bit input", lambda key: tuple(dict.fromkeys([key, compute_dtype(key)]))
)
"""Either of SAME and WIDENED, as for a norm's scale."""
REAL = DTypeRule("real for complex input", lambda key: (real_dtype(key),))
"""The key, or its real part's dtype if it is complex."""
ANY = DTypeRule("as InferShape says", lambda key: (key, *map(as_dtype, DTYPES)))
"""The rule for an output whose dtype InferShape gives, such as cast's."""


def fixed_dtype(*names: str) -> DTypeRule:
    """A rule that ignores the key, as for indices and masks."""
    dtypes = tuple(map(as_dtype, names))
    return DTypeRule(" or ".join(names), lambda key: dtypes)
