"""Runs an op on tensors' memory, through DLPack in both directions. Autograd is not involved."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack, to_dlpack

from placeops.kernels.common import materialised
from placeops.registry import (
    Array,
    InvalidArgumentError,
    OpDef,
    OutOfMemoryError,
    Place,
    TensorMeta,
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


class TorchOutOfMemoryError(OutOfMemoryError, torch.OutOfMemoryError):
    """Code that retries with a smaller batch catches torch's error, and must see ours too."""


def device_of(op: OpDef, inputs: Sequence[Any]) -> torch.device:
    """The one device of an op's inputs, which must be dense tensors or None."""
    devices = set()
    for name, value in zip(op.input_names, inputs, strict=True):
        if value is not None and not (name in op.shape_only and isinstance(value, TensorMeta)):
            if problem := _problem_with(value):
                raise InvalidArgumentError(f"{op.name}: {name} {problem}.")
            devices.add(value.device)
    if len(devices) > 1:
        raise InvalidArgumentError(
            f"{op.name}: the inputs live on different devices: {listed(sorted(map(str, devices)))}."
            "\nMove them to one with Tensor.to."
        )
    return devices.pop()


def meta_of(tensor: torch.Tensor) -> TensorMeta:
    return TensorMeta(tensor.shape, str(tensor.dtype).removeprefix("torch."))


def metas_of_tensors(op: OpDef, inputs: Tensors) -> tuple[TensorMeta | None, ...]:
    device_of(op, inputs)
    return tuple(None if each is None else meta_of(each) for each in inputs)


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
    try:
        if device.type == "cpu":
            return _run(op, inputs, keywords, _HOST, _to_numpy, _from_numpy)
        home = Place("gpu", device.index)
        open_place(home)
        with sharing_with_torch(device) as cupy:
            return _run(op, inputs, keywords, home, functools.partial(_to_cupy, cupy), _from_cupy)
    except MemoryError as error:
        message = str(error) if isinstance(error, OutOfMemoryError) else reason_of(error)
        message = message.removeprefix(f"{op.name}: ")
        raise TorchOutOfMemoryError(f"{op.name}: {message}") from error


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
            arrays.append(
                to_array(materialised(tensor)) if isinstance(tensor, torch.Tensor) else tensor
            )
        except (BufferError, RuntimeError, TypeError) as error:
            raise InvalidArgumentError(
                f"{op.name}: {name} cannot be read: {reason_of(error)}"
            ) from error
    results = list(op.unpack(run_op(op, *arrays, **keywords)).values())
    if keywords["place"] is not None:
        results = [None if array is None else to_place(array, home) for array in results]
    if op.returns_view:  # torch would not know of the alias, and so would miss in-place edits
        results = [None if array is None else _copy(array) for array in results]
    return [None if array is None else to_tensor(array) for array in results]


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
    return from_dlpack(array if array.flags.c_contiguous else _copy(array))


def _copy(array: Array) -> Array:
    return array.astype(array.dtype, order="C")  # CuPy's `copy` may create a context on GPU 0
