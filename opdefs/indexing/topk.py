"""topk: the largest or smallest elements along an axis, in order."""

from placeops.registry import BoolAttr, IntAttr

from ..casekit import empty, hard, invalid, normal, ragged
from ..common.shorthand import define
from ..composed.sorting import AXIS, DTYPE, SORTING, TIES

define(
    "topk",
    "The k largest or smallest elements along an axis, in that order. Equal ones keep their order, "
    "and NaN counts as the largest.",
    like=SORTING,
    attrs=[
        IntAttr("k", "How many.", minimum=0, default=1),
        AXIS,
        BoolAttr("largest", "Take the largest, and not the smallest.", default=True),
        BoolAttr("sorted", "The result is sorted in either case.", default=True),
        DTYPE,
    ],
    cases=[
        ragged("rows", x=normal(2, 11), k=2),
        hard("ties", x=TIES, k=3, axis=0, largest=False).only("float32"),
        empty("no_rows", x=normal(0, 3), k=2),
        invalid("too_many", "has only 3", x=normal(3), k=4),
    ],
)
