"""rms_norm: divide each row by its root mean square."""

from types import SimpleNamespace

import numpy as np

from placeops.registry import (
    FLOAT_DTYPES,
    HALF_DTYPES,
    WIDENED,
    Accuracy,
    Array,
    Gradient,
    Input,
    Output,
    Shape,
    TensorMeta,
    Trait,
    register_op,
)

from ..casekit import (
    empty,
    full,
    hard,
    invalid,
    normal,
    ordinary,
    planted,
    ragged,
    sum_error_scale,
    sum_growth,
    toward_limit,
)
from ..common.rows import (
    ATTRS,
    fuzz_rows,
    matrix_shape,
    per_column,
    require_epsilon,
    require_per_column,
    split_rows,
)


def infer_shape(
    x: TensorMeta, scale: TensorMeta | None, *, epsilon: float, begin_norm_axis: int
) -> tuple[Shape, Shape]:
    require_epsilon(x, epsilon)
    require_per_column(x, begin_norm_axis, scale=scale)
    return x.shape, x.shape[:begin_norm_axis]


def _growth(call: SimpleNamespace) -> Array:
    xn = call.x.reshape(matrix_shape(call.x, call.begin_norm_axis)) * call.inv_rms.reshape(-1, 1)
    return 1 + sum_growth(xn * xn, 1)


def _error_scale(call: SimpleNamespace) -> dict[str, Array]:
    growth, y = _growth(call), call.y.reshape(matrix_shape(call.x, call.begin_norm_axis))
    return {
        "y": (growth * np.abs(y)).reshape(call.y.shape),
        "inv_rms": growth.reshape(call.inv_rms.shape) * call.inv_rms,
    }


def _grad_error_scale(call: SimpleNamespace) -> dict[str, Array]:
    shape, inv_rms = matrix_shape(call.x, call.begin_norm_axis), call.inv_rms.reshape(-1, 1)
    xn, y_grad = call.x.reshape(shape) * inv_rms, call.y_grad.reshape(shape)
    g = np.abs(y_grad if call.scale is None else y_grad * call.scale.ravel())
    slope = _growth(call) * (g * np.abs(xn)).sum(1, keepdims=True) / max(shape[1], 1)
    scales = {"x_grad": (inv_rms * (g + np.abs(xn) * slope)).reshape(call.x.shape)}
    if call.scale is not None:
        scales["scale_grad"] = sum_error_scale(y_grad * xn, 0).reshape(call.scale.shape)
    return scales


# fmt: off
_CASES = [
    ordinary("rows", x=normal(8, 64), scale=normal(64, mean=1)),
    ordinary("tokens", x=normal(2, 4, 32, mean=2), scale=normal(32), begin_norm_axis=-1),
    ordinary("large_epsilon", x=normal(4, 2, 8, std=0.5), scale=normal(16), epsilon=0.5),
    ordinary("float32_scale", x=normal(4, 8), scale=np.linspace(-2, 2, 8, dtype=np.float32)).only(*HALF_DTYPES),
    ragged("shaped_scale", x=normal(3, 2, 5, 7), scale=normal(5, 7), begin_norm_axis=2),
    ragged("whole_tensor", x=normal(3, 7), scale=normal(3, 7), begin_norm_axis=0),
    ragged("many_short_rows", x=normal(531, 5), scale=normal(5)),
    ragged("long", x=normal(2, 4099), scale=normal(4099)),
    hard("one_column", x=normal(3, 1), scale=normal(1)),
    hard("constant", x=full(2, 1089, value=0.1), scale=normal(1089)),
    hard("zeros", x=full(2, 25, value=0), scale=normal(25), epsilon=1e-12),
    hard("epsilon_below_float32", x=full(2, 3, value=0), epsilon=1e-50),
    hard("near_epsilon", x=normal(4, 72, std=3e-3), scale=normal(72)),
    hard("far_below_epsilon", x=toward_limit(normal(4, 24), -0.6), scale=normal(24)),
    hard("squares_overflow", x=toward_limit(normal(4, 24), 0.7), scale=normal(24)),
    hard("squares_underflow", x=toward_limit(normal(4, 24), -0.6), scale=normal(24), epsilon=0),
    hard("zero_scale", x=normal(3, 4), scale=[0, 1, 1, 1]),
    hard("not_finite", x=planted(planted(normal(4, 21), (1, 20), np.nan), (2, 0), np.inf), scale=normal(21)),
    empty("no_rows", x=normal(0, 4), scale=normal(4)),
    empty("no_columns", x=normal(2, 3, 0), scale=normal(0), epsilon=0.25),
    invalid("vector", "names axis 1", x=normal(4)),
    invalid("epsilon_beyond_float32", "epsilon must be", x=normal(2, 4), epsilon=1e39),
    invalid("epsilon_far_below_float32", "at least 1e-60", x=normal(2, 4), epsilon=1e-80).only("float16", "float32"),
    invalid("scale_for_last_axis", "scale must have shape", x=normal(2, 3, 4), scale=normal(4)),
]

_GRAD_CASES = [
    hard("cotangent_with_offset", x=normal(300, 48, mean=5), scale=normal(48), y_grad=normal(300, 48, mean=5)),
    hard("nan_cotangent", x=normal(3, 9), scale=normal(9), y_grad=planted(normal(3, 9), (0, 8), np.nan)),
    invalid("inv_rms_shape", "inv_rms must have shape", x=normal(2, 4), inv_rms=normal(2, 1)),
]
# fmt: on

register_op(
    "rms_norm",
    traits=Trait.PURE,
    doc="y = x * inv_rms * scale, where inv_rms = 1 / sqrt(mean(x²) + epsilon) over each row.",
    inputs=[Input("x", "Rank 1 or more.", aliases=["X"]), per_column("scale")],
    attrs=ATTRS,
    outputs=[
        Output("y", "Like x.", aliases=["Y"]),
        Output("inv_rms", "x.shape[:begin_norm_axis].", dtype=WIDENED, aliases=["invvar"]),
    ],
    dtypes=FLOAT_DTYPES,
    infer_shape=infer_shape,
    split=split_rows("x", "y", "inv_rms"),
    cases=_CASES,
    fuzz=lambda rng: fuzz_rows(rng, "scale"),
    accuracy=Accuracy(_error_scale),
    gradient=Gradient(
        doc="With xn = x * inv_rms and g = y_grad * scale: "
        "x_grad = (g - xn * mean(g * xn)) * inv_rms.",
        of=["y"],
        wrt=["x", "scale"],
        reads=["x", "scale", "inv_rms"],
        cases=_GRAD_CASES,
        accuracy=Accuracy(_grad_error_scale),
    ),
)
