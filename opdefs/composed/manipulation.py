"""Ops that rearrange values."""

from typing import Any

from placeops.program import Tensor
from placeops.registry import (
    UNKNOWN,
    AxisAttr,
    IntListAttr,
    Output,
    Shape,
    TensorMeta,
    is_integer,
    require,
)

from ..casekit import empty, invalid, normal, ordinary, ragged
from ..primitives.indexing import concat, cut
from ..primitives.kit import EVERY_DTYPE, EXACT, ORDERED, moving
from .kit import moved

_MOST_PARTS = 10_000


class _Sections(IntListAttr):
    allowed = f"a number of equal parts up to {_MOST_PARTS}, or a list of sizes"

    def convert(self, value: Any) -> Any:
        if is_integer(value):
            return int(value) if 0 < value <= _MOST_PARTS else None
        return super().convert(value) or None


def _sizes(length: int, sections: int | Shape) -> list[int]:
    if isinstance(sections, int):
        fits = length == UNKNOWN or length % sections == 0
        require(fits, f"an axis of {length} cannot be cut into {sections} equal parts.")
        return [length // sections] * sections
    rest = length - sum(size for size in sections if size != -1)
    fits = length == UNKNOWN or (rest >= 0 if -1 in sections else rest == 0)
    require(
        fits and sections.count(-1) < 2, f"num_or_sections {sections} do not add up to {length}."
    )
    return [rest if size == -1 and length != UNKNOWN else size for size in sections]


def _infer_split(x: TensorMeta, *, num_or_sections: int | Shape, axis: int) -> list[Shape]:
    sizes = _sizes(x.shape[axis], num_or_sections)
    return [(*x.shape[:axis], size, *x.shape[axis + 1 :]) for size in sizes]


def _split(ctx: Any, x: Tensor, *, num_or_sections: int | Shape, axis: int) -> list[Tensor]:
    return cut(x, axis, _sizes(x.shape[axis], num_or_sections))


# fmt: off
NAMES = (
    moved(
        "split",
        "x cut along an axis, as a tuple of copies.",
        _split,
        attrs=[_Sections("num_or_sections", "One size may be -1, for the rest.", minimum=-1), AxisAttr("axis", of="x", default=0)],
        outputs=[Output("out", variadic=True)],
        dtypes=ORDERED,
        infer_shape=_infer_split,
        accuracy=EXACT,
        gradient=moving(lambda out_grad, axis: concat(out_grad, axis)),
        cases=[
            ordinary("halves", x=normal(8, 32), num_or_sections=2),
            ragged("sizes", x=normal(3, 11, 5), num_or_sections=(2, -1, 0, 1), axis=1),
            ragged("one_part", x=normal(3, 5), num_or_sections=1, axis=-1),
            empty("no_elements", x=normal(0, 4), num_or_sections=2, axis=1),
            invalid("unequal", "equal parts", x=normal(5), num_or_sections=2),
            invalid("sum", "do not add up", x=normal(5), num_or_sections=(2, 2)),
        ],
    ),
    moved(
        "stop_gradient",
        "x, as a constant for derivatives. It may be a view.",
        lambda ctx, x: ctx.run_op("reshape", x, shape=x.shape),
        dtypes=EVERY_DTYPE,
        infer_shape=lambda x: x,
        returns_view=True,
        stop_gradient=True,
        accuracy=EXACT,
        cases=[ordinary("matrix", x=normal(4, 8))],
    ),
)
# fmt: on
