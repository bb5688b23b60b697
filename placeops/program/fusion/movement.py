"""Folds constants, and cancels and merges transposes and reshapes."""

import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from .graph import Call, Graph, Rewrite, Value
from .patterns import canonical_op

_MAX_CHAIN_LENGTH = 8
_MAX_FOLDED_CROP = 2**14

Run: TypeAlias = tuple[int, int]
"""A size, and its stride in the chain's first value."""


def fold_constants(graph: Graph, call: Call) -> Iterator[Rewrite]:
    """Fold calls on constants, except a large crop and what is computed from one.

    A crop may follow an input's length, and each signature would then hold a copy of its own. It
    stays a call, whose values other rules still know. Slices that together take all of a constant,
    as those of a joint weight for q, k and v do, are no crops.
    """
    calls, is_crop = [call], any(x.call for x in call.reads())
    if call.op.name == "slice" and (whole := call.inputs[0]).constant:
        slices = [x for x in whole.readers if x.op is call.op and not x.is_pinned]
        if sum(x.outputs[0].size for x in slices) >= whole.size:
            calls = slices
        else:
            is_crop = True
    values = {
        old: new
        for each in calls
        for old, new in zip(each.outputs, graph.folded(each) or (), strict=False)
        if old
    }
    if is_crop and any(x.size > _MAX_FOLDED_CROP for x in values):
        for old, new in values.items():
            old.constant = new.constant
    elif values:
        yield Rewrite(values)


def merge_moves(graph: Graph, call: Call) -> Iterator[Rewrite]:
    """Reduce a chain of transposes and reshapes to at most one transpose between two reshapes."""
    out = source = call.outputs[0]
    chain: list[Call] = []
    while (
        source
        and len(chain) < _MAX_CHAIN_LENGTH
        and canonical_op(source).op in ("reshape", "transpose")
    ):
        chain.append(source.call)
        source = source.call.inputs[0]
    if not (chain and out.size):
        return
    shared = (k for k, each in enumerate(chain) if k and len(each.outputs[0].readers) > 1)
    alone = next(shared, len(chain))
    for length in range(len(chain), 0, -1):
        if (runs := _runs(chain[:length])) is None:
            continue
        source = chain[length - 1].inputs[0]
        stored = sorted(runs, key=lambda run: -run[1])
        shapes = [source.shape, out.shape]
        if is_transposed := stored != runs:
            shapes[1:1] = [tuple(size for size, _ in each) for each in (stored, runs)]
        new = is_transposed, sum(a != b for a, b in zip(shapes[::2], shapes[1::2], strict=True))
        transposes = sum(each.op.name == "transpose" for each in chain[: min(length, alone)])
        old = transposes, min(length, alone) - transposes
        if new < old or (new == old and length > alone):
            if is_transposed:
                perm = [stored.index(run) for run in runs]
                source = graph.transpose(graph.reshape(source, shapes[1]), perm)
            yield Rewrite({out: graph.reshape(source, out.shape)})


def _runs(chain: Sequence[Call]) -> list[Run] | None:
    """The chain's result as a strided view of its input, if it is one."""
    runs = [(chain[-1].inputs[0].size, 1)]
    for call in reversed(chain):
        if call.op.name == "transpose":
            if (axes := _by_axis(runs, call.inputs[0].shape)) is None:
                return None
            runs = _coalesced([run for axis in call.attrs["perm"] for run in axes[axis]])
    axes = _by_axis(runs, chain[0].outputs[0].shape)  # which may spare a reshape
    return runs if axes is None else [run for axis in axes for run in axis]


def _by_axis(runs: Sequence[Run], shape: Sequence[int]) -> list[list[Run]] | None:
    """The runs, cut where an axis ends."""
    pending, axes = list(reversed(runs)), list[list[Run]]()
    for left in shape:
        axes.append([])
        while left > 1:
            size, stride = pending.pop()
            taken = min(size, left)
            if math.gcd(size, left) != taken:
                return None
            axes[-1].append((taken, stride * size // taken))
            pending += [(size // taken, stride)] * (size > taken)
            left //= taken
    return axes


def _coalesced(runs: Sequence[Run]) -> list[Run]:
    merged: list[Run] = []
    for size, stride in runs:
        is_adjacent = merged and merged[-1][1] == size * stride
        merged.append((size * (merged.pop()[0] if is_adjacent else 1), stride))
    return merged


def transpose_weight_in_matmul(graph: Graph, call: Call) -> Iterator[Rewrite]:
    """Turn a transposed weight into `transpose_y`.

    This runs before folding, which would copy the weight: a tied embedding may be half of a model.
    """
    if call.op.name == "matmul" and (y := _swapped(call.inputs[1])) and y.constant:
        attrs = {**call.attrs, "transpose_y": not call.attrs["transpose_y"]}
        yield Rewrite({call.outputs[0]: graph.op("matmul", call.inputs[0], y, **attrs)})


def transpose_in_matmul(graph: Graph, call: Call) -> Iterator[Rewrite]:
    if call.op.name == "matmul" and any(swapped := list(map(_swapped, call.inputs))):
        inputs = [new or old for new, old in zip(swapped, call.inputs, strict=True)]
        flags = zip(("transpose_x", "transpose_y"), swapped, strict=True)
        attrs = {name: call.attrs[name] != bool(new) for name, new in flags}
        yield Rewrite({call.outputs[0]: graph.op("matmul", *inputs, **attrs)})


def _swapped(value: Value) -> Value | None:
    """The value of which this is the transpose in its last two axes."""
    op, inputs, attrs = canonical_op(value)
    swap = *range(value.ndim - 2), value.ndim - 1, value.ndim - 2
    return inputs[0] if op == "transpose" and tuple(attrs["perm"]) == swap else None
