"""A checked call without its tensors, and InferShape on torch tensors."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from placeops.registry import HALF_DTYPES, DType, OpDef, TensorMeta, as_dtype
from placeops.registry.internal import Inferred, SymbolicSize, infer, name_in_errors

Tensors: TypeAlias = Sequence[Any]
"""A tensor or None for each input, or each output."""

SymbolicSize.register(torch.SymInt)
_HALF_DTYPES = tuple(getattr(torch, name) for name in HALF_DTYPES)


@dataclass(slots=True)  # no tuple, which torch.func would take apart
class Call:
    op: OpDef
    attrs: Mapping[str, Any]
    options: Mapping[str, str | None]
    """The options place, variant and fallback."""
    outputs: Sequence[str]

    def infer(self, inputs: Tensors) -> Inferred:
        """Runs InferShape. Outputs that are not wanted are None, and sizes may be symbolic."""
        found = inferred(self.op, inputs, self.attrs)
        pairs = zip(found.op.output_names, found.outputs, strict=True)
        return found._replace(
            outputs=tuple(x if name in self.outputs else None for name, x in pairs)
        )


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> DType:
    return as_dtype(dtype)


def torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)


def is_half_tensor(tensor: torch.Tensor) -> bool:
    return tensor.dtype in _HALF_DTYPES


def meta_of(tensor: torch.Tensor) -> TensorMeta:
    shape = map(int, tensor.shape) if torch.jit.is_tracing() else tensor.shape  # there, tensors
    return TensorMeta(shape, numpy_dtype(tensor.dtype))


def inferred(op: OpDef, inputs: Tensors, attrs: Mapping[str, Any]) -> Inferred:
    with name_in_errors(op):
        metas = tuple(None if each is None else meta_of(each) for each in inputs)
        try:
            return infer(op, metas, attrs)
        except TypeError:
            # An InferShape may need plain integers. torch then compiles for each size, as it
            # does for any code that reads one.
            metas = tuple(each and TensorMeta(map(int, each.shape), each.dtype) for each in metas)
            return infer(op, metas, {name: specialized(x) for name, x in attrs.items()})


def specialized(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(specialized, value))
    return int(value) if isinstance(value, torch.SymInt) else value


def device_of(inputs: Tensors) -> torch.device:
    return next(each for each in inputs if each is not None).device


def stand_in(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A placeholder of one element, expanded, for an input of which only the shape is read."""
    return torch.empty((), dtype=dtype, device=device).expand(shape)
