"""Launches the generator's kernels, in its dialect for CUDA. Needs no CuPy."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from placeops.kernels.loops.c import CCode
from placeops.kernels.loops.calls import copy_nest, dense, nest_of
from placeops.kernels.loops.dialects import Dialect
from placeops.kernels.loops.ir import Nest, View
from placeops.kernels.loops.listing import write_kernel
from placeops.kernels.loops.plan import Plan
from placeops.kernels.loops.table import most_words
from placeops.kernels.loops.template import Form
from placeops.registry import Shape

from .schedule import Buffer, Schedule
from .sources import Source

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
    buffers = [*arrays, *(schedule.scratch(size, "uint8") for size in plan.scratch)]
    for form, groups, table, numbers in plan.launches:
        words = max(most_words(len(form.lane_steps), _USUAL_RANK), len(table))
        pointers = {f"b{k}": buffers[number] for k, number in enumerate(numbers)}
        source, name = _source(form, words, schedule.has_fast_float64, function)
        schedule.launch(source, name, groups, CUDA.threads, table=table, **pointers)


def primitive(schedule: Schedule, op: str, inputs: Sequence[Any], out: Any, **attrs: Any) -> None:
    queue(schedule, nest_of(op, inputs, out, attrs), [*inputs, out])


def strided_copy(schedule: Schedule, x: Buffer, out: Buffer, strides: Shape) -> None:
    """Queues a copy of the view of x that has out's shape and these strides, in elements."""
    nest = copy_nest(out.shape, View(0, 0, strides), x.dtype, dense(1, out.shape), out.dtype)
    queue(schedule, nest, [x, out])
