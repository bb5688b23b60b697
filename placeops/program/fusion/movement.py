"""Folds constants, and cancels, merges and drops transposes, reshapes and broadcasts."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

from placeops.registry import Trait, always_equal, is_symbolic, size_hint

from ..editor import Editor, Rewrite, Value, builtin_name, same_shape
from ..ir import Instruction
from .patterns import canonical_op, is_empty

_MAX_CHAIN_LENGTH = 8
_MAX_FOLDED_CROP = 2**14

Run: TypeAlias = tuple[int, int]
"""A size, and its stride in the value that a chain of moves begins with."""


def fold_constants(editor: Editor, call: Instruction) -> Iterator[Rewrite]:
    """Fold calls on constants, except a large crop.

    A crop may follow an input's length, and each signature would then hold a copy of its own.
    Slices that together take all of a constant, as those of a joint weight for q, k and v do, are
    no crops.
    """
    calls = [call]
    if builtin_name(call) == "slice" and (whole := editor.inputs(call)[0]).constant:
        slices = [x for x in whole.readers if x.op is call.op and not is_symbolic(dict(x.attrs))]
        if sum(editor.outputs(x)[0].size for x in slices) >= whole.size:
            calls = slices
        elif size_hint(editor.outputs(call)[0].size) > _MAX_FOLDED_CROP:
            return
    values = {
        old: new
        for each in calls
        if (results := editor.folded(each))
        for old, new in zip(editor.outputs(each), results, strict=True)
        if old
    }
    if values:
        yield Rewrite(values)


def unexpanded(value: Value) -> Value:
    """The value of which this is a broadcast, or else itself."""
    op, inputs, _ = canonical_op(value)
    return inputs[0] if op == "expand" else value


def sink_expand(editor: Editor, call: Instruction) -> Iterator[Rewrite]:
    """An elementwise op broadcasts by itself. What it does not is broadcast after it."""
    if Trait.ELEMENTWISE not in call.op.traits or len(call.outputs) > 1:
        return
    (out,), inputs = editor.outputs(call), editor.inputs(call)
    if (sources := [x and unexpanded(x) for x in inputs]) != inputs:
        new = editor.op(call.op.generic or call.op, *call.op.grouped(sources), **call.attrs)
        is_whole = same_shape(new.shape, out.shape)
        yield Rewrite({out: new if is_whole else editor.op("expand", new, shape=out.shape)})


def merge_moves(editor: Editor, call: Instruction) -> Iterator[Rewrite]:
    """Reduce a chain of transposes and reshapes to at most one transpose between two reshapes."""
    out = editor.outputs(call)[0]
    if not out or len(chain := moves_to(out)) == 1 or is_empty(out):
        return
    moves = chain[:-1]
    transposes = [canonical_op(x).op == "transpose" for x in moves]
    alone = next((k for k, each in enumerate(moves) if k and each.is_shared), len(moves))
    for length in range(len(moves), 0, -1):
        if (runs := runs_of(chain[: length + 1]) if any(transposes[:length]) else []) is None:
            continue
        source, sizes, order = chain[length], [size for size, _ in runs], stored_order(runs)
        shapes = [source.shape, out.shape]
        if is_transposed := order != sorted(order):
            shapes[1:1] = [tuple(sizes[k] for k in order), tuple(sizes)]
        new = is_transposed, sum(not x for x in map(always_equal, shapes[::2], shapes[1::2]))
        gone = transposes[: min(length, alone)]
        old = gone.count(True), gone.count(False)
        if new < old or (new == old and length > alone):
            yield Rewrite({out: rearranged(source, sizes, order, out.shape)})


def moves_to(value: Value) -> list[Value]:
    """The value, then the input of each transpose and reshape that led to it."""
    chain = [value]
    while len(chain) <= _MAX_CHAIN_LENGTH:
        op, inputs, _ = canonical_op(chain[-1])
        if op not in ("reshape", "transpose"):
            break
        chain.append(inputs[0])
    return chain


def runs_of(chain: Sequence[Value]) -> list[Run] | None:
    """The chain's first value as a strided view of its last, if it is one at all sizes."""
    runs = [(chain[-1].size, 1)]
    for op, inputs, attrs in map(canonical_op, reversed(chain[:-1])):
        if op == "transpose":
            if (axes := by_axis(runs, inputs[0].shape)) is None:
                return None
            runs = _coalesced([run for axis in attrs["perm"] for run in axes[axis]])
    axes = by_axis(runs, chain[0].shape)  # which may spare a reshape
    return runs if axes is None else [run for axis in axes for run in axis]


def by_axis(runs: Sequence[Run], shape: Sequence[int]) -> list[list[Run]] | None:
    """The runs, cut where an axis ends."""
    pending, axes = [x for x in reversed(runs) if not always_equal(x[0], 1)], list[list[Run]]()
    for left in shape:
        axes.append([])
        while not always_equal(left, 1):
            if not pending:
                return None
            size, stride = pending.pop()
            taken, whole = (size, left) if size_hint(size) <= size_hint(left) else (left, size)
            if not divides(taken, whole):
                return None
            rest, left = size // taken, left // taken
            axes[-1].append((taken, stride * rest))
            pending += [] if always_equal(rest, 1) else [(rest, stride)]
    return None if pending else axes


def divides(a: int, b: int) -> bool:
    """Whether a divides b at all sizes."""
    if a is b or always_equal(a, 1):
        return True
    return size_hint(b) % size_hint(a) == 0 and always_equal(b // a * a, b)


def stored_order(runs: Sequence[Run]) -> list[int]:
    """The runs' indices, outermost first. Each stride is a multiple of those within it."""
    return sorted(range(len(runs)), key=lambda k: sum(divides(runs[k][1], x) for _, x in runs))


def rearranged(x: Value, sizes: Sequence[int], order: Sequence[int], shape: Sequence[int]) -> Value:
    """Read `x`, which stores runs of these sizes in this order, as a value of this shape."""
    if list(order) != sorted(order):
        stored = x.editor.reshape(x, [sizes[k] for k in order])
        x = x.editor.transpose(stored, [order.index(k) for k in range(len(order))])
    return x.editor.reshape(x, shape)


def _coalesced(runs: Sequence[Run]) -> list[Run]:
    merged: list[Run] = []
    for size, stride in runs:
        is_adjacent = merged and always_equal(merged[-1][1], size * stride)
        merged.append((size * (merged.pop()[0] if is_adjacent else 1), stride))
    return merged


def transpose_weight_in_matmul(editor: Editor, call: Instruction) -> Iterator[Rewrite]:
    """Turn a transposed weight into `transpose_y`.

    This runs before folding, which would copy the weight: a tied embedding may be half of a model.
    """
    if builtin_name(call) == "matmul" and (y := _swapped(editor.inputs(call)[1])) and y.constant:
        attrs = {**call.attrs, "transpose_y": not call.attrs["transpose_y"]}
        yield Rewrite(
            {editor.outputs(call)[0]: editor.op("matmul", editor.inputs(call)[0], y, **attrs)}
        )


def transpose_in_matmul(editor: Editor, call: Instruction) -> Iterator[Rewrite]:
    if builtin_name(call) == "matmul" and any(swapped := list(map(_swapped, editor.inputs(call)))):
        inputs = [new or old for new, old in zip(swapped, editor.inputs(call), strict=True)]
        flags = zip(("transpose_x", "transpose_y"), swapped, strict=True)
        attrs = {name: call.attrs[name] != bool(new) for name, new in flags}
        yield Rewrite({editor.outputs(call)[0]: editor.op("matmul", *inputs, **attrs)})


def _swapped(value: Value) -> Value | None:
    """The value of which this is the transpose in its last two axes."""
    op, inputs, attrs = canonical_op(value)
    swap = *range(value.ndim - 2), value.ndim - 1, value.ndim - 2
    return inputs[0] if op == "transpose" and tuple(attrs["perm"]) == swap else None
