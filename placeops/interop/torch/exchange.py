"""Runs an op on tensors' own memory. Autograd and torch's dispatcher are not involved."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.autograd.forward_ad import unpack_dual
from torch.overrides import has_torch_function
from torch.utils.dlpack import to_dlpack

from placeops.kernels.common import materialized
from placeops.kernels.cpu.dlpack import from_capsule
from placeops.kernels.cpu.threads import borrowed_threads, loaded_openmp
from placeops.kernels.cuda.float8 import row_major_copy
from placeops.libraries import tensor_sharing
from placeops.registry import (
    Array,
    InvalidArgumentError,
    OutOfMemoryError,
    Place,
    get_backend,
    infer_shape,
    reason_of,
    run_op,
    to_place,
)
from placeops.registry.internal import HOST, narrows, open_place, parse_place

from . import cuda
from .call import Call, Tensors, device_of, meta_of

PLAIN_TYPES = frozenset({torch.Tensor, torch.nn.Parameter})
_OPENMP = loaded_openmp()
"""torch's OpenMP runtime. Kernels borrow its threads, which would otherwise spin on our cores."""

_PROBE = torch.empty(0, device="cpu")
_ITEM_BYTES = 16
"""The largest element size. A tensor with no memory has only its offset for an address."""


class TorchOutOfMemoryError(OutOfMemoryError, torch.OutOfMemoryError):
    """Our error and torch's in one, so that code which retries with a smaller batch catches it."""


def in_dual_level() -> bool:
    """Is forward-mode AD on, so that tensors may have tangents? Then `unpack_dual` gives a view."""
    try:
        return unpack_dual(_PROBE)[0] is not _PROBE
    except RuntimeError:  # it tried to make one, which a torch op's kernel may not
        return True


def is_traced(inputs: Any) -> bool:
    """Is a tracer or tensor subclass waiting to see each op? All but jit use __torch_function__."""
    return bool(has_torch_function(inputs) or torch.jit.is_tracing())


def is_wrapper(x: Any) -> bool:
    """Is x one of the wrappers that vmap and torch.func.grad put around a tensor?"""
    try:
        if type(x) is torch.Tensor:
            x.untyped_storage()
    except (NotImplementedError, RuntimeError):
        return True
    return False


def have_memory(inputs: Tensors) -> bool:
    """May a kernel read the inputs directly? Fake, meta and torch.func tensors have no memory."""
    tensors = [each for each in inputs if each is not None]
    try:
        return not is_traced(tensors) and all(
            type(x) in PLAIN_TYPES and (x.data_ptr() or not (x.numel() or x.is_meta))
            for x in tensors
        )
    except RuntimeError:
        return False


def host_arrays(inputs: Sequence[Any]) -> list[Array] | None:
    """NumPy views of the inputs, if all are plain cpu tensors and torch need not see the call."""
    if is_traced(inputs) or in_dual_level():
        return None
    arrays, is_recording = list[Array](), torch.is_grad_enabled()
    try:
        for x in inputs:
            if x is None:
                arrays.append(x)
            elif type(x) not in PLAIN_TYPES or (is_recording and x.requires_grad):
                return None
            elif x.data_ptr() > x.storage_offset() * _ITEM_BYTES and not (
                x.is_neg() or x.is_conj()
            ):
                arrays.append(from_capsule(to_dlpack(x)))
            else:  # its storage may have been freed, or not hold its values
                return None
    except (BufferError, RuntimeError, TypeError, ValueError):  # the full checks will say why
        return None
    return arrays


def as_torch_kernel(name: str, run: Callable[..., Any], /, *arguments: Any) -> Any:
    """`run(*arguments)` on torch's threads, and with torch's error if memory runs out."""
    outer = borrowed_threads.get()
    try:
        borrowed_threads.set(_OPENMP)  # within the `try`, in case Ctrl-C comes next
        return run(*arguments)
    except MemoryError as error:
        message = str(error) if isinstance(error, OutOfMemoryError) else reason_of(error)
        prefix = f"{name}: "
        raise TorchOutOfMemoryError(prefix + message.removeprefix(prefix)) from error
    finally:
        borrowed_threads.set(outer)


def run_on_tensors(call: Call, inputs: Tensors) -> Any:
    """One new tensor on the inputs' device, or None, for each output."""
    return as_torch_kernel(call.op.name, _run_on_device, call, inputs)


def home_of(device: torch.device) -> Place:
    """The place that shares a torch device's memory."""
    return Place("gpu", device.index or 0) if device.type == "cuda" else HOST


def shared_with(device: torch.device) -> AbstractContextManager[Any]:
    """A block in which our kernels run on torch's stream, and with its memory."""
    if device.type == "cpu":
        return nullcontext()
    open_place(home_of(device))
    return cuda.sharing_with_torch(device)


def as_array(tensor: torch.Tensor) -> Array:
    """A view. On cpu it is by DLPack, since after `Tensor.numpy` no tensor can be resized."""
    tensor = materialized(tensor)
    return cuda.to_cupy(_cupy(), tensor) if tensor.is_cuda else from_capsule(to_dlpack(tensor))


def as_tensor(array: Array, device: torch.device) -> torch.Tensor:
    return cuda.from_cupy(array, device) if device.type == "cuda" else from_numpy(array)


def _cupy() -> Any:
    backend: Any = get_backend("gpu")
    return backend.cupy


def _run_on_device(call: Call, inputs: Tensors) -> Tensors:
    if (device := device_of(inputs)).type not in ("cpu", "cuda"):
        raise InvalidArgumentError(
            f"{call.op.name}: its inputs are on {device}, but must be on cpu, cuda or meta."
        )
    with shared_with(device):
        return _run(call, inputs, device)


def _run(call: Call, inputs: Tensors, device: torch.device) -> Tensors:
    op, arrays, home = call.op, [], home_of(device)
    for name, x in zip(op.input_names, inputs, strict=True):
        try:
            is_read = name not in op.shape_only
            arrays.append(None if x is None else as_array(x) if is_read else meta_of(x))
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InvalidArgumentError(
                f"{op.name}: {name} cannot be read: {reason_of(error)}\nIts dtype is {x.dtype}."
            ) from error
    result = run_op(op, *arrays, outputs=call.outputs, **call.options, **call.attrs)
    results = list(op.unpack(result).values())
    if call.options["place"] is not None:
        results = [None if array is None else to_place(array, home) for array in results]
        if narrows(parse_place(call.options["place"]).device):  # torch has been promised int64
            metas = op.unpack(infer_shape(op, *arrays, outputs=call.outputs, **call.attrs)).values()
            pairs = zip(results, metas, strict=True)
            results = [x if x is None else x.astype(meta.dtype, copy=False) for x, meta in pairs]
    if op.returns_view:  # torch would not know of the alias, and so would miss in-place edits
        results = [None if x is None else row_major_copy(x) for x in results]
    return [None if array is None else as_tensor(array, device) for array in results]


from_numpy = functools.partial(tensor_sharing, torch)
