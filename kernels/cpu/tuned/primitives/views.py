"""Lets a primitive take arrays that are not contiguous. Strides here count elements."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

from placeops.registry import Array, Shape, StagedCall, TensorMeta, require_host_memory

from .strided import copy_view

Kernel: TypeAlias = Callable[..., Array]


def with_any_strides(packed: StagedCall, stage: Callable[..., Kernel]) -> StagedCall:
    """`packed` for contiguous inputs, which are all that `write` gets, or else `stage(*strides)`.

    A signature has no strides, so those plans are made at a call.
    """
    run_packed, staged = packed.run, None

    def run(*inputs: Array) -> Array:
        nonlocal staged
        for x in inputs:
            if not x.flags.c_contiguous:
                staged = staged or functools.lru_cache(maxsize=8)(stage)
                return staged(*map(_strides_of, inputs))(*inputs)
        return run_packed(*inputs)

    return StagedCall(run, packed.write, packed.is_recordable)


def _strides_of(x: Array) -> Shape:
    return tuple(
        step // x.itemsize * (size > 1) for size, step in zip(x.shape, x.strides, strict=True)
    )


def packer(x: TensorMeta, strides: Sequence[int]) -> Kernel:
    """Makes contiguous copies of such views."""
    copy = copy_view(x, strides)

    def pack(view: Array) -> Array:
        require_host_memory(view.nbytes)  # a broadcast or mapped array takes none until now
        return copy.run(view)

    return pack
