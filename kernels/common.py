"""Small things that several back ends need."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np

from placeops.registry import Array, Context, OutOfMemoryError, reason_of, require_host_memory

T = TypeVar("T")


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@contextlib.contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Ctrl-C can leave the block to be ended by the collector, which is in another context."""
    token = variable.set(value)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            variable.reset(token)


def require_room_to_widen(*tensors: Array) -> None:
    """Hold the float32 copies of 16-bit arrays or TensorMetas to the host's free memory."""
    require_host_memory(sum(4 * x.size for x in tensors if x is not None and x.dtype.itemsize == 2))


def all_zeros(ctx: Context) -> Callable[..., Any]:
    """The kernel for an empty input, whose every sum is 0."""
    if isinstance(ctx.outputs, tuple):
        return lambda *_: tuple(meta and np.zeros(meta.shape, meta.dtype) for meta in ctx.outputs)
    return lambda *_: np.zeros(ctx.outputs.shape, ctx.outputs.dtype)


def materialised(foreign: Any) -> Any:
    """An array whose memory holds its values. DLPack knows nothing of torch's lazy tensors."""
    torch: Any = sys.modules.get("torch")
    is_tensor = isinstance(foreign, getattr(torch, "Tensor", ()))
    if not is_tensor or foreign.layout != torch.strided:
        return foreign
    try:
        if foreign.data_ptr() == foreign.storage_offset() * foreign.itemsize and foreign.numel():
            if not foreign._is_zerotensor():  # some of torch's derivatives give these
                raise BufferError("its storage has been freed")
            return torch.zeros(foreign.shape, dtype=foreign.dtype, device=foreign.device)
        if foreign.is_conj() or foreign.is_neg():
            return foreign.detach().resolve_conj().resolve_neg()
    except torch.OutOfMemoryError as error:
        raise OutOfMemoryError(f"cannot evaluate a lazy tensor: {reason_of(error)}") from error
    return foreign
