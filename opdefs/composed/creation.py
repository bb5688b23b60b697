"""Ops with no input. They run on `place`, which by default is cpu."""

import math
from typing import Any

import numpy as np

from placeops.program import Tensor
from placeops.registry import (
    FLOAT_DTYPES,
    INT_DTYPES,
    DTypeAttr,
    FloatAttr,
    IntListAttr,
    Output,
    Shape,
    as_dtype,
    is_symbolic,
    register_composite,
    require,
    rounded,
)

from ..casekit import empty, hard, invalid, ordinary, ragged
from ..common.shorthand import define
from ..primitives.common import EVERY_DTYPE, EVERY_INTEGER, EXACT, NUMBERS, positions_in
from ..primitives.movement import require_representable


def _infer_full(*, shape: Shape, fill_value: float, dtype: str) -> Shape:
    require_representable("fill_value", fill_value, as_dtype(dtype))
    return shape


def _bounds(start: float, end: float | None) -> tuple[float, float]:
    return (0, start) if end is None else (start, end)


def _infer_arange(*, start: float, end: float | None, step: float, dtype: str) -> Shape:
    require(step, "step must not be 0.")
    start, end = _bounds(start, end)
    if is_symbolic([start, end]) and all(x % 1 == 0 for x in (start, end, step)):
        start, end, step = map(math.floor, (start, end, step))
        count = max(-((start - end) // step), 0)
    else:
        require(math.isfinite((end - start) / step), f"steps of {step} are too small to count.")
        count = max(0, math.ceil((end - start) / step))
    for name, value in {
        "start": start,
        "step": step,
        "end": start + step * max(count - 1, 0),
    }.items():
        require_representable(name, value, as_dtype(dtype))
    return (count,)


# fmt: off
NAMES = (
    define(
        "full",
        "A tensor filled with one value.",
        inputs=[],
        attrs=[IntListAttr("shape", "The result's shape.", minimum=0), FloatAttr("fill_value", "The value of every element.", finite=False), DTypeAttr("dtype", "The result's dtype.", choices=EVERY_DTYPE, default="float32")],
        outputs=[Output("out", "Of that shape and dtype.")],
        key="dtype",
        dtypes=EVERY_DTYPE,
        infer_shape=_infer_full,
        accuracy=EXACT,
        cases=[
            ordinary("ones", shape=(4, 8), fill_value=1),
            hard("infinity", shape=(), fill_value=-math.inf).only(*FLOAT_DTYPES),
            empty("no_elements", shape=(2, 0), fill_value=0),
            invalid("fraction", "cannot hold", shape=(2,), fill_value=0.5).only(*EVERY_INTEGER, "bool"),
        ],
    ),
    define(
        "arange",
        "start, start + step, ... before end. With no end, it counts from 0 to start.",
        inputs=[],
        attrs=[FloatAttr("start", "The first value.", default=0), FloatAttr("end", "The bound, which is left out.", default=None), FloatAttr("step", "Not 0; a negative one counts down.", default=1), DTypeAttr("dtype", "The result's dtype.", choices=NUMBERS, default="int64")],
        outputs=[Output("out", "A vector of ceil((end - start) / step) values, or of none.")],
        key="dtype",
        dtypes=NUMBERS,
        infer_shape=_infer_arange,
        accuracy=EXACT,
        cases=[
            ordinary("count", start=32),
            ragged("down", start=10, end=-9, step=-3),
            ragged("fractions", start=0.5, end=4, step=0.1).only(*FLOAT_DTYPES),
            empty("no_elements", start=3, end=1),
            invalid("zero_step", "must not be 0", end=3, step=0),
        ],
    ),
)
# fmt: on


@register_composite("placeops::full", widen=False)
def _full(ctx: Any, *, shape: Shape, fill_value: float, dtype: str) -> Tensor:
    like: Tensor = ctx.constant(np.zeros((), as_dtype(dtype)))
    return like.full(fill_value, shape)


@register_composite("placeops::arange", widen=False)
def arange_on_host(ctx: Any, *, start: float, end: float | None, step: float, dtype: str) -> Any:
    """cpu's kernel. As a composite, it makes a constant."""
    start, steps = _bounds(start, end)[0], positions_in(range(ctx.outputs.size))
    values = int(start) + int(step) * steps if dtype in INT_DTYPES else start + step * steps
    return rounded(values, as_dtype(dtype))
