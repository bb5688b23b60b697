"""What the norms share. layer_norm and rms_norm read x as rows: the axes from one onwards."""

from collections.abc import Callable
from typing import Any

from placeops.registry import (
    SAME_OR_WIDENED,
    Array,
    AxisAttr,
    FloatAttr,
    Input,
    Shape,
    Split,
    TensorMeta,
    product,
    require,
    shapes_agree,
)

from ..casekit import normal, one_of, random_shape

EPSILON = FloatAttr("epsilon", "Added under the root.", default=1e-5, minimum=0, maximum=1e38)
ATTRS = (
    EPSILON,
    AxisAttr("begin_norm_axis", "The first axis of a row.", of="x", default=1),
)


def require_epsilon(x: TensorMeta, epsilon: float) -> None:
    """A constant row is divided by sqrt(epsilon), whose inverse must stay well within float32."""
    require(
        not 0 < epsilon < 1e-60 or x.dtype == "float64",
        f"epsilon must be 0 or at least 1e-60 for {x.dtype}, got {epsilon}.",
    )


def per_column(name: str) -> Input:
    doc = "A row's shape, or flat."
    return Input(name, doc, optional=True, dtype=SAME_OR_WIDENED, aliases=[name.title()])


def require_per_column(x: TensorMeta, begin_norm_axis: int, **vectors: TensorMeta | None) -> None:
    row = x.shape[begin_norm_axis:]
    forms = [row] if len(row) == 1 else [row, (product(row),)]
    for name, vector in vectors.items():
        if vector is not None:
            require(
                any(shapes_agree(vector.shape, form) for form in forms),
                f"{name} must have shape {' or '.join(map(str, forms))} for x {x.shape} with "
                f"begin_norm_axis={begin_norm_axis}, got {vector.shape}.",
            )


def split_rows(*names: str) -> Callable[..., Split]:
    """The rule that cuts these tensors between rows, and leaves per-column ones whole."""
    return lambda *_, epsilon, begin_norm_axis: Split(dict.fromkeys(names, range(begin_norm_axis)))


def matrix_shape(x: Array, split: int) -> Shape:
    """[rows, columns] of an array or a TensorMeta, where a row is the axes from `split` on."""
    return product(x.shape[:split]), product(x.shape[split:])


def fuzz_rows(rng: Any, *vectors: str) -> dict[str, Any]:
    leading = random_shape(rng, rng.integers(1, 3), 60)
    row = random_shape(rng, rng.integers(1, 3), 1200)
    shapes = {name: one_of(rng, row, (product(row),)) for name in vectors if rng.random() < 0.7}
    return {
        "x": normal(*leading, *row, mean=one_of(rng, 0, 1, -100), std=one_of(rng, 1, 0.1, 30)),
        **{name: normal(*shape, mean=1) for name, shape in shapes.items()},
        "epsilon": one_of(rng, 1e-5, 1e-12, 1),
        "begin_norm_axis": len(leading),
    }
