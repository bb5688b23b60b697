"""The elementwise primitives and cast: turns a chain of them into the interpreter's tables."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from placeops.kernels.common import Axis, broadcast_strides, ceil_div, coalesce
from placeops.registry import (
    Array,
    Context,
    DType,
    Shape,
    Staged,
    TensorMeta,
    compute_dtype,
)

from ..runtime.memory import CACHE_LINE, with_output
from ..vector.simd import LANES
from .chain import Node
from .formulas import FORMULAS
from .interpreter import interpret
from .opcodes import Loop, opcode
from .task_counts import stream_tasks
from .views import packer, with_any_strides

_BYTES = np.dtype(np.uint8)
_BLOCK_BYTES = 4096
_STREAM_BYTES = 32 * 1024
"""The size of a block that need not stay in the cache."""
_WORTH_COMPILING = 2**16
"""From this many elements a chain gets a loop of its own, whose values stay in registers."""
_LONG_ROW = 256
"""From this many elements, a row is not worth joining to others in scratch memory."""
_COSTS = {"divide": 6, "div_no_nan": 6, "sqrt": 8, "remainder": 16, "floor_divide": 32, "pow": 64}
_COSTS |= dict.fromkeys(["exp", "log", "sin", "cos", "erf", "tanh"], 16)
"""An element takes about as long as streaming this many bytes. Those of other ops take 2."""


def _widened(inputs: Sequence[TensorMeta], nodes: Sequence[Node]) -> list[Node]:
    """The chain with casts around its 16-bit arithmetic, which needs no loops of its own then."""
    metas, result = list(inputs), list[Node]()
    renumbered = list(range(len(inputs)))

    @functools.cache
    def emit(op: str, operands: tuple[int, ...], out: TensorMeta) -> int:
        result.append(Node(op, operands, out))
        metas.append(out)
        return len(metas) - 1

    def cast(value: int, dtype: DType) -> int:
        own = metas[value]
        return value if own.dtype == dtype else emit("cast", (value,), TensorMeta(own.shape, dtype))

    for op, operands, out in nodes:
        values = (renumbered[each] for each in operands)
        wide = tuple(cast(value, compute_dtype(metas[value].dtype)) for value in values)
        if op != "cast":
            value = cast(emit(op, wide, TensorMeta(out.shape, compute_dtype(out.dtype))), out.dtype)
        elif (
            metas[wide[0]].dtype == out.dtype and metas[renumbered[operands[0]]].dtype != out.dtype
        ):
            value = wide[0]
        else:
            value = emit(op, wide, out)
        renumbered.append(value)
    return result[: renumbered[-1] + 1 - len(inputs)]


def _tile_axes(axes: Sequence[Axis], capacity: int) -> tuple[list[Axis], list[tuple[int, Axis]]]:
    """A block's axes, and the axes of the grid of blocks with the step along each."""
    inner: list[Axis] = []
    for k, axis in enumerate(axes):
        size = math.prod(each.size for each in inner)
        most = 1 if size >= min(_LONG_ROW, capacity // 2) else capacity // size
        if axis.size > most:
            step, whole = (
                ceil_div(axis.size, ceil_div(axis.size, most)),
                LANES // math.gcd(size, LANES),
            )
            step = ceil_div(step, whole) * whole if step >= 8 * whole else step
            step = min(step, axis.size)
            inner += [axis._replace(size=step)] * (step > 1)
            return inner, [(step, axis), *((1, each) for each in axes[k + 1 :])]
        inner.append(axis)
    return inner, [(1, Axis(1, axes[0].strides))]


def _layout(block: Sequence[Axis], array: int) -> list[Axis]:
    """One array's own axes in a block."""
    outermost_first = block[::-1]
    shape = tuple(axis.size for axis in outermost_first)
    return coalesce(shape, [axis.strides[array] for axis in outermost_first])


def _row_offsets(axes: Sequence[Axis]) -> Array:
    offsets = np.zeros(1, np.int64)
    for size, (stride,) in axes:
        offsets = np.add.outer(np.arange(size) * stride, offsets).ravel()
    return offsets


def _emit_bytecode(
    inputs: Sequence[TensorMeta], nodes: Sequence[Node], scalars: set[int]
) -> list[list[int]]:
    """The instructions. A register is used again once its value is dead, but never in place."""
    dtypes = [meta.dtype.name for meta in (*inputs, *(node.out for node in nodes))]
    registers = list(range(len(inputs)))

    def instruction(loop: Loop, operands: Iterable[int]) -> list[int]:
        pairs = ((registers[value], 0 if value in scalars else -1) for value in operands)
        return [opcode(loop), registers[-1], *itertools.chain(*pairs)]

    if len(nodes) > 1 and nodes[-1].out.size >= _WORTH_COMPILING:
        registers.append(len(inputs))
        ops = tuple((op, operands, out.dtype.name) for op, operands, out in nodes)
        whole = Loop(tuple(dtypes[: len(inputs)]), ops, tuple(sorted(scalars)))
        return [instruction(whole, range(len(inputs)))]

    last_use = {value: k for k, node in enumerate(nodes) for value in node.operands}
    code, free, new = [], list[int](), itertools.count(len(inputs) + 1)
    for k, (op, operands, out) in enumerate(nodes):
        registers.append(len(inputs) if k == len(nodes) - 1 else free.pop() if free else next(new))
        loop = Loop.of_one(op, out.dtype.name, *(dtypes[value] for value in operands))
        code.append(instruction(loop, operands))
        free += {registers[x] for x in operands if x >= len(inputs) and last_use[x] == k}
    longest = max(map(len, code))
    return [words + [0] * (longest - len(words)) for words in code]


def stage_chain(inputs: Sequence[TensorMeta], nodes: Sequence[Node]) -> Callable[..., Array]:
    """A function, with `into`, from contiguous inputs to the last node's result."""
    shape = nodes[-1].out.shape
    return _staged(inputs, nodes, [broadcast_strides(meta.shape, shape) for meta in inputs])


def _staged(
    inputs: Sequence[TensorMeta], nodes: Sequence[Node], strides: Sequence[Shape]
) -> Callable[..., Array]:
    """Along the result's innermost axis, each input's stride is 0 or 1."""
    out = nodes[-1].out
    if out.size == 0:
        return with_output(out, lambda *_: None)
    arrays, nodes = (*inputs, out), _widened(inputs, nodes)
    widest = max(meta.dtype.itemsize for meta in (*inputs, *(node.out for node in nodes)))
    axes = coalesce(out.shape, *strides, broadcast_strides(out.shape, out.shape))
    is_one_loop = len(nodes) == 1 or out.size >= _WORTH_COMPILING
    needs_scratch = not is_one_loop or axes[0].size < _LONG_ROW
    block, grid = _tile_axes(axes, (_BLOCK_BYTES if needs_scratch else _STREAM_BYTES) // widest)
    count = max(math.prod(axis.size for axis in block), LANES)
    is_short = out.size < LANES

    sizes, scalars, expansions, rows = [], set(), [], list[int]()
    for k, meta in enumerate(arrays):
        (length, (stride,)), *others = _layout(block, k)
        itemsize, is_scalar = meta.dtype.itemsize, not (stride or others or k == len(inputs))
        is_in_place = stride and not (others or is_short)
        sizes.append(0 if is_in_place else (LANES if is_scalar else count) * itemsize)
        if is_scalar:
            scalars.add(k)
        if not is_in_place and k < len(inputs):
            first, width = len(rows), (LANES if is_scalar else length) * itemsize
            rows += (_row_offsets(others) * itemsize).tolist()
            expansions.append((k, width, 0 if stride else itemsize, first, len(rows)))

    code = _emit_bytecode(inputs, nodes, scalars)
    sizes += [count * widest] * (max(words[1] for words in code) - len(inputs))
    scratch_offsets = itertools.accumulate(
        (n and (ceil_div(n, CACHE_LINE) + 1) * CACHE_LINE for n in sizes), initial=0
    )
    itemsizes = [meta.dtype.itemsize for meta in arrays]
    walk = [
        (ceil_div(size, step), step, size - step, *map(operator.mul, own, itemsizes))
        for step, (size, own) in grid
    ]
    blocks = math.prod(each[0] for each in walk)
    work = sum(meta.size * meta.dtype.itemsize for meta in arrays)
    work += out.size * sum(_COSTS.get(node.op, 2) for node in nodes)
    tables = (
        np.array(each, np.int64) for each in (walk, list(scratch_offsets), expansions, rows, code)
    )
    short = out.size * out.dtype.itemsize * is_short
    tasks = min(stream_tasks(work), blocks)
    launch = interpret.bind(_BYTES, tasks, blocks, count, len(code[0]), short, *tables)
    return with_output(out, lambda *arrays: launch(arrays))


def _stage_views(inputs: Sequence[TensorMeta], node: Node, *given: Shape) -> Callable[..., Array]:
    """Rows are read where they lie. A view whose rows have gaps is first copied."""
    shape, packers, strides = node.out.shape, [], []
    innermost = max(axis for axis, size in enumerate(shape) if size > 1) - len(shape)
    for meta, own in zip(inputs, given, strict=True):
        padded = (0,) * (len(shape) - len(own)) + own
        has_gaps = padded[innermost] not in (0, 1)
        packers.append(packer(meta, own) if has_gaps else None)
        strides.append(broadcast_strides(meta.shape, shape) if has_gaps else padded)
    run = _staged(inputs, [node], strides)
    return lambda *views: run(*(f(x) if f else x for f, x in zip(packers, views, strict=True)))


def _stage(op: str, ctx: Context, /, *inputs: TensorMeta, **attrs: Any) -> Callable[..., Array]:
    node = Node(op, tuple(range(len(inputs))), ctx.outputs)
    run = stage_chain(inputs, [node])
    if ctx.outputs.size:
        run = with_any_strides(run, functools.partial(_stage_views, inputs, node))
    vars(run)["node"] = node  # for `fuse_chains`
    return run


kernels = SimpleNamespace(**{op: Staged(functools.partial(_stage, op)) for op in FORMULAS})
