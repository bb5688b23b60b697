"""Launches the generator's kernels, in its dialect for CUDA. Needs no CuPy."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from placeops.kernels.loops.c import CCode
from placeops.kernels.loops.calls import as_argument, nest_of
from placeops.kernels.loops.dialects import Dialect
from placeops.kernels.loops.ir import INDEX, Loop, Nest, Node, View
from placeops.kernels.loops.listing import write_kernel
from placeops.kernels.loops.plan import Plan
from placeops.kernels.loops.table import most_words
from placeops.kernels.loops.template import Form
from placeops.registry import compute_dtype

from .schedule import Schedule
from .sources import Source
from .views import Strided

CUDA = Dialect(
    threads=256,
    vector_bytes=16,
    vectors=4,
    has_fast_float64=False,
    prelude="""\
#define GLOBAL
#define ROLLED _Pragma("unroll 1")
#define VECTORIZE UNROLL
#define SHARED __shared__
#define BARRIER __syncthreads()
#include "tiles.cuh\"""",
    entry="""\
struct Arguments {{
{parameters}  i64 table[{words}];
}};
KERNEL({name}, Arguments, {threads}, 3) {{
  const i64* table = args.table;""",
    parameter="  {const}void* b{k};\n",
    buffer="args.b{k}",
    group="blockIdx.x",
    thread="threadIdx.x",
    intrinsics={
        "*.float32": "__fmul_rn({0}, {1})",  # which is never fused with an addition
        "*.float64": "__dmul_rn({0}, {1})",
        "as_float32": "__uint_as_float({0})",
        "as_uint32": "__float_as_uint({0})",
        "as_float64": "__longlong_as_double((i64){0})",
        "as_uint64": "(u64)__double_as_longlong({0})",
        "from_float16": "half_to_float({0})",
        "to_float16": "float_to_half({0})",
        "to_bfloat16": "(unsigned short)floats_to_bfloat2({0}, 0)",
        "mul_hi": "__umul64hi({0}, {1})",
        "shuffle": "__shfl_xor_sync(0xffffffffu, {0}, {1})",
    },
    subgroup=32,
)
OWN_FUNCTION = "own_function"
"""The op of a node that is a hand-written function."""
_BLOCKS_PER_MULTIPROCESSOR = 4
_USUAL_RANK = 4
"""The arguments have room for this many axes beyond two, or for as many as a rare call has."""


@functools.cache
def _source(form: Form, words: int, is_wide: bool, function: tuple[str, ...]) -> tuple[Source, str]:
    loop, (definition, spelling) = form.loop, function or ("", "")
    prelude, spellings = f"{CUDA.prelude}\n{definition}", {OWN_FUNCTION: spelling}
    dialect = replace(CUDA, prelude=prelude, spellings=spellings, has_fast_float64=is_wide)
    name = "_".join(["loop", *[*dict.fromkeys(node.op for node in loop.nodes)][:4]])
    code = write_kernel(CCode(dialect, form.width, name), form, dialect)
    text = code.source(str(loop), len(form.lane_steps) + 1, words)
    return Source(f"{name}<{', '.join(dict.fromkeys(loop.dtypes))}>", (), text), name


def queue(schedule: Schedule, nest: Nest, arrays: Sequence[Any], *function: str) -> None:
    """Queues a nest. An OWN_FUNCTION in it has the C++ that defines it, and then its spelling."""
    blocks = schedule.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR
    plan = Plan(CUDA, lambda _: blocks, len(arrays), [x.alignment for x in arrays]).add(nest)
    buffers = [
        *arrays,
        *(schedule.scratch(x, "uint8", f"loop {k}") for k, x in enumerate(plan.scratch)),
    ]
    for form, groups, table, numbers in plan.launches:
        words = max(most_words(len(form.lane_steps), _USUAL_RANK), len(table))
        pointers = {f"b{k}": buffers[number] for k, number in enumerate(numbers)}
        source, name = _source(form, words, schedule.has_fast_float64, function)
        schedule.launch(source, name, groups, CUDA.threads, table=table, **pointers)


def primitive(schedule: Schedule, op: str, inputs: Sequence[Any], out: Any, **attrs: Any) -> None:
    queue(schedule, nest_of(op, inputs, out, attrs), [*inputs, out])


def elementwise(
    schedule: Schedule, loop: Loop, operands: Sequence[Strided | int], *function: str
) -> None:
    """Queues a loop on its inputs and then its output, which they broadcast to.

    An integer is the value of an INDEX.
    """
    arrays = [x for x in operands if isinstance(x, Strided)]
    shape, numbers = arrays[-1].shape, itertools.count()
    views = tuple(
        View(next(numbers), x.offset, x.broadcast_to(shape).strides)
        if isinstance(x, Strided)
        else View(None, x, (0,) * len(shape))
        for x in operands
    )
    queue(schedule, Nest(loop, shape, (), views), [x.buffer for x in arrays], *function)


def copy(schedule: Schedule, x: Strided, out: Strided, factor: float = 1) -> None:
    """Queues out = factor * x, in out's dtype."""
    given, wanted, wide = x.dtype.name, out.dtype.name, compute_dtype(x.dtype)
    if factor == 1:
        elementwise(schedule, Loop((given,), (Node("cast", (0,), wanted),), (1,)), [x, out])
        return
    steps = [("cast", (0,)), ("from_bits", (1,)), ("multiply", (2, 3))]
    nodes = *(Node(*each, wide.name) for each in steps), Node("cast", (4,), wanted)
    elementwise(schedule, Loop((given, INDEX), nodes, (5,)), [x, as_argument(factor, wide), out])


def total(schedule: Schedule, x: Strided, out: Strided) -> None:
    """Queues the sum of x along the axes in which out has a size of 1, in out's dtype."""
    axes = tuple(k for k, size in enumerate(out.shape) if size < x.shape[k])
    if not axes:
        copy(schedule, x, out)
        return
    wide = compute_dtype(x.dtype).name
    nodes = Node("cast", (0,), wide), Node("reduce_sum", (1,), wide)
    loop = Loop((x.dtype.name,), (*nodes, Node("cast", (2,), out.dtype.name)), (3,))
    views = [View(k, y.offset, y.broadcast_to(x.shape).strides) for k, y in enumerate((x, out))]
    queue(schedule, Nest(loop, x.shape, axes, (*views,)), [x.buffer, out.buffer])
