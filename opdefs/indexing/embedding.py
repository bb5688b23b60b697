"""embedding: look up rows of a table."""

import math
from typing import Any

import numpy as np

from placeops.registry import (
    FLOAT_DTYPES,
    STORAGE_DTYPES,
    Accuracy,
    Gradient,
    Input,
    Output,
    Shape,
    Split,
    TensorMeta,
    Trait,
    fixed_dtype,
    register_op,
    require,
)

from ..casekit import empty, hard, invalid, normal, ordinary, ragged, random_shape, random_size
from ..primitives.common import EVERY_FLOAT
from ..primitives.indexing import scatter_rule


def infer_shape(x: TensorMeta, weight: TensorMeta) -> Shape:
    require(weight.ndim == 2, f"weight must have rank 2, got shape {weight.shape}.")
    return (*x.shape, weight.shape[1])


def split(x: TensorMeta, weight: TensorMeta) -> Split:
    ids = range(x.ndim)
    return Split({"x": ids, "weight": [None, "width"], "out": [*ids, "width"]})


_CASES = [
    ordinary("tokens", x=[[7, 0, 2], [3, 3, 1]], weight=normal(8, 32)),
    ragged("int32_ids", x=np.array([4, 0, 1], np.int32), weight=normal(5, 19)),
    ragged("one_id", x=2, weight=normal(3, 5)),
    hard("nan_in_another_row", x=[0, 2], weight=[[1, 2], [math.nan, 3], [math.inf, 4]]).only(
        *EVERY_FLOAT
    ),
    hard("one_id_many_times", x=[1] * 1000, weight=normal(3, 2)),
    empty("no_ids", x=[], weight=normal(3, 2)),
    empty("no_columns", x=[1], weight=normal(3, 0)),
    invalid("id_too_large", "out of range", x=[0, 3], weight=normal(3, 2)),
    invalid("id_negative", "out of range", x=[-1], weight=normal(3, 2)),
    invalid("id_beyond_32_bits", "out of range", x=[2**32], weight=normal(3, 2)),
    invalid("float_ids", "x has dtype", x=np.zeros(2), weight=normal(3, 2)),
    invalid("weight_rank", "rank 2", x=[0], weight=normal(3)),
]


def _fuzz(rng: Any) -> dict[str, Any]:
    rows = 1 + random_size(rng, 100)
    ids = rng.integers(rows, size=random_shape(rng, rng.integers(1, 3), 100))
    return {"x": ids, "weight": normal(rows, random_size(rng, 100))}


register_op(
    "embedding",
    traits=Trait.PURE,
    doc="out = weight[x]. An id out of range is an error, so a device may wait.",
    inputs=[
        Input(
            "x",
            "Ids from 0, in any shape.",
            dtype=fixed_dtype("int64", "int32"),
            aliases=["Ids"],
            domain=lambda call: range(call.weight.shape[0]),
        ),
        Input("weight", "[ids, width].", aliases=["W"]),
    ],
    key="weight",
    outputs=[Output("out", "x's shape, then width.", aliases=["Out"])],
    dtypes=FLOAT_DTYPES + STORAGE_DTYPES,
    infer_shape=infer_shape,
    split=split,
    cases=_CASES,
    fuzz=_fuzz,
    accuracy=Accuracy(lambda call: {"out": 0.0}, exact_specials=True),
    gradient=Gradient(
        rule=lambda x, weight_shape, out_grad: scatter_rule(weight_shape, x, out_grad, 0),
        widen=False,
    ),
)
