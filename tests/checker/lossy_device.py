"""A NumPy device with only the primitives, some of which are off as tables and matrix units are."""

import functools

import numpy as np

import placeops
from placeops.kernels.composite.array_primitives import run_primitive
from placeops.opdefs.primitives import PRIMITIVES
from placeops.registry import as_dtype, rounded
from tests.support import BoxBackend, Boxed

DTYPES = ("float32", "int32", "int64", "bool")
TABLES = ("exp", "erf", "tanh")
SHAPES = {
    "high": lambda x: 1,
    "low": lambda x: -1,
    "sawtooth": lambda x: 2 * (x * 16 % 1) - 1,
    "sign": lambda x: np.sign(np.sin(x * 3)),
    "random": lambda x: np.sign(np.sin(x * 1e9)),
}
"""How a table's error, from -1 to 1, depends on its input."""


def table(error, shape="sawtooth"):
    def run(exact, x):
        wide = x.astype(np.float64)
        return exact(wide) * (1 + error * np.nan_to_num(SHAPES[shape](wide)))

    return run


def truncated(x):
    return np.where(np.isfinite(x), (x.view("u4") >> 13 << 13).view("f4"), x)


def matrix_unit(precision):
    """tf32 is truncated, which is the worst that hardware does, and the others are rounded."""

    def narrow(x):
        return truncated(x) if precision == "tf32" else rounded(x, as_dtype(precision))

    return lambda exact, *operands: exact(*(narrow(x).astype(np.float32) for x in operands))


def _kernel(name, change, ctx, *inputs, **attrs):
    arrays = [[a.data for a in x] if isinstance(x, tuple) else x.data for x in inputs]

    def exact(*given):
        dtype = given[0].dtype if change else ctx.outputs.dtype
        return run_primitive(name, placeops.TensorMeta(ctx.outputs.shape, dtype), *given, **attrs)

    with np.errstate(all="ignore"):
        result = change(exact, *arrays) if change else exact(*arrays)
    return Boxed(
        result if result.dtype == ctx.outputs.dtype else rounded(result, ctx.outputs.dtype)
    )


def replace_kernel(name, change=None, dtypes=("float32",), **declared):
    """`change(exact, *inputs)` stands in for a primitive of the device."""
    register = placeops.register_kernel(name, device="box", dtypes=dtypes, replace=True, **declared)
    register(functools.partial(_kernel, name, change))


def register_device():
    placeops.register_backend(BoxBackend())
    for name in set(PRIMITIVES) - {"widening_matmul", "expand", "less"}:
        allowed = (*DTYPES, "float16", "bfloat16") if name == "cast" else DTYPES
        if dtypes := [x for x in placeops.get_op(name).dtypes if x in allowed]:
            replace_kernel(name, dtypes=dtypes)
