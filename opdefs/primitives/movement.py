"""Primitives that make, convert or rearrange values without arithmetic."""

import math
from typing import Any

import numpy as np

from placeops.program import Tensor
from placeops.registry import (
    ANY,
    COMPLEX_DTYPES,
    FLOAT8_DTYPES,
    FLOAT_DTYPES,
    HALF_DTYPES,
    INT_DTYPES,
    SMALL_INT_DTYPES,
    STORAGE_DTYPES,
    UNKNOWN,
    Array,
    AxesAttr,
    DType,
    DTypeAttr,
    FloatAttr,
    Gradient,
    IntListAttr,
    Output,
    Recipe,
    Shape,
    TensorMeta,
    Trait,
    as_dtype,
    float_info,
    is_complex,
    is_float8,
    is_inexact,
    is_integral,
    product,
    register_composite,
    require,
    rounded,
    sizes_agree,
)

from ..casekit import elementwise, empty, hard, invalid, normal, ordinary, ragged
from ..common.shorthand import define
from .common import (
    EVERY_DTYPE,
    EVERY_INTEGER,
    EXACT,
    INEXACT,
    NUMBERS,
    ORDERED,
    every_code,
    only_for,
)

_ANY_DTYPE = {"dtypes": EVERY_DTYPE, "accuracy": EXACT, "widen": False}


def require_representable(name: str, value: float, dtype: DType) -> None:
    """Refuses a value that an integer or bool dtype cannot hold exactly. A float dtype rounds."""
    if not is_inexact(dtype):
        low, high = (0, 1) if dtype.name == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        fits = max(low, 1 - 2**53) <= value <= min(high, 2**53 - 1) and value % 1 == 0
        require(fits, f"{dtype} cannot hold {name} = {value}, or it is not below 2^53.")
    elif is_float8(dtype) and not math.isnan(value):  # float8_e4m3fn overflows to NaN
        require(not np.isnan(rounded(value, dtype)), f"{dtype} cannot hold {name} = {value}.")


def _infer_full_like(x: TensorMeta, *, value: float, shape: Shape | None) -> Shape:
    require_representable("value", value, x.dtype)
    return x.shape if shape is None else shape


def _infer_cast(x: TensorMeta, *, dtype: str) -> TensorMeta:
    require(
        not is_complex(x.dtype) or dtype in COMPLEX_DTYPES,
        f"{x.dtype} to {dtype} would lose the imaginary part.",
    )
    return TensorMeta(x.shape, dtype)


def _infer_reshape(x: TensorMeta, *, shape: Shape) -> Shape:
    require(shape.count(-1) <= 1, f"only one size can be -1, got {shape}.")
    rest = product([size for size in shape if size != -1])
    problem = f"{x.shape} does not fit {shape}."
    if -1 not in shape:
        require(sizes_agree(x.size, rest), problem)
        return shape
    require(rest and (x.size == UNKNOWN or x.size % rest == 0), problem)
    return tuple(x.size // rest if size == -1 else size for size in shape)


def _infer_transpose(x: TensorMeta, *, perm: Shape) -> Shape:
    require(len(perm) == x.ndim, f"perm {perm} must name each axis of x {x.shape}.")
    return tuple(x.shape[axis] for axis in perm)


def _infer_expand(x: TensorMeta, *, shape: Shape) -> Shape:
    new = len(shape) - x.ndim
    problem = f"x {x.shape} does not expand to {shape}."
    require(new >= 0 and -1 not in shape[:new], problem)
    pairs = list(zip(x.shape, shape[new:], strict=True))
    require(all(size == -1 or own in (1, size, UNKNOWN) for own, size in pairs), problem)
    return (*shape[:new], *(own if size == -1 else size for own, size in pairs))


def _expand_by_arithmetic(x: Tensor, *, shape: Shape) -> Tensor:
    """expand without a kernel: an exact operation whose other operand has the sizes that x lacks."""
    shape = _infer_expand(x.meta, shape=shape)
    own = (1,) * (len(shape) - x.ndim) + x.shape
    lacking = tuple(size if mine == 1 else 1 for mine, size in zip(own, shape, strict=True))
    if x.dtype == bool:  # which a device may have only in `where`
        return x.constant(np.ones((), np.float32)).full(1, lacking).where(x, 0) == 1
    if x.dtype.name in STORAGE_DTYPES:  # which have no product, and which float32 holds exactly
        x = x.astype("float32")
    # A complex product would make NaN of 0 * inf, and a sum would lose -0.0.
    return x - x.full(0, lacking) if is_complex(x.dtype) else x * x.full(1, lacking)


_ROUNDING = [1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 65520, 1e-7, -0.0, math.inf, math.nan]
# Rounding by adding to the bits would carry the first two into the sign, and cutting them would
# leave an infinity of the last.
_NANS = np.array([0x7FFFFFFF, 0xFFFFFFFF, 0x7FC00000, 0x7F800001], np.uint32).view(np.float32)
_SATURATING = [0.9, -0.9, -2.5, 0, 6e4, 2.0**31, -(2.0**40), 2.0**63, math.inf, -math.inf, math.nan]
_SATURATING += [127.9, 128, -128.9, -129, 255.9, 256, 32767.9, 32768, -32769]
_WRAPPING = [127, 128, -128, -129, 255, 256, -1, 32767, 32768, -32769, 65536 + 5, -(2**31)]


def _around_ties(target: str) -> Recipe:
    """A recipe for each value halfway between two of a float8, and for its neighbours.

    The last tie is the threshold of overflow.
    """

    def recipe(rng: Any, dtype: DType) -> Array:
        codes = every_code(rng, as_dtype(target))[:128].astype(np.float64)
        values = codes[np.isfinite(codes)]
        ties = values + np.diff(values, append=2 * values[-1] - values[-2]) / 2
        step = 1 if is_integral(dtype) else ties * float(float_info(dtype).eps)
        near = np.concatenate([ties - step, ties, ties + step])
        return np.concatenate([near, -near])

    return recipe


# fmt: off
NAMES = (
    define(
        "full_like",
        "A new tensor with x's dtype and place, filled with one value.",
        like=_ANY_DTYPE,
        attrs=[
            FloatAttr("value", "The value of every element.", finite=False),
            IntListAttr("shape", "By default, that of x.", minimum=0, default=None),
        ],
        outputs=[Output("out", "Of that shape.")],
        infer_shape=_infer_full_like,
        stop_gradient=True,
        cases=[
            ordinary("like_x", x=normal(4, 8), value=0.1).only(*INEXACT, *FLOAT8_DTYPES),
            ragged("other_shape", x=normal(0), value=-3, shape=(3, 37)).only(*INEXACT, *INT_DTYPES),
            ragged("scalar", x=normal(2), value=2, shape=()).only(*INEXACT, *INT_DTYPES, *STORAGE_DTYPES),
            ragged("ones", x=normal(3, 37), value=1).only(*EVERY_INTEGER, "bool"),
            hard("beyond_float32", x=normal(3), value=2**31 - 1).only(*INT_DTYPES),
            *only_for(INEXACT + FLOAT8_DTYPES, hard("over_nan", x=[math.nan, math.inf], value=0), hard("nan", x=normal(3), value=math.nan)),
            invalid("out_of_range", "cannot hold", x=normal(2), value=2**15).only(*SMALL_INT_DTYPES),
            invalid("fraction", "cannot hold", x=normal(2), value=0.5).only(*EVERY_INTEGER, "bool"),
            empty("no_elements", x=normal(2, 0), value=1),
            invalid("negative_size", "shape must be", x=normal(2), value=1, shape=(-1,)),
        ],
    ),
    define(
        "cast",
        "A copy in another dtype. To a float it is rounded once, to nearest with ties to even, "
        "keeping subnormals and the sign of zero. What overflows is infinite, or NaN in "
        "float8_e4m3fn, which has no infinity. A float goes to an integer toward 0, stopping at the "
        "ends of its range, with NaN as 0. An integer wraps around to another. To bool it is x != 0.",
        like=_ANY_DTYPE,
        attrs=[DTypeAttr("dtype", "The result's dtype; complex if x is.", choices=EVERY_DTYPE)],
        outputs=[Output("out", "In x's shape.", dtype=ANY)],
        infer_shape=_infer_cast,
        traits=Trait.ELEMENTWISE,
        split=elementwise("x")["split"],
        also_needs=lambda dtype: [] if dtype in INEXACT else [dtype],
        rule=lambda out_grad: out_grad,
        cases=[
            *(ragged(f"to_{dtype}", x=normal(3, 37), dtype=dtype).only(*ORDERED) for dtype in FLOAT_DTYPES),
            *(ragged(f"to_{dtype}", x=normal(3, 37), dtype=dtype).only(*INEXACT) for dtype in COMPLEX_DTYPES),
            *(hard(f"to_{dtype}", x=normal(3, 37, std=9), dtype=dtype).only(*ORDERED).forward_only() for dtype in (*EVERY_INTEGER, "bool")),
            *(hard(f"saturating_{dtype}", x=_SATURATING, dtype=dtype).only(*FLOAT_DTYPES).forward_only() for dtype in (*EVERY_INTEGER, "bool")),
            *(hard(f"large_to_{dtype}", x=[2**60 + 2**36 + 1, -(2**31) - 1, 2**32], dtype=dtype).only("int64") for dtype in ORDERED),
            *(hard(f"wrapping_{dtype}", x=_WRAPPING, dtype=dtype).only(*INT_DTYPES) for dtype in SMALL_INT_DTYPES),
            *(hard(f"every_code_to_{dtype}", x=every_code, dtype=dtype).only(*STORAGE_DTYPES) for dtype in ORDERED),
            *(hard(f"to_{dtype}", x=normal(3, 37, std=9), dtype=dtype).only(*ORDERED).forward_only() for dtype in FLOAT8_DTYPES),
            *(hard(f"ties_of_{dtype}", x=_around_ties(dtype), dtype=dtype).only(*NUMBERS).forward_only() for dtype in FLOAT8_DTYPES),
            *(hard(f"specials_to_{dtype}", x=[*_ROUNDING, -math.inf, -1e-7], dtype=dtype).only(*FLOAT_DTYPES).forward_only() for dtype in FLOAT8_DTYPES),
            hard("rounding", x=_ROUNDING, dtype="float16").only("float32"),
            *(hard(f"nan_payloads_{dtype}", x=_NANS, dtype=dtype).only("float32") for dtype in HALF_DTYPES),
            *(hard(f"nan_payloads_{dtype}", x=_NANS, dtype=dtype).only("float32").forward_only() for dtype in FLOAT8_DTYPES),
            empty("no_elements", x=normal(0), dtype="float32").only(*FLOAT_DTYPES),
            invalid("to_integer", "dtype must be", x=normal(2), dtype="uint16"),
            invalid("to_real", "imaginary", x=normal(2), dtype="float32").only(*COMPLEX_DTYPES),
        ],
    ),
    define(
        "reshape",
        "The same elements in another shape. It may be a view.",
        like=_ANY_DTYPE,
        attrs=[IntListAttr("shape", "One size may be -1, to be worked out.", minimum=-1)],
        outputs=[Output("out", "The elements of x, in row-major order.")],
        infer_shape=_infer_reshape,
        traits=Trait.VIEW,
        returns_view=True,
        rule=lambda out_grad: out_grad,
        cases=[
            ordinary("flatten", x=normal(2, 4, 8), shape=(2, -1)),
            ragged("to_scalar", x=normal(1, 1), shape=()),
            empty("no_elements", x=normal(2, 0), shape=(0, 5)),
            invalid("size", "does not fit", x=normal(2, 3), shape=(4, -1)),
            invalid("two_unknown", "only one", x=normal(2, 3), shape=(-1, -1)),
        ],
    ),
    define(
        "transpose",
        "A copy whose axis k is axis perm[k] of x.",
        like=_ANY_DTYPE,
        attrs=[AxesAttr("perm", "Each axis of x, once.", of="x")],
        outputs=[Output("out", "The sizes of x, in the order of perm.")],
        infer_shape=_infer_transpose,
        traits=Trait.VIEW,
        rule=lambda out_grad, perm: out_grad.transpose(np.argsort(perm).tolist()),
        cases=[
            ordinary("matrix", x=normal(16, 32), perm=(1, 0)),
            ordinary("identity", x=normal(4, 8), perm=(0, 1)),
            ragged("rotation", x=normal(2, 3, 19, 5), perm=(0, -1, 1, 2)),
            ragged("keeps_last", x=normal(2, 3, 1, 37), perm=(2, 1, 0, 3)),
            hard("every_code", x=lambda *how: every_code(*how).reshape(8, 32), perm=(1, 0)).only(*STORAGE_DTYPES),
            empty("no_elements", x=normal(2, 0), perm=(1, 0)),
            invalid("repeated", "twice", x=normal(2, 3), perm=(1, -1)),
            invalid("short", "each axis", x=normal(2, 3), perm=(0,)),
        ],
    ),
    define(
        "expand",
        "A copy of x, broadcast to a shape.",
        attrs=[IntListAttr("shape", "-1 keeps a size of x.", minimum=-1)],
        outputs=[Output("out", "Of that shape.")],
        dtypes=EVERY_DTYPE,
        infer_shape=_infer_expand,
        traits=Trait.VIEW,
        accuracy=EXACT,
        composite=_expand_by_arithmetic,
        gradient=Gradient(rule=lambda out_grad: out_grad, widen=False),
        cases=[
            ordinary("new_and_old_axes", x=normal(4, 1), shape=(2, -1, 8)),
            ordinary("rows", x=normal(32), shape=(4, -1)),
            ragged("interleaved", x=normal(3, 1, 5, 1), shape=(2, -1, 7, -1, 3)),
            ragged("scalar", x=normal(), shape=(3, 37)),
            ragged("same_shape", x=normal(3, 5), shape=(-1, -1)),
            hard("special_values", x=[[0], [-0.0], [math.inf], [-math.inf], [math.nan]], shape=(-1, 3)).only(*INEXACT, *FLOAT8_DTYPES),
            hard("beyond_float64", x=[2**60 + 1, -(2**63)], shape=(3, -1)).only("int64").forward_only(),
            empty("no_elements", x=normal(2, 1), shape=(2, 0)),
            invalid("size", "does not expand", x=normal(2), shape=(3,)),
        ],
    ),
)
# fmt: on


@register_composite("placeops::cast", dtypes=["bool"])
def _cast_a_mask(ctx: Any, x: Tensor, *, dtype: str) -> Tensor:
    """A cast from bool, for a device that has bool only in `where`."""
    one: Tensor = ctx.constant(np.ones((), np.float32))
    return one.where(x, 0) == 1 if dtype == "bool" else one.where(x, 0)
