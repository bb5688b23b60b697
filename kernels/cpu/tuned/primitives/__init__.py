"""The tuned primitives. Importing this file alone does not import Numba."""

from placeops.registry import COMPLEX_DTYPES, FLOAT_DTYPES, HALF_DTYPES, INT_DTYPES, STORAGE_DTYPES

_ELEMENTWISE = (
    *("cast", "add", "subtract", "multiply", "divide", "div_no_nan", "floor_divide", "remainder"),
    *("pow", "maximum", "minimum", "equal", "less", "where", "abs", "floor", "sqrt"),
    *("exp", "log", "sin", "cos", "erf", "tanh"),
)
_REDUCTIONS = ("reduce_sum", "reduce_mean", "reduce_max")
STRIDED = (*_ELEMENTWISE, *_REDUCTIONS)
_MODULES = {
    "strided:": ("transpose", "slice"),
    "copy_rows:": ("concat", "expand", "gather"),
    "reductions:": _REDUCTIONS,
    "elementwise:kernels.": _ELEMENTWISE,
}
KERNELS = {op: f"{__name__}.{where}{op}" for where, ops in _MODULES.items() for op in ops}

DTYPES: dict[str, tuple[str, ...]] = dict.fromkeys(KERNELS, FLOAT_DTYPES)
DTYPES |= dict.fromkeys(["maximum", "minimum", "equal"], (*FLOAT_DTYPES, "bool"))
DTYPES["cast"] = (*FLOAT_DTYPES, *INT_DTYPES, "bool")
DTYPES |= dict.fromkeys(["transpose", "slice", "concat", "gather"], FLOAT_DTYPES + STORAGE_DTYPES)
DTYPES["expand"] = (*DTYPES["cast"], *COMPLEX_DTYPES, *STORAGE_DTYPES)
DTYPES["pow"] = (*HALF_DTYPES, "float32")  # it needs a wider float to work in
