"""From a nest to its launches: which axis the lanes take, and how the work is shared out."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from placeops.kernels.common import Axis, ceil_div, coalesce
from placeops.registry import DTYPES, as_dtype

from .calls import copy_nest, dense
from .dialects import Machine
from .formulas import COSTS
from .ir import PRODUCT, REDUCTIONS, Nest, View, without_complex
from .product import tile_rows
from .rows import state_bytes
from .table import Header, packed
from .template import Form

_STEPS_TO_CUT = 16
"""Another launch pays only if each thread of the first still has this many vectors."""
_SHORT_ROW, _MANY_ROWS = 64, 1024
_BAND, _CACHED_BYTES = 64, 2**20
"""A CPU reduces columns so many rows at a time, unless all of them fit its cache."""
_LARGE = 2**17
"""On a CPU, a reduction of so many elements is worth the compile of a form of its own."""
_FEW = 12, 4
"""The most terms in a row, and the most columns, for which lanes go along the other axis."""


class Launch(NamedTuple):
    form: Any
    """A Form, or the Routine of a hand-written kernel."""
    groups: int
    table: tuple[int, ...]
    buffers: tuple[int, ...]
    """The number of each of the kernel's buffers in its Plan."""


@dataclass
class Plan:
    """The launches of one call. Its buffers are the inputs, the outputs and then the scratch."""

    machine: Machine
    groups_for: Callable[[int], int]
    """How many groups are worth starting, to stream this many bytes."""
    arrays: int
    alignments: Sequence[int] = ()
    """Each array's in bytes, on a device whose vectors must be aligned."""
    launches: list[Launch] = field(default_factory=list)
    scratch: list[int] = field(default_factory=list)
    """The bytes of each."""

    def add(self, nest: Nest) -> "Plan":
        if all(size or axis in nest.reduced for axis, size in enumerate(nest.shape)):
            nest = without_complex(nest)
            if nest.loop.numbered([PRODUCT]):
                self._add_product(self._with_packed_factors(nest))
            else:
                self._add_rows(nest)
        return self

    def allocate(self, size: int) -> int:
        self.scratch.append(size)
        return self.arrays + len(self.scratch) - 1

    def share_out(self, items: int, work: int, sharers: int = 1) -> tuple[int, int]:
        """The groups for some items, and the items of each."""
        per_group = self.machine.threads // sharers
        if self.machine.threads == 1:
            per_group = ceil_div(items, self.groups_for(work))
        return ceil_div(items, per_group), per_group

    def _add_rows(self, nest: Nest) -> None:
        loop, (kept, reduced, is_across) = nest.loop, _separated(nest)
        last, reductions = max(loop.passes), len(loop.numbered(REDUCTIONS))
        if not reductions:  # a map, whose rows are its innermost axis
            if longer := self._with_longer_rows(nest, kept):
                self._add_rows(longer)
                return
            reduced, kept = kept[:1], kept[1:]
        width, part_axis = self._width(nest), int(is_across)  # neighbours in memory run in turn
        if reductions and self.machine.threads == 1 and math.prod(nest.shape) >= _LARGE:
            inner, outer = (kept, reduced) if is_across else (reduced, kept)
            # Lanes with gaps between them cost less than vectors that are mostly empty.
            if inner and outer and inner[0].size <= _FEW[is_across] and outer[0].size >= _SHORT_ROW:
                is_across = not is_across
            elif is_across and last == 1 and self.machine.specializes and kept[0].size >= 8 * width:
                width *= 4  # a walk down columns would wait for each cache line, if it took one
        reduced = reduced or [Axis(1, (1,) * len(nest.views))]
        form = self._form(nest, kept, reduced, is_across, width)
        item_axes, step_axes = ([_with_columns(x) for x in axes] for axes in (kept, reduced))
        lanes, own = (kept[0], item_axes) if is_across else (reduced[0], step_axes)
        own[0] = vectors = _tiled(lanes, form.width, (form.width, 0, 0))
        rows, steps = (math.prod(x.size for x in axes) for axes in (item_axes, step_axes))
        cost = sum(loop.itemsizes) + sum(COSTS.get(node.op, 1) for node in loop.nodes)
        work = rows * steps * form.width * cost
        sharers, parts = self._cut(form, rows, steps, work, vectors.size)
        part_steps = ceil_div(ceil_div(steps, parts), sharers) * sharers
        slots = parts = ceil_div(steps, part_steps) if steps else 1
        for k, (size, strides) in enumerate(item_axes):
            item_axes[k], slots = Axis(size, (*strides[:-1], slots)), slots * size
        partials, step_axes = None, step_axes if steps else step_axes[-1:]
        if is_cut := reductions and parts > 1:
            cells = reductions * slots * (form.width if is_across else 1)
            partials = self.allocate(cells * state_bytes(loop))
        terms = max(math.prod(nest.shape[axis] for axis in nest.reduced), 1)
        header = Header(
            lanes.size, steps, terms, 0, sharers.bit_length() - 1, parts, part_steps, slots
        )
        for first in range(last + 1) if is_cut else [0]:
            only_merges = is_cut and first == last and all(form.per_row[len(loop.inputs) :])
            count, axes = 1 if only_merges else parts, item_axes.copy()
            if only_merges:  # and so needs none of the arrays that the others sweep
                pairs = zip(nest.views, form.per_row, strict=True)
                nest = nest._replace(
                    views=tuple(x if own else x._replace(buffer=None) for x, own in pairs)
                )
            if count > 1 or not axes:
                axes.insert(part_axis, Axis(count, (*[0] * len(nest.views), 0, 1, 0)))
            header = header._replace(first_pass=first, last_pass=first if is_cut else last)
            self._launch(
                nest, form, header, lanes, (axes, step_axes), work * count // parts, partials
            )

    def _launch(
        self,
        nest: Nest,
        form: Form,
        header: Header,
        lanes: Axis,
        axes: Sequence[list[Axis]],
        work: int,
        partials: int | None = None,
    ) -> None:
        items = math.prod(axis.size for axis in axes[0])
        groups, per_group = self.share_out(items, work, 1 << header.log_sharers)
        starts = [view.offset for view in nest.views]
        table = packed(
            form.counter, header._replace(items=items, per_group=per_group), starts, lanes, *axes
        )
        spare: Any = nest.views[-1].buffer  # stands in for the buffers that are not used
        buffers = [spare if x is None else x for x in (*(v.buffer for v in nest.views), partials)]
        self.launches.append(Launch(form, groups, table, tuple(buffers)))

    def _width(self, nest: Nest) -> int:
        """It goes by the widest of the arrays that are not broadcast, which set the pace."""
        sizes, sized = nest.loop.itemsizes, [k for k, size in enumerate(nest.shape) if size > 1]
        pairs = zip(sizes, nest.views, strict=True) if self.machine.specializes else []
        whole = [size for size, view in pairs if size and all(view.strides[k] for k in sized)]
        return max(1, min(self.machine.vector_bytes // max(2, *(whole or sizes)), 16))

    def _form(
        self, nest: Nest, kept: list[Axis], reduced: list[Axis], is_across: bool, width: int
    ) -> Form:
        loop, machine, inputs = nest.loop, self.machine, len(nest.loop.inputs)
        lanes, *others = [*kept, *reduced] if is_across else [*reduced, *kept]
        per_row = tuple(not any(steps) for steps in zip(*(x.strides for x in reduced), strict=True))
        steps, is_nested = (
            tuple(x if x in (0, 1) else None for x in lanes.strides),
            len(reduced) > 1,
        )
        if not machine.specializes:
            steps, is_nested = (None,) * len(steps), any(loop.passes)
            if len(loop.nodes) <= 1:  # there is nothing to take out of the inner loop
                per_row = (False,) * inputs + tuple(x and is_nested for x in per_row[inputs:])
        while self.alignments and not self._is_aligned(nest, width, lanes, others):
            width = 4 if width > 4 else 1
        vectors = machine.vectors * (
            2 if max(loop.passes) > 1 or (self.alignments and width == 1) else 1
        )
        vectors = max(1, vectors >> (max(per_row[:inputs].count(False) - 1, 0) // 2).bit_length())
        form = Form(loop, width, steps, per_row, is_across, is_nested)
        if machine.threads == 1:
            return form
        is_whole = bool(self.alignments) and lanes.size % width == 0
        return form._replace(vectors=vectors, is_whole=is_whole, counter=_counter_of(nest))

    def _is_aligned(self, nest: Nest, width: int, lanes: Axis, others: Sequence[Axis]) -> bool:
        for k, (buffer, offset, _) in enumerate(nest.views):
            if lanes.strides[k] == 1 and buffer is not None and width > 1:
                needed = min(width * nest.loop.itemsizes[k], self.machine.vector_bytes)
                is_short = buffer < self.arrays and self.alignments[buffer] < needed
                if is_short or any(x % width for x in (offset, *(a.strides[k] for a in others))):
                    return False
        return True

    def _cut(self, form: Form, rows: int, steps: int, work: int, vectors: int) -> tuple[int, int]:
        """The threads that share a row, and the parts that it is cut in."""
        threads, groups, passes = self.machine.threads, self.groups_for(work), max(form.loop.passes)
        if threads == 1:
            if form.is_across and passes == 1 and vectors > 1 and work > _CACHED_BYTES:
                return 1, max(steps // _BAND, 1)
            parts = 1 if rows >= 4 * groups else groups // math.gcd(groups, rows)
            return 1, max(min(parts, steps // _STEPS_TO_CUT), 1)
        turn = ceil_div(steps, form.vectors)  # the threads that would take a row in one turn
        if not passes:
            sharers = _power_of_two(turn, threads)
            return sharers, ceil_div(turn, sharers)
        # Merging the threads' results takes time, so a row gets few threads if it is read once.
        line, to_fill, most = 32 // form.width, ceil_div(groups * threads, rows), threads
        wanted = max(line, to_fill, steps // _STEPS_TO_CUT)
        if form.is_across:
            columns = _power_of_two(vectors, min(32, threads))
            wanted, most = max(line // columns, to_fill), threads // columns
        elif passes > 1 or not all(form.per_row[len(form.loop.inputs) :]):
            wanted = threads
        sharers = _power_of_two(min(wanted, turn), most)
        spare = groups // ceil_div(rows * sharers, threads)
        return sharers, max(min(spare, steps // (sharers * _STEPS_TO_CUT)), 1)

    def _add_product(self, nest: Nest) -> None:
        (terms,), width, height = nest.reduced, self._width(nest), tile_rows(self.machine)
        a, b = nest.loop.numbered([PRODUCT])[0][1].operands
        kept, one = _separated(nest)[0], Axis(1, (0,) * len(nest.views))
        across = next((x for x in kept if x.strides[a] == 0 and x.strides[b] == 1), one)
        down = next((x for x in kept if x.strides[b] == 0), one)
        tiles = [_tiled(across, width, (width, 0, 0)), _tiled(down, height, (0, height, 0))]
        if self.machine.threads == 1:  # so that the columns stay in the cache
            tiles.reverse()
        tiles += [_with_columns(x) for x in kept if x is not across and x is not down]
        along = Axis(nest.shape[terms], tuple(view.strides[terms] for view in nest.views))
        lane_steps = tuple(1 if k == b else None for k in range(len(nest.views)))
        form, header = (
            Form(nest.loop, width, lane_steps),
            Header(across.size, along.size, rows=down.size),
        )
        axes = tiles, [_with_columns(down), _with_columns(along)]
        self._launch(nest, form, header, across, axes, math.prod(nest.shape) // 4)

    def _copied(self, nest: Nest, operand: int, order: Sequence[int], dtype: str) -> View:
        """A view of an input's copy in scratch, which has these axes in this order."""
        view, shape = nest.views[operand], tuple(nest.shape[k] for k in order)
        target = dense(self.allocate(math.prod(shape) * DTYPES[dtype].bits // 8), shape)
        source = view._replace(strides=tuple(view.strides[k] for k in order))
        given = as_dtype(nest.loop.inputs[operand])
        self.add(copy_nest(shape, source, given, target, as_dtype(dtype)))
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
        is_coalesced = self.machine.threads > 1 and length % self._width(nest) == 0
        if repeats < 4 or is_coalesced or any(strides[k] for k in apart):
            return None
        cut = Axis(count // repeats, tuple(x * repeats for x in strides)), Axis(repeats, strides)
        shape, columns = zip(*outer[::-1], *cut, axes[0], strict=True)
        pairs = zip(nest.views, zip(*columns, strict=True), strict=True)
        nest = Nest(nest.loop, shape, (), tuple(x._replace(strides=own) for x, own in pairs))
        views, last_two = list(nest.views), len(shape) - 2
        for k in apart:
            order = [x for x, stride in enumerate(views[k].strides) if stride or x >= last_two]
            views[k] = self._copied(nest, k, order, nest.loop.inputs[k])
        return nest._replace(views=tuple(views))

    def _with_packed_factors(self, nest: Nest) -> Nest:
        """Copies a factor that is narrower than its sums, or whose columns have gaps."""
        views, inputs, (terms,) = list(nest.views), list(nest.loop.inputs), nest.reduced
        products = nest.loop.numbered([PRODUCT])
        left, sums = nest.views[products[0][1].operands[0]], products[0][1].dtype
        for operand in dict.fromkeys(x for _, node in products for x in node.operands):
            strides = nest.views[operand].strides
            own = [k for k, size in enumerate(nest.shape) if strides[k] and size > 1 and k != terms]
            columns = [k for k in own if not left.strides[k]][-1:]
            if inputs[operand] != sums or any(strides[k] != 1 for k in columns):
                order = [*(k for k in own if k not in columns), terms, *columns]
                views[operand], inputs[operand] = self._copied(nest, operand, order, sums), sums
        return nest._replace(loop=replace(nest.loop, inputs=tuple(inputs)), views=tuple(views))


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


def _counter_of(nest: Nest) -> str:
    """int32 if it can, with a margin for the threads and vectors that lie past an end."""
    fits = math.prod(nest.shape) < 2**30
    for _, offset, strides in nest.views:
        span = sum(abs(x) * size for x, size in zip(strides, nest.shape, strict=True))
        fits &= abs(offset) + span < (2**30 if span else 2**31)
    return "int32" if fits else "int64"


def _with_columns(axis: Axis) -> Axis:
    return Axis(axis.size, (*axis.strides, 0, 0, 0))


def _tiled(axis: Axis, size: int, columns: Sequence[int]) -> Axis:
    return Axis(ceil_div(axis.size, size), (*(x * size for x in axis.strides), *columns))


def _power_of_two(at_least: int, at_most: int) -> int:
    return min(1 << max(at_least - 1, 0).bit_length(), at_most)
