"""Element types, and the rules that tie a tensor's dtype to the dtype that keys its op."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from .errors import InvalidArgumentError, brief
from .state import delay_fork

DType: TypeAlias = np.dtype[Any]
"""A NumPy dtype. bfloat16 is that of ml_dtypes."""

FLOAT32: DType = np.dtype(np.float32)
FLOAT_DTYPES = ("float16", "bfloat16", "float32", "float64")
"""The names of the real floating-point dtypes."""
COMPLEX_DTYPES = ("complex64", "complex128")
"""The names of the complex dtypes."""
INT_DTYPES = ("int32", "int64")
"""The names of the integer dtypes that built-in ops take."""
_ML_FLOATS = ("bfloat16", "float8_")
"""How the names of ml_dtypes' floats start. No op takes float8, but a checked function may."""


def as_dtype(spec: Any) -> DType:
    """The native-order NumPy dtype that a name, scalar type or dtype stands for."""
    if isinstance(spec, np.dtype) and spec.isnative:
        return spec
    if type(spec).__module__ == "torch":
        spec = str(spec).removeprefix("torch.")
    if isinstance(spec, str) and spec.startswith(_ML_FLOATS):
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


def is_inexact(dtype: DType) -> bool:
    """Is it a real or complex floating-point dtype, bfloat16 and float8 included?"""
    return dtype.kind in "fc" or dtype.type.__name__.startswith(_ML_FLOATS)


def float_info(dtype: DType) -> Any:
    """`numpy.finfo`, for bfloat16 and float8 too."""
    if not dtype.type.__name__.startswith(_ML_FLOATS):
        return np.finfo(dtype)
    import ml_dtypes

    return ml_dtypes.finfo(dtype)


def compute_dtype(dtype: DType) -> DType:
    """The dtype in which kernels do arithmetic: float32 for the narrower floats."""
    return FLOAT32 if dtype.itemsize <= 2 and is_inexact(dtype) else dtype


def rounded(values: Any, dtype: DType) -> Any:
    """A host array in another dtype, rounded once. ml_dtypes would round through float32."""
    array = np.asarray(values)
    with np.errstate(all="ignore"):
        if is_bfloat16(dtype) and array.dtype.itemsize > 2 and array.dtype != FLOAT32:
            # Rounding to odd leaves a trace of what was dropped, for the second rounding to see.
            exact = array.astype(np.longdouble if array.dtype.kind in "iu" else array.dtype)
            near = array.astype(FLOAT32)
            is_inexact_and_even = (near != exact) & np.isfinite(near) & (near.view("u4") % 2 == 0)
            toward = np.where(exact > near, np.inf, -np.inf).astype(FLOAT32)
            array = np.where(is_inexact_and_even, np.nextafter(near, toward), near)
        return array.astype(dtype)


def real_dtype(dtype: DType) -> DType:
    """The dtype of a complex dtype's real part; any other stays as it is."""
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype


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
ANY = DTypeRule(
    "as InferShape says",
    lambda key: (key, *map(as_dtype, (*FLOAT_DTYPES, *COMPLEX_DTYPES, *INT_DTYPES, "bool"))),
)
"""The rule for an output whose dtype InferShape gives, such as cast's."""


def fixed_dtype(*names: str) -> DTypeRule:
    """A rule that ignores the key, as for indices and masks."""
    dtypes = tuple(map(as_dtype, names))
    return DTypeRule(" or ".join(names), lambda key: dtypes)
