"""The check that lets int32 arithmetic stand in for int64."""

from typing import Any

from placeops.registry import (
    Array,
    Input,
    InvalidArgumentError,
    Shape,
    TensorMeta,
    fixed_dtype,
    register_composite,
    require_shape,
    to_numpy,
)

from ..casekit import empty, invalid, normal, ordinary
from ..common.shorthand import define
from ..primitives.common import EXACT


def _infer(x: TensorMeta, estimate: TensorMeta) -> Shape:
    require_shape("estimate", estimate, x.shape, "as x has")
    return x.shape


# fmt: off
NAMES = (
    define(
        "require_int32",
        "x, after a check that the arithmetic which gave it has not wrapped around. "
        "It waits for the device. Programs call it on a device that stores no int64.",
        inputs=[Input("x", "The result in int32."), Input("estimate", "The same arithmetic in floats.", dtype=fixed_dtype("float32", "float64"))],
        dtypes=["int32"],
        infer_shape=_infer,
        returns_view=True,
        accuracy=EXACT,
        cases=[
            ordinary("small", x=normal(4, 8), estimate=normal(4, 8)),
            empty("no_elements", x=normal(2, 0), estimate=normal(2, 0)),
            invalid("wrapped", "out of range", x=[0, -(2**31)], estimate=[0, 2**31]),
        ],
    ),
)
# fmt: on

_NEEDS = [("cast", "int32"), ("reshape", "int32")]
_NEEDS += [(op, "float32") for op in ("subtract", "abs", "reduce_max")]


@register_composite("placeops::require_int32", needs=[(f"placeops::{x}", y) for x, y in _NEEDS])
def _require_int32(ctx: Any, x: Array, estimate: Array) -> Array:
    def run(op: str, *inputs: Array, **attrs: Any) -> Array:
        return ctx.run_op(f"placeops::{op}", *inputs, **attrs)

    # A result that has wrapped is off by a multiple of 2^32, and the estimate by far less.
    gaps = run("abs", run("subtract", run("cast", x, dtype=estimate.dtype), estimate))
    if not to_numpy(run("reduce_max", gaps, axes=tuple(range(len(x.shape))))) < 2**30:
        raise InvalidArgumentError(
            "an int64 result is out of range for int32, which stands in on a device with no int64."
        )
    return run("reshape", x, shape=tuple(x.shape))
