"""Allocates outputs where they are cheapest to fill."""

import contextlib
import ctypes
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from placeops.registry import Array, DType, StagedCall, TensorMeta

FLOAT32 = np.dtype(np.float32)
CACHE_LINE = 64
_WORTH_ALIGNING = 256 * 1024
_HUGE_PAGE = 2 * 1024 * 1024
_FRESHLY_MAPPED = 6 * _HUGE_PAGE
"""From about this size malloc tends to give freed blocks back, so that every page faults anew."""
_may_pad = ContextVar("may_pad", default=True)


@contextlib.contextmanager
def unpadded(debug_allocator: contextlib.AbstractContextManager[None]) -> Iterator[None]:
    """Under the checker's allocator, spare bytes would hide a write past an output's end."""
    with debug_allocator:
        token = _may_pad.set(False)
        yield
        _may_pad.reset(token)  # after an error, the checker drops this whole context


def aligned(shape: tuple[int, ...], dtype: DType, alignment: int = CACHE_LINE) -> Array:
    if not _may_pad.get():
        return np.empty(shape, dtype)
    block = np.empty(math.prod(shape) * dtype.itemsize + alignment, np.uint8)
    address = ctypes.addressof(
        ctypes.c_char.from_buffer(block.data)
    )  # `block.ctypes` is far slower
    return np.ndarray(shape, dtype, block, -address % alignment)


def allocator(meta: TensorMeta | None, dtype: DType) -> Callable[[], Array]:
    """Makes uninitialized outputs, or empty arrays of `dtype` for one that is not wanted.

    Stores that straddle cache lines cost double. NumPy asks for huge pages, but gets them only
    between huge-page boundaries, and the small pages at either end would fault 512 times as often.
    """
    if meta is None:
        return functools.partial(np.empty, 0, dtype)
    size = meta.size * meta.dtype.itemsize
    if size < _WORTH_ALIGNING:
        return functools.partial(np.empty, meta.shape, meta.dtype)
    alignment = _HUGE_PAGE if size >= _FRESHLY_MAPPED else CACHE_LINE
    return functools.partial(aligned, meta.shape, meta.dtype, alignment)


def with_output(
    meta: TensorMeta, write: Callable[..., None], *, is_recordable: bool = False
) -> StagedCall:
    """The whole kernel, if `write` takes the inputs and then the one output."""
    new_out = allocator(meta, meta.dtype)

    def run(*inputs: Array) -> Array:
        out = new_out()
        write(*inputs, out)
        return out

    return StagedCall(run, write, is_recordable)


def with_first_output(
    outputs: Sequence[TensorMeta], write: Callable[..., Any], *, is_recordable: bool = False
) -> StagedCall:
    """`with_output` for an op with several outputs, of which only the first is wanted."""
    new_out, others = allocator(outputs[0], outputs[0].dtype), (None,) * (len(outputs) - 1)

    def run(*inputs: Array) -> tuple[Array, ...]:
        out = new_out()
        write(*inputs, out)
        return out, *others

    return StagedCall(run, write, is_recordable)


def as_outputs(totals: Iterable[Array], outputs: Sequence[TensorMeta | None]) -> list[Array]:
    """Round each flat sum to its output's dtype, in that output's shape."""
    with np.errstate(all="ignore"):
        pairs = zip(totals, outputs, strict=True)
        return [m and total.astype(m.dtype, copy=False).reshape(m.shape) for total, m in pairs]
