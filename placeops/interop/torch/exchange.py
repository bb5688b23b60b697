"""Runs an op on tensors' own memory. Autograd and torch's dispatcher are not involved."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.autograd.forward_ad import unpack_dual
from torch.overrides import has_torch_function
from torch.utils.dlpack import to_dlpack

from placeops.kernels.common import materialised
from placeops.kernels.cpu.threads import borrowed_threads, loaded_openmp
from placeops.registry import (
    Array,
    InvalidArgumentError,
    OpDef,
    OutOfMemoryError,
    Place,
    as_dtype,
    reason_of,
    run_op,
    to_place,
)
from placeops.registry.internal import open_place

from . import cuda
from .call import Call, Tensors, device_of, meta_of

PLAIN_TYPES = frozenset({torch.Tensor, torch.nn.Parameter})
OPENMP = loaded_openmp()
"""torch's. Its idle threads spin, and would take the cores from ours, so kernels run on them."""

_HOST = Place("cpu", 0)
_ANY = torch.empty(0, device="cpu")


class TorchOutOfMemoryError(OutOfMemoryError, torch.OutOfMemoryError):
    """Code that retries with a smaller batch catches torch's error, and must see ours too."""

    @classmethod
    def of(cls, op: OpDef, error: MemoryError) -> "TorchOutOfMemoryError":
        message = str(error) if isinstance(error, OutOfMemoryError) else reason_of(error)
        return cls(f"{op.name}: {message.removeprefix(f'{op.name}: ')}")


def in_dual_level() -> bool:
    """May a tensor have a tangent? Only then does `unpack_dual` make a view."""
    try:
        return unpack_dual(_ANY)[0] is not _ANY
    except RuntimeError:  # it tried to, below autograd
        return True


def is_watched(inputs: Any) -> bool:
    """Must torch see each op? Every tracer but jit's is a torch function mode."""
    return bool(has_torch_function(inputs) or torch.jit.is_tracing())


def is_wrapper(x: Any) -> bool:
    """Is it one of those that vmap and torch.func.grad put around a tensor?"""
    try:
        if type(x) is torch.Tensor:
            x.untyped_storage()
    except (NotImplementedError, RuntimeError):
        return True
    return False


def have_memory(inputs: Tensors) -> bool:
    """May a kernel just read them? Fake and meta tensors, and those of torch.func, have none."""
    tensors = [each for each in inputs if each is not None]
    try:
        return not is_watched(tensors) and all(
            type(x) in PLAIN_TYPES and (x.data_ptr() or not (x.numel() or x.is_meta))
            for x in tensors
        )
    except RuntimeError:
        return False


def run_on_tensors(call: Call, inputs: Tensors) -> Tensors:
    """One new tensor on the inputs' device, or None, for each output."""
    device, token = device_of(inputs), borrowed_threads.set(OPENMP)
    try:
        if device.type == "cpu":
            return _run(call, inputs, _HOST, to_numpy, from_numpy)
        if device.type != "cuda":
            raise InvalidArgumentError(
                f"{call.op.name}: its inputs are on {device}, but must be on cpu, cuda or meta."
            )
        open_place(home := Place("gpu", device.index))
        with cuda.sharing_with_torch(device) as cupy:
            to_array = functools.partial(cuda.to_cupy, cupy)
            return _run(call, inputs, home, to_array, lambda x: cuda.from_cupy(x, device))
    except MemoryError as error:
        raise TorchOutOfMemoryError.of(call.op, error) from error
    finally:
        borrowed_threads.reset(token)


def _run(
    call: Call,
    inputs: Tensors,
    home: Place,
    to_array: Callable[[torch.Tensor], Array],
    to_tensor: Callable[[Array], torch.Tensor],
) -> Tensors:
    op, arrays = call.op, []
    for name, x in zip(op.input_names, inputs, strict=True):
        try:
            is_read = name not in op.shape_only
            arrays.append(
                None if x is None else to_array(materialised(x)) if is_read else meta_of(x)
            )
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InvalidArgumentError(
                f"{op.name}: {name} cannot be read: {reason_of(error)}\nIts dtype is {x.dtype}."
            ) from error
    result = run_op(op, *arrays, outputs=call.outputs, **call.options, **call.attrs)
    results = list(op.unpack(result).values())
    if call.options["place"] is not None:
        results = [None if array is None else to_place(array, home) for array in results]
    if op.returns_view:  # torch would not know of the alias, and so would miss in-place edits
        results = [None if x is None else x.astype(x.dtype, order="C") for x in results]
    return [None if array is None else to_tensor(array) for array in results]


class _Exported:
    """A capsule in the form that NumPy takes. `Tensor.numpy` would forbid resizing for ever."""

    __slots__ = ("capsule",)
    capsule: Any

    def __dlpack__(self, /, **_: Any) -> Any:
        return self.capsule


def to_numpy(tensor: torch.Tensor) -> Array:
    if tensor.dtype is torch.bfloat16:  # NumPy's DLPack lacks it, so it crosses as bits
        return to_numpy(tensor.view(torch.int16)).view(as_dtype("bfloat16"))
    exported = _Exported()
    exported.capsule = to_dlpack(tensor)
    return np.from_dlpack(exported)


def from_numpy(array: Array) -> torch.Tensor:
    flags = array.flags
    if not flags.carray and not (flags.behaved and min(array.strides) > 0):
        array = array.copy()  # torch has neither negative strides nor read-only tensors
    try:
        return torch.from_numpy(array)
    except TypeError:
        if array.dtype.name != "bfloat16":
            raise
    bits = torch.from_numpy(array.view(np.int16))
    # Not a view, which could not be edited in place once an autograd.Function has returned it.
    out = torch.empty(0, dtype=torch.bfloat16, device="cpu")
    return out.set_(bits.untyped_storage(), 0, bits.shape, bits.stride())
