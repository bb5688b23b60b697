"""Which calls each tuned kernel takes. Numba is imported only when a call first asks."""

import functools
import math
from typing import Any

import numpy as np

from placeops.kernels.common import ceil_div, warn_of_loss
from placeops.kernels.discovery import kernels_in
from placeops.opdefs.images.pool2d import pool_axes
from placeops.registry import (
    COMPLEX_DTYPES,
    FLOAT_DTYPES,
    HALF_DTYPES,
    STORAGE_DTYPES,
    TensorMeta,
    get_op,
    reason_of,
    register_kernel,
)

from . import primitives


def register_tuned(device: str) -> None:
    for op, kernel in kernels_in(__package__):
        options: dict[str, Any] = {"dtypes": op.dtypes, "supports": _can_compile}
        register_kernel(op, device=device, **options | _OPTIONS.get(op.name, {}))(kernel)
    register = functools.partial(register_kernel, device=device, name="tuned")
    for name in primitives.GENERATED:
        op = get_op(f"placeops::{name}")
        dtypes = [dtype for dtype in op.dtypes if dtype not in COMPLEX_DTYPES or name == "expand"]
        supports = _can_generate_argmax if name == "argmax" else _can_generate
        register(op, dtypes=dtypes, supports=supports, strided=True)(
            f"{primitives.__name__}.generated:kernels.{name}"
        )
    for name, module in primitives.COPIES.items():
        register(f"placeops::{name}", dtypes=FLOAT_DTYPES + STORAGE_DTYPES, supports=_has_numba)(
            f"{primitives.__name__}.{module}:{name}"
        )
    register("placeops::matmul", dtypes=_PRODUCT["dtypes"], supports=_can_compile_matmul)(
        f"{__package__}.linalg.matmul:matmul"
    )


def _can_compile(first: TensorMeta, /, *others: Any, **attrs: Any) -> bool:
    """It needs Numba and, for float16, a CPU with float16 conversions."""
    if numba_problem() is not None:
        return False
    if first.dtype.type is not np.float16:
        return True
    from .runtime.jit import has_float16_instructions

    return has_float16_instructions()


def _has_numba(*inputs: Any, **attrs: Any) -> bool:
    """It needs Numba."""
    return numba_problem() is None


def _can_generate(*inputs: TensorMeta, dtype: str = "", **attrs: Any) -> bool:
    """It needs Numba, and gives no complex result."""
    return dtype not in COMPLEX_DTYPES and _has_numba()


def _can_generate_argmax(x: TensorMeta, *, axis: int | None, **_: Any) -> bool:
    """It needs Numba, and terms that are 3 or more elements apart. NumPy is faster on the rest."""
    return axis is not None and math.prod(x.shape[axis + 1 :]) >= 3 and _has_numba()


def _can_compile_nonempty(*inputs: TensorMeta | None, **attrs: Any) -> bool:
    """It needs Numba, and inputs that are not empty."""
    return all(x.size and _can_compile(x) for x in inputs if x)


def _can_compile_matmul(x: TensorMeta, y: TensorMeta, *, transpose_y: bool, **_: bool) -> bool:
    """It needs Numba and inputs that are not empty, and leaves a matrix by a vector to BLAS."""
    is_vector = y.shape[-2 if transpose_y else -1] == 1 and x.shape[-1] * x.shape[-2] >= 1024
    return _can_compile_nonempty(x, y) and not is_vector


def _can_compile_pool2d_grad(
    x: TensorMeta, out_grad: TensorMeta, *, pooling_type: str, **attrs: Any
) -> bool:
    """It needs Numba, sides from 1 to 2^24, and at most 16 windows over a pixel."""
    if not _can_compile_nonempty(x, out_grad) or max(x.shape) > 2**24:
        return False
    overlaps = [
        ceil_div(each.out_size, each.size) + 1
        if each.adaptive
        else ceil_div(each.kernel, each.stride)
        for each in pool_axes(x.shape, **attrs)
    ]
    return overlaps[0] * overlaps[1] <= 16


_PRODUCT: dict[str, Any] = {
    "dtypes": (*HALF_DTYPES, "float32"),
    "supports": _can_compile_nonempty,
}
"""The microkernel is for float32, and float64 goes to BLAS."""
_OPTIONS: dict[str, dict[str, Any]] = {
    "mul": {"strided": True},  # it reads a transposed operand where it lies
    "mul_grad": {"strided": True},
    "conv2d": _PRODUCT,
    "fused_conv2d_add_act": _PRODUCT,
    "fused_gemm_epilogue": _PRODUCT,
    "scaled_dot_product_attention": _PRODUCT,
    "conv2d_grad": {"name": "tuned", "dtypes": ["float32"], "supports": _can_compile_nonempty},
    "pool2d_grad": {"name": "tuned", "dtypes": ["float32"], "supports": _can_compile_pool2d_grad},
}
"""For the tuned kernels that do not take every dtype and shape of their op, or take more."""


@functools.cache
def numba_problem() -> str | None:
    """Why the tuned kernels cannot run, if so. Warns the first time that it is asked."""
    try:
        import numba

        if numba.config.DISABLE_JIT:
            raise RuntimeError("NUMBA_DISABLE_JIT is set")
        from .runtime.probe import probe

        probe()
    except Exception as error:
        warn_of_loss("Numba cannot be used, so cpu runs its slower reference kernels", error)
        return reason_of(error)
    return None
