"""A kernel's sizes and strides, as one array of int64: `plan` packs it, and a template reads it.

It is a `Header`, each column's first offset and its step from lane to lane, and then lists of axes.
A column is an operand, or a counter that the template needs and that moves as an operand does.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from placeops.kernels.common import Axis

from .code import Code, Value, bits_of, magic

COLUMNS = POSITION, PART, SLOT = -3, -2, -1
"""After the operands: the position along the axis of the lanes, the number of a row's part, and
where that part's partial results go."""
ROW = PART
"""A product has no parts, and counts its rows in that column."""
_DIVISOR = len(magic(1))


class Header(NamedTuple):
    """Integers when it is packed, and Values when it is read."""

    length: Any
    """That of the axis of the lanes."""
    steps: Any
    """The vectors in a row, or the terms of a product."""
    terms: Any = 0
    """Those of a mean."""
    rows: Any = 0
    """Those of a product."""
    log_sharers: Any = 0
    """log2 of the threads that share an item."""
    parts: Any = 1
    part_steps: Any = 0
    slots: Any = 0
    """The partial results of one reduction."""
    first_pass: Any = 0
    last_pass: Any = 0
    """The passes of this launch. The results of earlier ones are in the partials."""
    items: Any = 0
    """An item is a part of a row, or of a vector of rows, or a tile of a product."""
    per_group: Any = 0
    item_rank: Any = 0
    step_rank: Any = 0


def packed(
    counter: str,
    header: Header,
    starts: Sequence[int],
    lanes: Axis,
    items: Sequence[Axis],
    steps: Sequence[Axis],
) -> tuple[int, ...]:
    """Axes are innermost first. The outermost needs no division, and has a fixed place."""
    header, none = header._replace(item_rank=len(items) - 1, step_rank=len(steps) - 1), (0, 0, 0)
    words = [*header, *starts, *none, *lanes.strides, *none, *items[-1].strides, *steps[-1].strides]
    for size, strides in (*items[:-1], *steps[:-1]):
        words += *magic(size, bits_of(counter)), *strides
    return tuple(words)


def most_words(operands: int, rank: int) -> int:
    """The length of a table whose two lists have this many axes besides their outermost."""
    columns = operands + len(COLUMNS)
    return len(Header._fields) + 4 * columns + rank * (_DIVISOR + columns)


class Table:
    def __init__(self, code: Code, operands: int) -> None:
        self.code, self.columns = code, operands + len(COLUMNS)
        self._names = [*(f"x{k}" for k in range(operands)), "position", "part", "slot"]
        words = map(code.argument, itertools.count())
        self.header = Header(*(code.named(name, next(words)) for name in Header._fields))
        self.starts, self.lane_steps, self._item_strides, self.step_strides = (
            [code.named(f"{name}_{kind}", next(words)) for name in self._names]
            for kind in ("start", "step", "item_stride", "step_stride")
        )
        self._axes = code.constant(most_words(operands, 0), code.counter)

    def at_item(self, item: Value) -> list[Value]:
        """Each column's offset at an item's first step."""
        offsets = dict(enumerate(self.starts))
        walked = self._walk(item, offsets, self._axes, self.header.item_rank, self._item_strides)
        return list(walked.values())

    def at_step(self, step: Value, offsets: dict[int, Value]) -> dict[int, Value]:
        """Some columns' offsets, moved on by a number of steps along several axes."""
        first = self._axes + self.header.item_rank * (_DIVISOR + self.columns)
        return self._walk(step, offsets, first, self.header.step_rank, self.step_strides)

    def inner_step_strides(self) -> list[Value]:
        """Those of the steps' innermost axis, if they have two."""
        first = self._axes + self.header.item_rank * (_DIVISOR + self.columns) + _DIVISOR
        return [self.code.argument(first + k) for k in range(self.columns)]

    def _walk(
        self, index: Value, starts: dict[int, Value], first: Value, rank: Value, outer: list[Value]
    ) -> dict[int, Value]:
        code, pitch = self.code, _DIVISOR + self.columns
        rest, offsets = (
            code.holding(index, "rest"),
            {k: code.holding(starts[k], self._names[k]) for k in starts},
        )
        with code.loop(first, first + rank * pitch, pitch) as axis:
            divisor = [code.argument(axis + k) for k in range(_DIVISOR)]
            quotient, position = code.divmod(rest.get(), divisor)
            rest.set(quotient)
            for k, offset in offsets.items():
                stride = code.argument(axis + (_DIVISOR + k % self.columns))
                offset.set(offset.get() + position * stride)
        totals = {k: offset.get() + rest.get() * outer[k] for k, offset in offsets.items()}
        return {k: code.named(f"{self._names[k]}_at", total) for k, total in totals.items()}
