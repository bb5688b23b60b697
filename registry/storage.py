"""What a device stores. It is handed nothing else, and int32 stands in where it lacks int64."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .attrs import DTypeAttr
from .backends import HOST, Place, get_backend
from .dtypes import ANY, DTYPES, DType
from .errors import listed, require
from .inference import Inferred, Metas, infer_outputs
from .meta import TensorMeta
from .schema import Slot

INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)


def stores(device: str, dtype: DType | str) -> bool:
    names = get_backend(device).dtypes
    return names is None or (dtype if isinstance(dtype, str) else dtype.name) in names


def narrows(device: str) -> bool:
    """Does the device hold int64 values as int32?"""
    return not stores(device, "int64") and stores(device, "int32")


def stored_dtype(device: str, dtype: DType) -> DType:
    return INT32 if narrows(device) and dtype.name == "int64" else dtype


def home(place: Place, dtype: DType) -> Place:
    """Where a value that is meant for a place lives: on the host, if the place cannot store it."""
    return place if stores(place.device, dtype) else HOST


def in_stored_dtype(name: str, values: NDArray[Any], device: str) -> NDArray[Any]:
    """A host array as it is, or as int32 where that stands in for its int64."""
    if stored_dtype(device, values.dtype) == values.dtype:
        return values
    for end in (values.min(initial=0), values.max(initial=0)):
        require(
            -(2**31) <= end < 2**31,
            f"{name} holds {end}, which is out of range for int32, and {device} stores no int64.",
        )
    return values.astype(INT32, order="C")


def as_stored(call: Inferred, device: str) -> Inferred:
    """The call as a device gets it, with int32 indices if it has no int64.

    An index is a tensor whose slot takes either, and that does not key the op.
    """
    if not narrows(device):
        return call
    op, attrs = call.op, call.attrs

    def is_index(slot: Slot) -> bool:
        takes_both = {INT32, INT64} <= {*slot.dtype.allowed(call.dtype)}
        return takes_both and slot.dtype is not ANY and slot.name != op.key

    def narrowed(slots: Sequence[Slot], metas: Metas) -> Metas:
        return tuple(
            TensorMeta(x.shape, INT32) if x and x.dtype == INT64 and is_index(slot) else x
            for slot, x in zip(slots, metas, strict=True)
        )

    inputs, outputs = narrowed(op.inputs, call.inputs), narrowed(op.outputs, call.outputs)
    if outputs != call.outputs:
        asking = (x.name for x in op.attrs if isinstance(x, DTypeAttr) and attrs[x.name] == "int64")
        attrs = attrs | dict.fromkeys(asking, "int32")
        infer_outputs(op, call.dtype, inputs, attrs)  # which refuses an axis too long for int32
    return call._replace(inputs=inputs, attrs=attrs, outputs=outputs)


def unstored(call: Inferred, device: str) -> list[str]:
    """The dtypes of a call's arrays that the device cannot hold."""
    if get_backend(device).dtypes is None:
        return []
    pairs = zip(call.op.input_names, call.inputs, strict=True)
    arrays = [*(x for name, x in pairs if name not in call.op.shape_only), *call.outputs]
    return sorted({x.dtype.name for x in arrays if x and not stores(device, x.dtype)})


def storage_limit(device: str, dtypes: Iterable[str]) -> str:
    """A sentence on those of the dtypes that a device cannot hold, or else an empty string."""
    if not (absent := sorted({x for x in dtypes if not stores(device, x)})):
        return ""
    held = [x for x in DTYPES if stores(device, x)]
    return f"{device} stores no {' or '.join(absent)}, only {listed(held, most=len(held))}."
