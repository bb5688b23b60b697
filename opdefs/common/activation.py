"""What gelu and silu share: out = x F(x), where F is a distribution function with F(-x) = 1 - F(x)."""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from placeops.registry import (
    FLOAT_DTYPES,
    Accuracy,
    Array,
    Attr,
    Case,
    Gradient,
    Input,
    Output,
    Split,
    Trait,
    register_op,
)

from ..casekit import (
    empty,
    hard,
    invalid,
    normal,
    one_of,
    ordinary,
    planted,
    ragged,
    random_shape,
    toward_limit,
    uniform,
)

SATURATED = 800.0
"""Beyond this every F is 0 or 1 in every dtype. Clamping there keeps 0 * inf out of a formula."""


def _error_scale(call: SimpleNamespace) -> dict[str, Array]:
    # A sound kernel may form F as (1 + erf) / 2 or (1 + tanh) / 2, which is 0 by x = -40.
    return {"out": np.abs(call.out) + np.minimum(np.abs(call.x), 40)}


def _grad_error_scale(call: SimpleNamespace) -> dict[str, Array]:
    return {"x_grad": np.abs(call.out_grad) * (1 + np.minimum(np.abs(call.x), 8))}


ACCURACY = Accuracy(_error_scale, exact_specials=True)
GRAD_ACCURACY = Accuracy(_grad_error_scale)


def activation_cases(prefix: str = "", **attrs: Any) -> list[Case]:
    # fmt: off
    return [
        ordinary(f"{prefix}matrix", x=normal(4, 64, std=2), **attrs),
        ragged(f"{prefix}odd", x=normal(3, 7, 101, std=3), **attrs),
        ragged(f"{prefix}scalar", x=uniform(low=0.5), **attrs),
        hard(f"{prefix}sweep", x=lambda rng, dtype: np.linspace(-120, 120, 4801), **attrs),
        hard(f"{prefix}near_zero", x=normal(19, std=1e-4), **attrs),
        hard(f"{prefix}huge", x=toward_limit(uniform(19), 1), **attrs),
        hard(f"{prefix}special_values", x=[0, -0.0, math.inf, -math.inf, math.nan], **attrs),
        empty(f"{prefix}no_elements", x=normal(2, 0), **attrs),
    ]
    # fmt: on


def register_activation(
    name: str, doc: str, cases: list[Case], switches: Sequence[Attr] = ()
) -> None:
    def fuzz(rng: Any) -> dict[str, Any]:
        x = normal(*random_shape(rng, rng.integers(1, 4), 20_000), std=one_of(rng, 1, 0.01, 20))
        return {"x": x, **{switch.name: one_of(rng, False, True) for switch in switches}}

    register_op(
        name,
        doc=doc,
        traits=Trait.PURE | Trait.ELEMENTWISE,
        inputs=[Input("x", "Any shape.", aliases=["X"])],
        attrs=switches,
        outputs=[Output("out", "Like x; 0 at -inf.", aliases=["Out"])],
        dtypes=FLOAT_DTYPES,
        infer_shape=lambda x, **_: x.shape,
        split=lambda x, **_: Split({"x": range(x.ndim), "out": range(x.ndim)}),
        cases=[*cases, invalid("integers", "dtype int32", x=np.ones(2, np.int32))],
        fuzz=fuzz,
        accuracy=ACCURACY,
        gradient=Gradient(
            doc="x_grad = out_grad * (F(x) + x F'(x)), where out = x F(x).",
            of=["out"],
            wrt=["x"],
            reads=["x"],
            cases=[hard("nan_cotangent", x=normal(9), out_grad=planted(normal(9), 8, np.nan))],
            accuracy=GRAD_ACCURACY,
        ),
    )
