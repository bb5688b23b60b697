"""The elementwise primitives and cast: turns a chain of them into the interpreter's tables."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from placeops.kernels.common import Axis, broadcast_strides, ceil_div, coalesce
from placeops.registry import (
    Array,
    Context,
    DType,
    Shape,
    Staged,
    StagedCall,
    TensorMeta,
    as_dtype,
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


class _Chain(NamedTuple):
    """What a chain is for any shape."""

    inputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    widest: int
    """The largest item size."""
    cost: int


@functools.cache
def _widened(inputs: tuple[DType, ...], nodes: tuple[Node, ...]) -> _Chain:
    """The chain with casts around its 16-bit arithmetic, which needs no loops of its own then."""
    dtypes, result = list(inputs), list[Node]()
    renumbered = list(range(len(inputs)))

    @functools.cache
    def emit(op: str, operands: tuple[int, ...], dtype: DType) -> int:
        result.append(Node(op, operands, dtype.name))
        dtypes.append(dtype)
        return len(dtypes) - 1

    def cast(value: int, dtype: DType) -> int:
        return value if dtypes[value] == dtype else emit("cast", (value,), dtype)

    for op, operands, name in nodes:
        values, dtype = (renumbered[each] for each in operands), as_dtype(name)
        wide = tuple(cast(value, compute_dtype(dtypes[value])) for value in values)
        if op != "cast":
            value = cast(emit(op, wide, compute_dtype(dtype)), dtype)
        elif dtypes[wide[0]] == dtype and dtypes[renumbered[operands[0]]] != dtype:
            value = wide[0]
        else:
            value = emit(op, wide, dtype)
        renumbered.append(value)
    del dtypes[renumbered[-1] + 1 :], result[len(dtypes) - len(inputs) :]
    cost = sum(_COSTS.get(node.op, 2) for node in result)
    widest = max(dtype.itemsize for dtype in dtypes)
    return _Chain(tuple(dtype.name for dtype in inputs), tuple(result), widest, cost)


def _tile_axes(axes: Sequence[Axis], capacity: int) -> tuple[list[Axis], list[tuple[int, Axis]]]:
    """A block's axes, and the axes of the grid of blocks with the step along each."""
    inner: list[Axis] = []
    size = 1
    for k, axis in enumerate(axes):
        most = 1 if size >= min(_LONG_ROW, capacity // 2) else capacity // size
        if axis.size > most:
            step, whole = (
                ceil_div(axis.size, ceil_div(axis.size, most)),
                LANES // math.gcd(size, LANES),
            )
            step = ceil_div(step, whole) * whole if step >= 8 * whole else step
            step = min(step, axis.size)
            inner += [Axis(step, axis.strides)] * (step > 1)
            return inner, [(step, axis), *[(1, each) for each in axes[k + 1 :]]]
        inner.append(axis)
        size *= axis.size
    return inner, [(1, Axis(1, axes[0].strides))]


def _rows(block: Sequence[Axis], array: int, itemsize: int) -> tuple[int, int, list[int]]:
    """How one array lies in a block: a row's length and stride, and each row's offset in bytes."""
    (length, strides), *others = block
    stride, offsets = strides[array], [0]
    for size, strides in others:
        if len(offsets) == 1 and strides[array] == length * stride:
            length *= size
        else:
            step = strides[array] * itemsize
            offsets = [k * step + offset for k in range(size) for offset in offsets]
    return length, stride, offsets


@functools.cache
def _bytecode(chain: _Chain, scalars: tuple[int, ...], is_long: bool) -> tuple[Array, int]:
    """The instructions, and how many registers they need beyond the arrays'.

    A register is used again once its value is dead, but never in place.
    """
    inputs, nodes = chain.inputs, chain.nodes
    dtypes = [*inputs, *(node.dtype for node in nodes)]
    registers = list(range(len(inputs)))

    def instruction(loop: Loop, operands: Iterable[int]) -> list[int]:
        pairs = ((registers[value], 0 if value in scalars else -1) for value in operands)
        return [opcode(loop), registers[-1], *itertools.chain(*pairs)]

    if len(nodes) > 1 and is_long:
        registers.append(len(inputs))
        whole = Loop(inputs, tuple(node[:] for node in nodes), scalars)
        return np.array([instruction(whole, range(len(inputs)))], np.int64), 0

    last_use = {value: k for k, node in enumerate(nodes) for value in node.operands}
    code, free, new = [], list[int](), itertools.count(len(inputs) + 1)
    for k, (op, operands, dtype) in enumerate(nodes):
        registers.append(len(inputs) if k == len(nodes) - 1 else free.pop() if free else next(new))
        loop = Loop.of_one(op, dtype, *(dtypes[value] for value in operands))
        code.append(instruction(loop, operands))
        free += {registers[x] for x in operands if x >= len(inputs) and last_use[x] == k}
    longest = max(map(len, code))
    table = np.array([words + [0] * (longest - len(words)) for words in code], np.int64)
    return table, max(registers) - len(inputs)


def bind_chain(
    out: TensorMeta,
    inputs: Sequence[TensorMeta],
    nodes: tuple[Node, ...],
    strides: Sequence[Shape] = (),
) -> Callable[..., None]:
    """`launch(*inputs, out)`, which writes the last node's result.

    The inputs are contiguous, or have `strides` that are 0 or 1 along the result's innermost axis.
    """
    shape, size = out.shape, out.size
    if size == 0:
        return lambda *_: None
    chain = _widened(tuple([meta.dtype for meta in inputs]), nodes)
    strides = strides or [broadcast_strides(meta.shape, shape) for meta in inputs]
    axes = coalesce(shape, *strides, broadcast_strides(shape, shape))
    is_short, is_long = size < LANES, size >= _WORTH_COMPILING
    needs_scratch = (len(chain.nodes) > 1 and not is_long) or axes[0].size < _LONG_ROW
    block, grid = _tile_axes(
        axes, (_BLOCK_BYTES if needs_scratch else _STREAM_BYTES) // chain.widest
    )
    count = max(math.prod([axis.size for axis in block]), LANES)
    itemsizes = [meta.dtype.itemsize for meta in (*inputs, out)]
    work = size * (chain.cost + itemsizes[-1])

    sizes, scalars, expansions, rows = [], [], list[int](), list[int]()
    for k, meta in enumerate(inputs):
        itemsize = itemsizes[k]
        work += math.prod(meta.shape) * itemsize
        length, stride, offsets = _rows(block, k, itemsize)
        if len(offsets) == 1 and stride and not is_short:  # it is read where it lies
            sizes.append(0)
            continue
        is_scalar = len(offsets) == 1 and not stride
        scalars += [k] * is_scalar
        sizes.append((LANES if is_scalar else count) * itemsize)
        width = (LANES if is_scalar else length) * itemsize
        expansions += k, width, 0 if stride else itemsize, len(rows), len(rows) + len(offsets)
        rows += offsets

    code, temporaries = _bytecode(chain, tuple(scalars), is_long)
    sizes += [count * itemsizes[-1] * is_short] + [count * chain.widest] * temporaries
    scratch_offsets = [0]
    for each in sizes:
        lines = each and ceil_div(each, CACHE_LINE) + 1
        scratch_offsets.append(scratch_offsets[-1] + lines * CACHE_LINE)
    blocks, walk = 1, list[int]()
    for step, (length, own) in grid:
        blocks *= (steps := ceil_div(length, step))
        walk += steps, step, length - step, *map(operator.mul, own, itemsizes)
    tables = [np.array(each, np.int64) for each in (walk, scratch_offsets, expansions, rows)]
    short, tasks = size * itemsizes[-1] * is_short, min(stream_tasks(work), blocks)
    launch = interpret.bind(_BYTES, tasks, blocks, count, code.shape[1], short, *tables, code)
    return lambda *arrays: launch(arrays)


@Staged
def chain(ctx: Context, /, *inputs: TensorMeta, nodes: tuple[Node, ...]) -> StagedCall:
    return with_output(ctx.outputs, bind_chain(ctx.outputs, inputs, nodes), is_recordable=True)


def _stage_views(
    out: TensorMeta, inputs: Sequence[TensorMeta], node: Node, *given: Shape
) -> Callable[..., Array]:
    """Rows are read where they lie. A view whose rows have gaps is first copied."""
    shape, packers, strides = out.shape, [], []
    innermost = max(axis for axis, size in enumerate(shape) if size > 1) - len(shape)
    for meta, own in zip(inputs, given, strict=True):
        padded = (0,) * (len(shape) - len(own)) + own
        has_gaps = padded[innermost] not in (0, 1)
        packers.append(packer(meta, own) if has_gaps else None)
        strides.append(broadcast_strides(meta.shape, shape) if has_gaps else padded)
    run = with_output(out, bind_chain(out, inputs, (node,), strides)).run
    return lambda *views: run(*(f(x) if f else x for f, x in zip(packers, views, strict=True)))


def _stage(op: str, ctx: Context, /, *inputs: TensorMeta, **attrs: Any) -> StagedCall:
    out = ctx.outputs
    node = Node(op, tuple(range(len(inputs))), out.dtype.type.__name__)  # `name` is slow
    packed = with_output(out, bind_chain(out, inputs, (node,)), is_recordable=True)
    if out.size == 0:
        return packed
    return with_any_strides(packed, functools.partial(_stage_views, out, inputs, node))


kernels = SimpleNamespace(**{op: Staged(functools.partial(_stage, op)) for op in FORMULAS})
