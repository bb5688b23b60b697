"""spectral_norm: divide a weight by its largest singular value, found by power iteration."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from placeops.registry import (
    FLOAT_DTYPES,
    Accuracy,
    Array,
    AxisAttr,
    FloatAttr,
    Gradient,
    Input,
    IntAttr,
    Output,
    Shape,
    TensorMeta,
    Trait,
    product,
    register_op,
    require,
    require_rank,
    shapes_agree,
)

from ..casekit import (
    WIDE_RANGE,
    empty,
    full,
    hard,
    invalid,
    normal,
    one_of,
    ordinary,
    planted,
    ragged,
    random_shape,
    sum_growth,
    toward_limit,
    uniform,
)


def infer_shape(
    weight: TensorMeta, u: TensorMeta, v: TensorMeta, *, dim: int, power_iters: int, eps: float
) -> tuple[Shape, Shape, Shape]:
    require_rank("weight", weight, at_least=2)
    height, width = weight.shape[dim], product(weight.shape[:dim] + weight.shape[dim + 1 :])
    for name, vector, size in (("u", u, height), ("v", v, width)):
        require(
            shapes_agree(vector.shape, (size,)) or shapes_agree(vector.shape, (size, 1)),
            f"{name} must have shape ({size},) or ({size}, 1) for weight {weight.shape} "
            f"with dim={dim}, got {vector.shape}.",
        )
    return weight.shape, u.shape, v.shape


def _peak(values: Array) -> Any:
    return np.abs(values).max(initial=0.0)


def _condition(call: SimpleNamespace) -> Any:
    """The condition number of sigma = uᵀWv, whose sum cancels by |u|ᵀ|W||v| / |sigma|."""
    matrix = np.abs(np.moveaxis(call.out, call.dim, 0)).reshape(call.u.size, call.v.size)
    cancellation = np.abs(call.u_out.ravel()) @ matrix @ np.abs(call.v_out.ravel())
    sums = (sum_growth(matrix, axis).max(initial=0) for axis in (0, 1))
    growth = max(1, *sums)
    return growth * (1 + cancellation) * np.sqrt(1 + call.power_iters)


def _error_scale(call: SimpleNamespace) -> dict[str, Array]:
    condition = _condition(call) if np.isfinite(call.out).all() else 1.0
    return {
        "out": condition * np.abs(call.out),
        "u_out": condition * _peak(call.u_out),
        "v_out": condition * _peak(call.v_out),
    }


def _grad_error_scale(call: SimpleNamespace) -> dict[str, Array]:
    projection = np.abs(call.out_grad * call.out).sum() * _peak(call.u_out) * _peak(call.v_out)
    inverse_sigma = _peak(call.out) / (_peak(call.weight) or 1.0)
    return {"weight_grad": _condition(call) * (np.abs(call.out_grad) + projection) * inverse_sigma}


def _vectors(height: int, width: int) -> dict[str, Any]:
    return {"u": normal(height), "v": normal(width)}


def _diagonal(rng: Any, dtype: Any) -> Array:
    return np.diag([2.0, 1.0])


_FIRST_AXIS = {"u": [1, 0], "v": [1, 0]}

# fmt: off
_CASES = [
    ordinary("matrix", weight=normal(16, 32), **_vectors(16, 32)),
    ordinary("conv", weight=normal(8, 4, 4, 4), **_vectors(8, 64), power_iters=3),
    ordinary("conv_transposed", weight=normal(4, 8, 2, 2), **_vectors(8, 16), dim=1),
    ordinary("no_iteration", weight=uniform(8, 16, low=0), u=uniform(8, low=0), v=uniform(16, low=0), power_iters=0),
    ordinary("column_vectors", weight=normal(4, 8), u=normal(4, 1), v=normal(8, 1), power_iters=2),
    ordinary("large_eps", weight=normal(4, 8), **_vectors(4, 8), eps=0.5),
    ragged("odd", weight=normal(37, 301), **_vectors(37, 301), power_iters=2),
    ragged("middle_axis", weight=normal(7, 19, 3, 3), **_vectors(19, 63), dim=1),
    ragged("last_axis", weight=normal(5, 7, 35), **_vectors(35, 35), dim=-1),
    ragged("one_row", weight=normal(1, 5), **_vectors(1, 5)),
    ragged("one_column", weight=normal(5, 1), **_vectors(5, 1)),
    hard("converged", weight=normal(6, 9, mean=1), **_vectors(6, 9), power_iters=30),
    hard("negative_sigma", weight=_diagonal, u=[-1, 0], v=[1, 0], power_iters=0),
    hard("norm_overflows", weight=toward_limit(_diagonal, 0.52), **_FIRST_AXIS),
    hard("norm_underflows", weight=toward_limit(_diagonal, -0.65), **_FIRST_AXIS, eps=0),
    hard("sigma_overflows", weight=toward_limit(uniform(9, 20, low=0.1, high=0.9), 1), **_vectors(9, 20)),
    hard("small", weight=normal(9, 20, std=1e-25), **_vectors(9, 20), eps=0).only(*WIDE_RANGE),
    hard("large_u", weight=normal(9, 20), u=toward_limit(normal(9), 0.7), v=normal(20)),
    hard("large_vectors", weight=full(2, 2, value=1e-30), u=[1e20, 0], v=[1e20, 1e19], power_iters=0).only(*WIDE_RANGE),
    hard("zero_weight", weight=full(3, 4, value=0), **_vectors(3, 4)),
    hard("zero_u", weight=normal(3, 4), u=full(3, value=0), v=normal(4), eps=0),
    hard("nan", weight=planted(normal(3, 4), (1, 2), np.nan), **_vectors(3, 4)),
    empty("no_rows", weight=normal(0, 3), **_vectors(0, 3)),
    empty("no_columns", weight=normal(2, 3, 0), **_vectors(3, 0), dim=1),
    invalid("rank1", "rank 2", weight=normal(3), **_vectors(3, 1)),
    invalid("dim_out_of_range", "dim names axis", weight=normal(3, 4), **_vectors(3, 4), dim=2),
    invalid("u_size", "u must have shape", weight=normal(3, 4), **_vectors(4, 4)),
    invalid("v_row", "v must have shape", weight=normal(3, 4), u=normal(3), v=normal(1, 4)),
    invalid("iterations_negative", "power_iters must be", weight=normal(3, 4), **_vectors(3, 4), power_iters=-1),
    invalid("eps_huge", "eps must be", weight=normal(3, 4), **_vectors(3, 4), eps=1e30),
    invalid("endless", "power_iters must be", weight=normal(3, 4), **_vectors(3, 4), power_iters=2**62),
    invalid("eps_negative", "eps must be", weight=normal(3, 4), **_vectors(3, 4), eps=-1e-3),
]

_GRAD_CASES = [
    hard("projection_underflows", weight=[[2e-16, 0], [0, 1e-16]], **_FIRST_AXIS, out_grad=[[0, 0], [0, 1e-30]], eps=0).only(*WIDE_RANGE),
    hard("sigma_underflows", weight=[[2e-36, 0], [0, 1e-36]], u=[1e-3, 0], v=[1, 0], out_grad=[[0, 0], [0, 1e-10]], power_iters=0).only(*WIDE_RANGE),
    hard("one_hot_cotangent", weight=_diagonal, **_FIRST_AXIS, out_grad=[[0, 0], [0, 1]]),
    invalid("out_grad_shape", "out_grad must have shape", weight=normal(3, 4), **_vectors(3, 4), out_grad=normal(4, 3)),
]
# fmt: on


def _fuzz(rng: Any) -> dict[str, Any]:
    shape = random_shape(rng, rng.integers(2, 5), 40_000)
    dim = int(rng.integers(len(shape)))
    vectors = _vectors(shape[dim], product(shape[:dim] + shape[dim + 1 :]))
    attrs = {"dim": dim, "power_iters": rng.integers(4), "eps": one_of(rng, 1e-12, 0, 0.1)}
    return {"weight": normal(*shape, std=one_of(rng, 1, 0.02)), **vectors, **attrs}


register_op(
    "spectral_norm",
    traits=Trait.PURE,
    doc="out = weight / sigma, where sigma = uᵀWv after power iteration from u and v.",
    inputs=[
        Input("weight", "W is this with dim first, flattened to [h, w].", aliases=["Weight"]),
        Input("u", "[h] or [h, 1].", aliases=["U"]),
        Input("v", "[w] or [w, 1].", aliases=["V"]),
    ],
    attrs=[
        AxisAttr("dim", "The axis that gives W's rows.", of="weight", default=0),
        IntAttr(
            "power_iters",
            "Rounds of v = Wᵀu, u = Wv, normalized.",
            default=1,
            minimum=0,
            maximum=10_000,
        ),
        FloatAttr("eps", "Added to each norm.", default=1e-12, minimum=0, maximum=1),
    ],
    outputs=[
        Output("out", "Like weight.", aliases=["Out"]),
        Output("u_out", "The iterated u, for the next step."),
        Output("v_out", "The iterated v, for the next step."),
    ],
    dtypes=FLOAT_DTYPES,
    infer_shape=infer_shape,
    cases=_CASES,
    fuzz=_fuzz,
    accuracy=Accuracy(_error_scale),
    gradient=Gradient(
        doc="Iterates, then holds u and v constant: "
        "weight_grad = (out_grad - sum(out_grad * out) * u vᵀ) / sigma.",
        of=["out"],
        wrt=["weight"],
        reads=["weight", "u", "v"],
        substitute={"u": "u_out", "v": "v_out"},
        override={"power_iters": 0},
        cases=_GRAD_CASES,
        accuracy=Accuracy(_grad_error_scale),
    ),
)
