"""Non-temporal stores, for outputs that would not stay in the cache anyway.

An ordinary store first reads its line from memory, and then evicts the inputs. The locked
instruction with which a worker reports its task also drains these stores.
"""

import contextlib
import functools
import math
from pathlib import Path
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from placeops.registry import TensorMeta

from ..runtime.jit import Out, inlined
from .codegen import element_pointer, emit_encode
from .loops import PREFETCH_DISTANCE, split_range
from .simd import LANES, Vector, prefetch, store


@functools.cache
def _cache_bytes() -> float:
    """The last level's size, where the system tells it."""
    with contextlib.suppress(OSError, ValueError):
        size = Path("/sys/devices/system/cpu/cpu0/cache/index3/size").read_text()
        return 1024 * int(size.strip().removesuffix("K"))
    return math.inf


def should_stream(x: TensorMeta, arrays: int, run: int = LANES) -> bool:
    """For a kernel that moves so many arrays like x, and writes `run` elements at a time."""
    return run % LANES == 0 and arrays * x.size * x.dtype.itemsize >= 0.75 * _cache_bytes()


@inlined
def split_vectors(size: int, part: int, parts: int) -> tuple[int, int]:
    """`split_range`, cut between whole vectors so that every part is aligned."""
    first, last = split_range(-(-size // LANES), part, parts)
    return min(first * LANES, size), min(last * LANES, size)


@intrinsic
def _try_stream(_: Any, target: Any, at: Any, vector: Any) -> Any:
    """Stores only at an aligned address, and says whether it did."""
    alignment = min(LANES * target.dtype.bitwidth // 8, 64)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, word = element_pointer(context, builder, target, *arguments[:2]), ir.IntType(64)
        low_bits = builder.and_(builder.ptrtoint(address, word), word(alignment - 1))
        is_aligned = builder.icmp_unsigned("==", low_bits, word(0))
        with builder.if_then(is_aligned):
            encoded = emit_encode(builder, arguments[2], target.dtype)
            pointer = builder.bitcast(address, encoded.type.as_pointer())
            hint = builder.module.add_metadata([ir.IntType(32)(1)])
            builder.store(encoded, pointer, align=alignment).set_metadata("nontemporal", hint)
        return is_aligned

    return types.boolean(target, types.int64, vector), emit


@inlined
def store_output(target: Out, at: int, count: int, vector: Vector, streams: bool) -> None:
    """`store`, for the next vector of an output that the kernel does not read again."""
    if not (streams and count == LANES and _try_stream(target, at, vector)):
        prefetch(target, at + PREFETCH_DISTANCE)
        store(target, at, count, vector)
