"""Runs an op on tensors' memory, through DLPack in both directions. Autograd is not involved."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack, to_dlpack

from placeops.registry import (
    Array,
    InvalidArgumentError,
    OpDef,
    Place,
    as_dtype,
    is_bfloat16,
    listed,
    reason_of,
    run_op,
    to_place,
)
from placeops.registry.backends import open_place
from placeops.registry.errors import brief

from .cuda import sharing_with_torch

Tensors: TypeAlias = Sequence[torch.Tensor | None]

_HOST = Place("cpu", 0)
_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__


def device_of(op: OpDef, inputs: Sequence[Any]) -> torch.device:
    """The one device of an op's inputs, which must be dense tensors or None."""
    devices = set()
    for name, value in zip(op.input_names, inputs, strict=True):
        if value is not None:
            if problem := _problem_with(value):
                raise InvalidArgumentError(f"{op.name}: {name} {problem}.")
            devices.add(value.device)
    if len(devices) > 1:
        raise InvalidArgumentError(
            f"{op.name}: the inputs live on different devices: {listed(sorted(map(str, devices)))}."
            "\nMove them to one with Tensor.to."
        )
    return devices.pop()


def _problem_with(value: Any) -> str | None:
    if not isinstance(value, torch.Tensor):
        return f"must be a torch tensor, got {brief(value)} ({type(value).__name__})"
    if value.is_nested:
        return "is a nested tensor; pass its parts one at a time"
    if value.layout is not torch.strided:
        return f"has layout {value.layout}; pass a dense tensor, as from to_dense()"
    if not (value.is_cpu or value.is_cuda):
        return f"is on the device {value.device}, but must be on cpu or cuda"
    if type(value).__torch_dispatch__ is not _PLAIN_DISPATCH:
        return f"is a {type(value).__name__}, whose values only torch's own ops can read"
    return None


def run_on_tensors(
    op: OpDef, inputs: Tensors, device: torch.device, keywords: Mapping[str, Any]
) -> Tensors:
    """One new tensor on `device`, or None, for each declared output."""
    if device.type == "cpu":
        return _run(op, inputs, keywords, _HOST, _to_numpy, _from_numpy)
    home = Place("gpu", device.index)
    open_place(home)
    with sharing_with_torch(device) as cupy:
        return _run(op, inputs, keywords, home, functools.partial(_to_cupy, cupy), _from_cupy)


def _run(
    op: OpDef,
    inputs: Tensors,
    keywords: Mapping[str, Any],
    home: Place,
    to_array: Callable[[torch.Tensor], Array],
    to_tensor: Callable[[Array], torch.Tensor],
) -> Tensors:
    arrays = []
    for name, tensor in zip(op.input_names, inputs, strict=True):
        try:
            arrays.append(None if tensor is None else to_array(_materialised(tensor)))
        except torch.OutOfMemoryError:
            raise
        except (BufferError, RuntimeError, TypeError) as error:
            raise InvalidArgumentError(
                f"{op.name}: {name} cannot be read: {reason_of(error)}"
            ) from error
    result = run_op(op.name, *arrays, **keywords)
    results = (result,) if len(op.outputs) == 1 else result
    if keywords["place"] is not None:
        results = [None if array is None else to_place(array, home) for array in results]
    if op.returns_view:  # torch would not know of the alias, and so would miss in-place edits
        results = [None if array is None else array.copy() for array in results]
    return [None if array is None else to_tensor(array) for array in results]


def _materialised(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor whose memory holds its values. DLPack knows nothing of torch's lazy forms."""
    if tensor.is_conj() or tensor.is_neg():
        return tensor.detach().resolve_conj().resolve_neg()
    if tensor.data_ptr() == tensor.storage_offset() * tensor.element_size() and tensor.numel():
        if not tensor._is_zerotensor():  # some of torch's derivatives give these
            raise BufferError("its storage has been freed")
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor


class _Exported:
    """A capsule in the form that NumPy takes. `Tensor.numpy` would forbid resizing for ever."""

    __slots__ = ("capsule",)

    def __init__(self, tensor: torch.Tensor) -> None:
        self.capsule = to_dlpack(tensor)

    def __dlpack__(self, /, **_: Any) -> Any:
        return self.capsule


def _to_numpy(tensor: torch.Tensor) -> Array:
    if tensor.dtype is torch.bfloat16:  # NumPy's DLPack lacks it, so it crosses as bits
        return np.from_dlpack(_Exported(tensor.view(torch.int16))).view(as_dtype("bfloat16"))
    return np.from_dlpack(_Exported(tensor))


def _from_numpy(array: Array) -> torch.Tensor:
    if not array.flags.carray:  # torch has neither negative strides nor read-only tensors
        array = array.copy()
    if is_bfloat16(array.dtype):
        return from_dlpack(array.view(np.int16).__dlpack__()).view(torch.bfloat16)
    return from_dlpack(array.__dlpack__())


def _to_cupy(cupy: Any, tensor: torch.Tensor) -> Array:
    return cupy.from_dlpack(to_dlpack(tensor))


def _from_cupy(array: Array) -> torch.Tensor:
    return from_dlpack(array if array.flags.c_contiguous else array.copy())
