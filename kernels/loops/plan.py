"""From a nest to its launches: which axis the lanes take, and how the work is shared out."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from placeops.kernels.common import Axis, ceil_div, coalesce
from placeops.registry import DTYPES, as_dtype

from .calls import copy_nest, dense
from .code import Code
from .dialects import Machine
from .formulas import COSTS
from .ir import PRODUCT, REDUCTIONS, Loop, Nest, View, without_complex
from .product import Product, tile_rows
from .rows import SLOT_BYTES, SLOTS_PER_REDUCTION, Rows, last_pass, vectors_of
from .table import Header, packed
from .template import Form

_STEPS_TO_CUT = 16
"""Another launch pays only if each thread of the first still has this many vectors."""
_SHORT_ROW, _MANY_ROWS = 64, 1024
_CACHED_BYTES = 2**20
_STREAMS = 32
"""The rows that a CPU reads side by side, when it reduces columns."""


class Launch(NamedTuple):
    form: Any
    """A Form, or the Routine of a hand-written kernel."""
    groups: int
    table: tuple[int, ...]
    buffers: tuple[int, ...]
    """The number of each of the kernel's buffers in its Plan."""


def write_kernel(new_code: Callable[[int], Code], form: Form, machine: Machine) -> Any:
    """A Code of the right width, with the kernel in it."""
    code = new_code(form.width)
    (Product if form.is_product else Rows)(code, form, machine).write()
    return code


def power_of_two(at_least: int, at_most: int) -> int:
    return min(1 << max(at_least - 1, 0).bit_length(), at_most)


class Plan:
    """The launches of one call. Its buffers are the inputs, the outputs and then the scratch."""

    def __init__(
        self,
        machine: Machine,
        groups_for: Callable[[int], int],
        arrays: int,
        alignments: Sequence[int] = (),
    ) -> None:
        """`groups_for(bytes)` says how many groups are worth starting to stream so much memory.

        A device that needs aligned vectors gives each array's alignment in bytes.
        """
        self.alignments = alignments
        self.machine, self.groups_for, self.arrays = machine, groups_for, arrays
        self.launches: list[Launch] = []
        self.scratch: list[int] = []
        """The bytes of each."""

    def allocate(self, size: int) -> int:
        self.scratch.append(size)
        return self.arrays + len(self.scratch) - 1

    def add(self, nest: Nest) -> "Plan":
        if all(size or axis in nest.reduced for axis, size in enumerate(nest.shape)):
            nest = without_complex(nest)
            if nest.loop.numbered([PRODUCT]):
                self._add_product(self._with_packed_factors(nest))
            else:
                self._add_rows(nest)
        return self

    def share_out(self, items: int, work: int, sharers: int = 1) -> tuple[int, int]:
        """The groups for some items, and the items of each."""
        per_group = self.machine.threads // sharers
        if self.machine.threads == 1:
            per_group = ceil_div(items, self.groups_for(work))
        return ceil_div(items, per_group), per_group

    def _width(self, nest: Nest) -> int:
        """It goes by the widest of the arrays that are not broadcast, which set the pace."""
        sized = [k for k, size in enumerate(nest.shape) if size > 1]
        pairs = zip(nest.loop.itemsizes, nest.views, strict=True)
        whole = [
            size
            for size, x in pairs
            if size and (not self.machine.specializes or all(x.strides[k] for k in sized))
        ]
        return max(1, min(self.machine.vector_bytes // max(2, *(whole or nest.loop.itemsizes)), 16))

    def _add_rows(self, nest: Nest) -> None:
        loop, machine, width = nest.loop, self.machine, self._width(nest)
        kept, reduced, is_across = _separated(nest)
        if not loop.numbered(REDUCTIONS):  # a map, whose rows are its innermost axis
            if longer := self._with_longer_rows(nest, kept):
                return self._add_rows(longer)
            reduced, kept, is_across = kept[:1], kept[1:], False
        ones = Axis(1, (1,) * len(nest.views))
        reduced = reduced or [ones]
        lanes, *others = kept if is_across else reduced
        vectors = Axis(
            ceil_div(lanes.size, width), (*(x * width for x in lanes.strides), width, 0, 0)
        )
        kept, reduced = (others, reduced) if is_across else (kept, others)
        form = self._form(loop, width, lanes, [*reduced, *[lanes] * (not is_across)], is_across)
        if machine.threads > 1:
            form = form._replace(
                index=_index_of(nest), is_aligned=self._is_aligned(nest, lanes, kept + reduced)
            )
        item_axes = [vectors] * is_across + [_with_columns(axis) for axis in kept]
        step_axes = [vectors] * (not is_across) + [_with_columns(axis) for axis in reduced]
        rows, steps = (math.prod(x.size for x in axes) for axes in (item_axes, step_axes))
        work = rows * steps * width * _cost(loop)
        sharers, parts = self._cut(form, rows, steps, work, vectors.size)
        part_steps = ceil_div(ceil_div(steps, parts), sharers) * sharers
        parts = ceil_div(steps, part_steps) if steps else 1
        slot = parts
        for k, (size, strides) in enumerate(item_axes):
            item_axes[k], slot = Axis(size, (*strides[:-1], slot)), slot * size

        last, reductions = last_pass(loop), len(loop.numbered(REDUCTIONS))
        buffers = [nest.views[-1].buffer if x.buffer is None else x.buffer for x in nest.views]
        buffers.append(buffers[-1])
        if is_cut := reductions and parts > 1:
            cells = reductions * SLOTS_PER_REDUCTION * slot * (width if is_across else 1)
            buffers[-1] = self.allocate(cells * SLOT_BYTES)
        step_axes = step_axes if steps else step_axes[-1:]
        for first in range(last + 1) if is_cut else [0]:
            # The last launch may only have the partials to merge.
            own = 1 if is_cut and first == last and all(form.per_row[len(loop.inputs) :]) else parts
            axes, part = item_axes.copy(), Axis(own, (*[0] * len(nest.views), 0, 1, 0))
            if own > 1 or not axes:
                axes.insert(int(is_across), part)
            groups, per_group = self.share_out(rows * own, work * own // parts, sharers)
            header = Header(
                items=rows * own,
                per_group=per_group,
                log_sharers=sharers.bit_length() - 1,
                length=lanes.size,
                steps=steps,
                part_steps=part_steps,
                parts=parts,
                count=max(math.prod(nest.shape[axis] for axis in nest.reduced), 1),
                first_pass=first,
                last_pass=first if is_cut else last,
                slots=slot,
                item_rank=len(axes) - 1,
                step_rank=len(step_axes) - 1,
            )
            table = packed(form.index, header, *_starts(nest, lanes), axes, step_axes)
            self.launches.append(Launch(form, groups, table, tuple(buffers)))

    def _form(
        self, loop: Loop, width: int, lanes: Axis, row: Sequence[Axis], is_across: bool
    ) -> Form:
        per_row = tuple(not any(steps) for steps in zip(*(x.strides for x in row), strict=True))
        if self.machine.specializes:
            steps = tuple(x if x in (0, 1) else None for x in lanes.strides)
            return Form(loop, width, steps, per_row, is_across, len(row) > 1)
        has_reductions, count = bool(loop.numbered(REDUCTIONS)), len(loop.inputs)
        if len(loop.nodes) <= 1:  # there is nothing to take out of the inner loop
            per_row = (False,) * count + tuple(x and has_reductions for x in per_row[count:])
        return Form(loop, width, (None,) * len(per_row), per_row, is_across, has_reductions)

    def _is_aligned(self, nest: Nest, lanes: Axis, others: Sequence[Axis]) -> bool:
        loop, width = nest.loop, self._width(nest)
        starts = [lanes.size]
        for k, (buffer, offset, _) in enumerate(nest.views):
            if lanes.strides[k] == 1 and buffer is not None:
                starts += offset, *(axis.strides[k] for axis in others)
                if buffer < len(self.alignments):  # scratch is always aligned
                    needed = min(width * loop.itemsizes[k], self.machine.vector_bytes)
                    starts.append(self.alignments[buffer] < needed)
        return bool(self.alignments) and all(x % width == 0 for x in starts)

    def _cut(self, form: Form, rows: int, steps: int, work: int, vectors: int) -> tuple[int, int]:
        """The threads that share a row, and the parts that it is cut in."""
        threads, groups, passes = self.machine.threads, self.groups_for(work), last_pass(form.loop)
        if threads == 1:
            is_even = rows % groups == 0 or rows >= 4 * groups
            parts = 1 if is_even else groups // math.gcd(groups, rows)
            if form.is_across and passes == 1 and vectors > 1 and work > _CACHED_BYTES:
                return 1, max(steps // _STREAMS, 1)
            return 1, max(min(parts, steps // _STEPS_TO_CUT), 1)
        at_once, most = vectors_of(form, self.machine), threads
        if not passes:
            sharers = power_of_two(ceil_div(steps, at_once), threads)
            return sharers, ceil_div(steps, sharers * at_once)
        # Merging the threads' results takes time, so a row gets few threads if it is read once.
        wanted = max(8, ceil_div(groups * threads, rows), steps // _STEPS_TO_CUT)
        if form.is_across:
            columns = power_of_two(vectors, min(32, threads))
            wanted, most = max(8 // columns, ceil_div(groups * threads, rows)), threads // columns
        elif passes > 1 or not all(form.per_row[len(form.loop.inputs) :]):
            wanted = threads
        sharers = power_of_two(min(wanted, ceil_div(steps, at_once)), most)
        spare = groups // ceil_div(rows * sharers, threads)
        return sharers, max(min(spare, steps // (sharers * _STEPS_TO_CUT)), 1)

    def _add_product(self, nest: Nest) -> None:
        (terms,) = nest.reduced
        loop, machine, width = nest.loop, self.machine, self._width(nest)
        (a, b), height = loop.numbered([PRODUCT])[0][1].operands, tile_rows(machine)
        kept, one = _separated(nest)[0], Axis(1, (0,) * len(nest.views))
        across = next((x for x in kept if x.strides[a] == 0 and x.strides[b] == 1), one)
        down = next((x for x in kept if x.strides[b] == 0), one)
        tiles = [
            Axis(ceil_div(across.size, width), (*(x * width for x in across.strides), width, 0, 0)),
            Axis(ceil_div(down.size, height), (*(x * height for x in down.strides), 0, height, 0)),
        ]
        if machine.threads == 1:  # so that the columns stay in the cache
            tiles.reverse()
        tiles += [_with_columns(x) for x in kept if x is not across and x is not down]
        items, steps = math.prod(x.size for x in tiles), nest.shape[terms]
        groups, per_group = self.share_out(items, items * (steps + 8) * width)
        header = Header(
            items, per_group, 0, across.size, steps, 0, 1, down.size, 0, 0, 0, len(tiles) - 1, 1
        )
        along = Axis(steps, tuple(view.strides[terms] for view in nest.views))
        table = packed(
            "int64", header, *_starts(nest, across), tiles, list(map(_with_columns, (down, along)))
        )
        lane_steps = tuple(1 if k == b else None for k in range(len(nest.views)))
        form = Form(loop, width, lane_steps, (False,) * len(nest.views))
        buffers = [nest.views[-1].buffer if x.buffer is None else x.buffer for x in nest.views]
        self.launches.append(Launch(form, groups, table, (*buffers, buffers[-1])))

    def _copied(self, nest: Nest, operand: int, order: Sequence[int], dtype: str) -> View:
        """A view of an input's copy in scratch, which has these axes in this order."""
        view, shape = nest.views[operand], tuple(nest.shape[k] for k in order)
        target = dense(self.allocate(math.prod(shape) * DTYPES[dtype].bits // 8), shape)
        source = view._replace(strides=tuple(view.strides[k] for k in order))
        self.add(
            copy_nest(shape, source, as_dtype(nest.loop.inputs[operand]), target, as_dtype(dtype))
        )
        steps = dict(zip(order, target.strides, strict=True))
        return target._replace(strides=tuple(steps.get(k, 0) for k in range(len(nest.shape))))

    def _with_longer_rows(self, nest: Nest, axes: list[Axis]) -> Nest | None:
        """A map that takes many short rows as one, if only operands such as a bias keep them apart.

        Those are copied, with their row repeated.
        """
        if len(axes) < 2 or axes[0].size >= _SHORT_ROW or axes[1].size < _MANY_ROWS:
            return None
        (length, steps), (count, strides), *outer = axes
        apart = [k for k, step in enumerate(steps) if strides[k] != step * length]
        repeats = max(n for n in range(1, _MANY_ROWS // 8) if count % n == 0)
        if repeats < 4 or any(strides[k] or nest.views[k].buffer is None for k in apart):
            return None
        cut = Axis(count // repeats, tuple(x * repeats for x in strides)), Axis(repeats, strides)
        shape, columns = zip(*[*outer[::-1], *cut, axes[0]], strict=True)
        views = [
            x._replace(strides=own)
            for x, own in zip(nest.views, zip(*columns, strict=True), strict=True)
        ]
        nest = Nest(nest.loop, shape, (), tuple(views))
        for k in apart:
            order = [
                x for x, stride in enumerate(views[k].strides) if stride or x >= len(shape) - 2
            ]
            views[k] = self._copied(nest, k, order, nest.loop.inputs[k])
        return nest._replace(views=tuple(views))

    def _with_packed_factors(self, nest: Nest) -> Nest:
        """Copies an operand that is narrower than its sums, or whose columns have gaps."""
        loop, views = nest.loop, list(nest.views)
        inputs, (terms,) = list(loop.inputs), nest.reduced
        products = loop.numbered([PRODUCT])
        sides = {
            x: (side, node.operands[0])
            for _, node in products
            for side, x in enumerate(node.operands)
        }
        for operand, (is_right, left) in sides.items():
            view, dtype, sums = (
                nest.views[operand],
                inputs[operand],
                DTYPES[inputs[operand]].accumulator,
            )
            own = [
                k
                for k, size in enumerate(nest.shape)
                if view.strides[k] and size > 1 and k != terms
            ]
            columns = [k for k in own if not nest.views[left].strides[k]][-1:]
            if dtype != sums or any(view.strides[k] != 1 for k in columns):
                order = [*(k for k in own if k not in columns), terms, *columns]
                views[operand], inputs[operand] = self._copied(nest, operand, order, sums), sums
        return nest._replace(loop=replace(loop, inputs=tuple(inputs)), views=tuple(views))


def _separated(nest: Nest) -> tuple[list[Axis], list[Axis], bool]:
    """The kept axes and the reduced ones, innermost first, and whether the innermost is kept.

    They go by the order in memory of the first array that is not broadcast: an output if any is.
    """
    count, sized = len(nest.loop.inputs), [k for k, size in enumerate(nest.shape) if size != 1]
    arrays = (x for x in (*nest.views[count:], *nest.views[:count]) if x.buffer is not None)
    if leader := next((x for x in arrays if all(x.strides[k] for k in sized)), None):
        sized.sort(key=lambda k: -abs(leader.strides[k]))

    def merged(axes: list[int]) -> list[Axis]:
        strides = ([view.strides[k] for k in axes] for view in nest.views)
        return coalesce(tuple(nest.shape[k] for k in axes), *strides) if axes else []

    kept, reduced = ([k for k in sized if (k in nest.reduced) == x] for x in (False, True))
    return merged(kept), merged(reduced), bool(kept and reduced) and sized[-1] == kept[-1]


def _index_of(nest: Nest) -> str:
    """It leaves a margin for the threads and vectors that lie past an end."""
    spans = (
        sum(abs(x) * (n - 1) for x, n in zip(v.strides, nest.shape, strict=True))
        for v in nest.views
    )
    ends = [
        math.prod(nest.shape),
        *(x and x + abs(v.offset) for x, v in zip(spans, nest.views, strict=True)),
    ]
    fits = max(ends) < 2**30 and all(-(2**31) <= view.offset < 2**31 for view in nest.views)
    return "int32" if fits else "int64"


def _with_columns(axis: Axis) -> Axis:
    return Axis(axis.size, (*axis.strides, 0, 0, 0))


def _starts(nest: Nest, lanes: Axis) -> tuple[list[int], list[int]]:
    """Each column's first offset, and its step from lane to lane."""
    return [*(view.offset for view in nest.views), 0, 0, 0], [*lanes.strides, 0, 0, 0]


def _cost(loop: Loop) -> int:
    """Of one point of a nest, in bytes streamed."""
    return sum(loop.itemsizes) + sum(COSTS.get(x.op, 1) for x in loop.nodes)
