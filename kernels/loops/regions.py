"""Several calls of a Program as one nest, if one walk over a shape can compute them all.

Each value gets a layout: the nest's axes, in the order in which they make up its elements. A
reshape keeps the layout, a transpose reorders it, and an elementwise op says that its operands'
axes are the same. An axis is split where a reshape asks for that. Sizes may be symbolic.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from placeops.opdefs.primitives.indexing import slices_of
from placeops.program import Instruction, Program
from placeops.registry import (
    COMPLEX_DTYPES,
    Shape,
    always_equal,
    is_symbolic,
    size_hint,
    slice_span,
)

from .calls import PRODUCTS, as_argument, name_of, product_nodes
from .formulas import COSTS
from .ir import INDEX, PRODUCT, REDUCTIONS, Loop, Nest, Node, View

MOST_OPERANDS, MOST_AXES, MOST_REDUCTIONS = 24, 8, 6
_MOST_REPEATED_COST = 32
"""Computing values again in a later pass must not cost more than storing and loading them."""
_LONG_ROW = 32


class NotOneLoopError(Exception):
    """These calls cannot be one loop, or would be slower as one."""


def _need(condition: object) -> None:
    if not condition:
        raise NotOneLoopError


class _Axis:
    def __init__(self, size: int) -> None:
        self.size, self.parts = size, list[_Axis]()
        """What it has turned out to be: another axis, or two. The outer comes first."""


Layout: TypeAlias = list[_Axis]


def _resolved(layout: Iterable[_Axis]) -> Layout:
    return [x for axis in layout for x in (_resolved(axis.parts) if axis.parts else [axis])]


def _new_axes(size: int) -> Layout:
    _need(size_hint(size) > 1 or always_equal(size, 1))  # a symbol that is 1 may be a broadcast
    return [] if always_equal(size, 1) else [_Axis(size)]


def _take(layout: Layout, size: int) -> Layout:
    """Removes from a layout the outer axes that make up this size, and returns them."""
    taken = []
    while not always_equal(size, 1):
        layout[:] = _resolved(layout)
        _need(layout)
        axis = layout[0]
        small, large = sorted((axis.size, size), key=size_hint)
        _need(always_equal(large // small * small, large))
        if always_equal(small, axis.size):
            taken.append(layout.pop(0))
            size //= small
        else:
            axis.parts = [_Axis(small), _Axis(large // small)]
    return taken


def _unify(a: Layout, b: Layout) -> None:
    """Makes two layouts the same. A guard or an InferShape has shown their sizes to be equal."""
    while (a := _resolved(a)) and (b := _resolved(b)):
        if len(a) > 1 or len(b) > 1:
            a, b = sorted((a, b), key=lambda x: size_hint(x[0].size))
        (axis, *a), same = a, [b.pop()] if len(a) == len(b) == 1 else _take(b, a[0].size)
        if same != [axis]:
            _need(axis not in same and not axis.parts)
            axis.parts = same
    _need(not a and not b)


class _Load(NamedTuple):
    value: int | None
    """None for an INDEX."""
    offset: int
    runs: list[tuple[Layout, int]]
    """Each run of axes, with the stride of its innermost."""
    dtype: str


class _Region:
    def __init__(self, program: Program, bases: Mapping[int, int]) -> None:
        """`bases` has the value that each result of a reshape is a view of."""
        self.metas, self.bases = program.metas, bases
        self.members: dict[int, tuple[int, Layout]] = {}
        """Each value that is computed here: its entry, and its layout."""
        self.entries: list[Node | _Load] = []
        self.spaces: list[tuple[Layout, Layout]] = []
        """Each reduction's or product's whole layout, and the part of it that is reduced."""

    def _enter(self, entry: Node | _Load) -> int:
        self.entries.append(entry)
        return len(self.entries) - 1

    def _load(self, value: int, spans: Sequence[tuple[int, int, int]]) -> tuple[int, list[Layout]]:
        """Of a start, a count and a step along each of its dimensions."""
        shape, offset, runs = self.metas[value].shape, 0, []
        for k, (start, count, step) in enumerate(spans):
            stride = math.prod(shape[k + 1 :])
            offset += start * stride
            runs.append((_new_axes(count), step * stride))
        load = _Load(self.bases.get(value, value), offset, runs, name_of(self.metas[value].dtype))
        return self._enter(load), [axes for axes, _ in runs]

    def _read(self, value: int) -> tuple[int, list[Layout]]:
        """A value's entry, and the axes of each of its dimensions."""
        shape = self.metas[value].shape
        if (base := self.bases.get(value, value)) not in self.members:
            return self._load(value, [(0, size, 1) for size in shape])
        entry, layout = self.members[base]
        layout = layout.copy()
        dimensions = [_take(layout, size) for size in shape]
        _need(not layout)
        return entry, dimensions

    def _broadcast(self, operands: Iterable[list[Layout]], shape: Shape) -> list[Layout]:
        result: list[Layout] = [[] for _ in shape]
        for dimensions in operands:
            for k, axes in enumerate(dimensions, len(shape) - len(dimensions)):
                if axes and result[k]:
                    _unify(axes, result[k])
                result[k] = result[k] or axes
        return [axes or _new_axes(size) for axes, size in zip(result, shape, strict=True)]

    def add(self, call: Instruction) -> None:
        op, attrs, inputs, out = call.op.name, call.attrs, list(call.reads()), call.outputs[0]
        assert out is not None
        meta, dtype = self.metas[out], name_of(self.metas[out].dtype)
        if op == "full_like":
            _need(not is_symbolic(attrs["value"]))
            bits = self._enter(_Load(None, as_argument(attrs["value"], meta.dtype), [], INDEX))
            entry, dimensions = (
                self._enter(Node("from_bits", (bits,), dtype)),
                self._broadcast([], meta.shape),
            )
        elif op == "slice":
            shape = self.metas[inputs[0]].shape
            _need(self.bases.get(inputs[0], inputs[0]) not in self.members)
            spans = map(slice_span, shape, slices_of(len(shape), **attrs))
            entry, dimensions = self._load(inputs[0], list(spans))
        else:
            entries, operands = zip(*map(self._read, inputs), strict=True)
            entry, dimensions = entries[0], operands[0]
            if op == "transpose":
                dimensions = [dimensions[k] for k in attrs["perm"]]
            elif op in PRODUCTS:
                entry, dimensions = self._product(entries, operands, attrs, meta.shape, dtype)
            elif op in REDUCTIONS:
                entry, dimensions = self._reduction(op, entry, dimensions, attrs, dtype)
            else:
                dimensions = self._broadcast(operands, meta.shape)
                entry = entry if op == "expand" else self._enter(Node(op, entries, dtype))
        self.members[out] = entry, [axis for axes in dimensions for axis in axes]

    def _reduction(
        self, op: str, entry: int, dimensions: list[Layout], attrs: Mapping[str, Any], dtype: str
    ) -> tuple[int, list[Layout]]:
        axis, operands = attrs.get("axis"), [entry]
        axes = attrs.get("axes", range(len(dimensions)) if axis is None else [axis])
        reduced = [x for k, own in enumerate(dimensions) if k in axes for x in own]
        self.spaces.append(([x for own in dimensions for x in own], reduced))
        if op == "argmax":
            operands.append(self._enter(_Load(None, 0, [(reduced, 1)], INDEX)))
        kept = [own for k, own in enumerate(dimensions) if k not in axes]
        return self._enter(Node(op, tuple(operands), dtype)), kept

    def _product(
        self, entries: Any, operands: Any, attrs: Mapping[str, Any], shape: Shape, dtype: str
    ) -> tuple[int, list[Layout]]:
        _need(not any(isinstance(self.entries[x], Node) for x in entries))
        (*x_batch, rows, terms), (*y_batch, y_terms, columns) = (
            (*own[:-2], *own[-2:][:: -1 if attrs[flag] else 1])
            for own, flag in zip(operands, ("transpose_x", "transpose_y"), strict=True)
        )
        _unify(terms, y_terms)
        dimensions = [*self._broadcast([x_batch, y_batch], shape[:-2]), rows, columns]
        self.spaces.append(([x for own in (*dimensions, terms) for x in own], terms))
        self.entries += product_nodes(
            len(self.entries), entries, self.entries[entries[0]].dtype, dtype
        )
        return len(self.entries) - 1, dimensions

    def _space(self) -> tuple[Layout, Layout]:
        """All the axes, and the reduced ones. Each pass may walk a row in any order of its own."""
        layouts = [*map(list, {tuple(layout): 0 for _, layout in self.members.values()})]
        layouts.sort(key=lambda x: -math.prod(size_hint(axis.size) for axis in x))
        whole, reduced = self.spaces[0] if self.spaces else (layouts[0], [])
        for layout in [*(x for x, _ in self.spaces), *layouts]:
            whole = _resolved(whole)
            if stray := [x for x in _resolved(layout) if x not in whole]:
                sizes = (math.prod(x.size for x in _resolved(axes)) for axes in (stray, reduced))
                _need(always_equal(*sizes))
                _unify(stray, reduced)
        whole, reduced = _resolved(whole), _resolved(reduced)
        for layout in map(_resolved, [whole, *layouts]):
            _need(len(set(layout)) == len(layout) and set(layout) <= set(whole))
        for space in self.spaces:
            _need([set(_resolved(x)) for x in space] == [set(whole), set(reduced)])
        _need(len(whole) <= MOST_AXES and len(self.spaces) <= MOST_REDUCTIONS)
        return whole, reduced

    def nest(self, outputs: Sequence[int]) -> tuple[Nest, list[int]]:
        whole, reduced = self._space()
        nodes = {k: x for k, x in enumerate(self.entries) if isinstance(x, Node)}
        loads = {k: x for k, x in enumerate(self.entries) if isinstance(x, _Load)}
        factors = {x for node in nodes.values() if node.op == PRODUCT for x in node.operands}
        arrays = [*dict.fromkeys(x.value for x in loads.values() if x.value is not None)]
        inputs, numbers = list[tuple[Any, ...]](), dict[int, int]()
        for k, (value, offset, runs, dtype) in loads.items():
            buffer = None if value is None else arrays.index(value)
            # Equal loads are one, but for a factor's, which the plan may replace by a copy.
            own = dtype, k in factors and k + 1, buffer, offset, _strides(runs, whole)
            same = (n for n, x in enumerate(inputs) if x[2] == buffer and always_equal(x, own))
            numbers[k] = next(same, len(inputs))
            inputs += [own] * (numbers[k] == len(inputs))
        numbers |= {k: number for number, k in enumerate(nodes, len(inputs))}
        views, kept = [View(*each[2:]) for each in inputs], set(whole) - set(reduced)
        for buffer, layout in enumerate((self.members[x][1] for x in outputs), len(arrays)):
            # Each element is stored once, by the one thread that has it.
            _need(set(_resolved(layout)) in ([kept] if factors else [kept, set(whole)]))
            views.append(View(buffer, 0, _strides([(layout, 1)], whole)))
        loop = Loop(
            tuple(each[0] for each in inputs),
            tuple(
                x._replace(operands=(*map(numbers.__getitem__, x.operands),))
                for x in nodes.values()
            ),
            tuple(numbers[self.members[value][0]] for value in outputs),
        )
        axes = tuple(k for k, axis in enumerate(whole) if axis in reduced)
        _need(len(views) * (2 if set(loop.dtypes) & set(COMPLEX_DTYPES) else 1) <= MOST_OPERANDS)
        if factors:
            others = (node.operands for node in nodes.values() if node.op != PRODUCT)
            _need(len(self.spaces) == len(axes) == 1 and all(map(factors.isdisjoint, others)))
        return Nest(loop, tuple(axis.size for axis in whole), axes, tuple(views)), arrays


def _strides(runs: Iterable[tuple[Layout, int]], whole: Layout) -> Shape:
    steps: dict[_Axis, int] = {}
    for axes, stride in runs:
        for axis in reversed(_resolved(axes)):
            _need(axis not in steps)
            steps[axis], stride = stride, stride * axis.size
    return tuple(steps.get(axis, 0) for axis in whole)


def _row_of_map(nest: Nest) -> range:
    """The last axes that every operand walks as one, which the plan will merge."""
    shape, strides = size_hint(nest.shape), [size_hint(x.strides) for x in nest.views]
    first = max(len(shape) - 1, 0)
    while first and all(x[first - 1] == x[first] * shape[first] for x in strides):
        first -= 1
    return range(first, len(shape))


def _repeats_too_much(nest: Nest) -> bool:
    """Would a costly value be computed for each element of a broadcast, or pass after pass?"""
    loop, shape, is_product = nest.loop, size_hint(nest.shape), nest.loop.numbered([PRODUCT])
    whole = set(range(len(shape)))
    row = set(nest.reduced or _row_of_map(nest))
    hoists = not is_product and (nest.reduced or math.prod(shape[k] for k in row) >= _LONG_ROW)
    axes = [{k for k in whole if size_hint(x.strides[k])} for x in nest.views[: len(loop.inputs)]]
    for op, operands, _ in loop.nodes:
        own = set[int]().union(*(axes[x] for x in operands))
        axes.append(own - row if op in (*REDUCTIONS, PRODUCT) else own)
    passes = [{x} if value in loop.outputs else set() for value, x in enumerate(loop.passes)]
    repeated = 0
    for value, (op, operands, _) in reversed(loop.numbered()):
        is_hoisted = not axes[value] or (hoists and row.isdisjoint(axes[value]))
        if op in COSTS and not is_hoisted:
            if axes[value] != (whole - row if is_product else whole):
                return True
            repeated += COSTS[op] * (len(passes[value]) - 1)
        for x in operands:
            passes[x] |= {loop.passes[value] - 1} if op in REDUCTIONS else passes[value]
    return repeated > _MOST_REPEATED_COST


def nest_of_calls(
    program: Program, calls: Sequence[Instruction], bases: Mapping[int, int], outputs: Sequence[int]
) -> tuple[Nest, list[int]]:
    """The nest that computes these outputs, and the values that are its input buffers."""
    region = _Region(program, bases)
    for call in calls:
        region.add(call)
    nest, inputs = region.nest(outputs)
    _need(inputs and not _repeats_too_much(nest))
    return nest, inputs
