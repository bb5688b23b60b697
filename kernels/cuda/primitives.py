"""The primitives, in plain CuPy."""

import functools
from types import SimpleNamespace
from typing import Any

import cupy as cp
import cupyx.scipy.special
import numpy as np

from placeops.kernels.composite.array_primitives import ArrayPrimitives
from placeops.opdefs.primitives import PRIMITIVES
from placeops.registry import Array, Context

from .blas import gemm


class _CupyPrimitives(ArrayPrimitives):
    def erf(self, x: Array) -> Array:
        return cupyx.scipy.special.erf(x)

    def extremes(self, indices: Array) -> tuple[int, int]:
        lowest, highest = cp.stack([indices.min(), indices.max()]).get()  # gather's one wait
        return int(lowest), int(highest)

    def matmul(self, x: Array, y: Array, *, transpose_x: bool, transpose_y: bool) -> Array:
        batch = np.broadcast_shapes(x.shape[:-2], y.shape[:-2])
        x, y = (
            cp.ascontiguousarray(cp.broadcast_to(each, batch + each.shape[-2:])) for each in (x, y)
        )
        if x.dtype.kind == "c":  # gemm conjugates what it transposes
            x, y = x.conj() if transpose_x else x, y.conj() if transpose_y else y
        return gemm(x, y, adjoint_a=transpose_x, adjoint_b=transpose_y)


_PRIMITIVES = _CupyPrimitives(cp)


def _run(name: str, ctx: Context, /, *inputs: Array, **attrs: Any) -> Array:
    with cp.cuda.Device(ctx.place.index):
        return _PRIMITIVES(name, ctx.outputs, *inputs, **attrs)


KERNELS = SimpleNamespace(**{name: functools.partial(_run, name) for name in PRIMITIVES})
