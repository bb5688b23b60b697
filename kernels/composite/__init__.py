"""Each op written once in primitives, for any device that has them.

What a composite needs may shrink in a later release but never grow, or a device would lose an op.
"""

from placeops.registry import COMPLEX_DTYPES, get_op, register_composite

_SIXTEEN_BIT = ("float16", "bfloat16")
_CENTRING = "add subtract multiply divide maximum sqrt reduce_mean"
_RESCALING = "abs div_no_nan multiply reduce_max reduce_sum sqrt"
_ITERATING = f"{_RESCALING} add divide equal matmul transpose where"
_NEEDS = {
    "group_norm": f"{_CENTRING} div_no_nan reduce_max",
    "group_norm_grad": f"{_CENTRING} reduce_sum",
    "spectral_norm": _ITERATING,
    "spectral_norm_grad": f"{_ITERATING} subtract",
    "eigvalsh_grad": "matmul multiply",
    "cos_sim": f"{_RESCALING} maximum minimum",
    "cos_sim_grad": f"{_RESCALING} subtract",
    "mul": "matmul",
    "mul_grad": "matmul",
}


def _needs(op: str, dtype: str) -> list[tuple[str, str]]:
    wide = "float32" if dtype in _SIXTEEN_BIT else dtype
    pairs = [(name, wide) for name in ("full_like", "reshape", *_NEEDS[op].split())]
    if dtype in _SIXTEEN_BIT:
        pairs += [("cast", dtype), ("cast", wide)]
    if dtype in COMPLEX_DTYPES:
        pairs += [("conj", dtype), ("cast", "float32" if dtype == "complex64" else "float64")]
    return pairs


def register_composites() -> None:
    for op in _NEEDS:
        path = f"{__name__}.{op.removesuffix('_grad')}:{op}"
        for dtype in get_op(op).dtypes:
            register_composite(op, dtypes=[dtype], needs=_needs(op, dtype))(path)
