"""Where an array lives, how other objects become arrays, and copies between places."""

import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .backends import (
    HOST,
    Place,
    get_backend,
    is_open,
    known_backends,
    load_plugins,
    open_place,
    opt_in_backend,
    opt_in_backends,
    parse_place,
)
from .dtypes import (
    COMPLEX_DTYPES,
    SAME,
    DType,
    as_dtype,
    is_complex,
    is_inexact,
    is_integral,
    rounded,
)
from .errors import InvalidArgumentError, NotFoundError, OutOfMemoryError, brief, reason_of, require
from .host_memory import require_host_memory
from .meta import Array, TensorMeta
from .observers import notify
from .schema import OpDef
from .storage import home, in_stored_dtype, storage_limit, stored_dtype, stores
from .symbolic import Symbolic, unreadable

_LITERALS = (list, tuple, bool, int, float, complex)
_DLPACK_HOST = (1, 3)  # kDLCPU, kDLCUDAHost


def locate(array: Any, named: Place | None = None) -> Place | None:
    """The place of a back end's own array, or None for any other object.

    An opt-in back end owns its arrays only in a call whose `named` place is on it.
    """
    if named is not None and (opted := opt_in_backend(named.device)) and opted.owns(array):
        return Place(opted.name, opted.index_of(array))
    if type(array) is np.ndarray:
        return HOST
    for backend in known_backends():
        if backend.owns(array):
            return Place(backend.name, backend.index_of(array))
    return None


def place_of(array: Any) -> Place:
    """Where an array lives."""
    place = locate(array) or locate(as_array("the array", array))
    assert place is not None
    return place


def is_literal(value: Any) -> bool:
    """Is this a nested list or Python number, which has no dtype or place of its own?"""
    return isinstance(value, _LITERALS) and not isinstance(value, np.generic)


def as_array(name: str, value: Any) -> Array:
    """The value as some back end's own array. Only a literal is copied."""
    if is_literal(value):
        return from_literal(name, value, None)
    if locate(value) is not None:
        return value
    if isinstance(value, Symbolic):
        raise unreadable(f"reading or moving {name}")
    load_plugins()
    if locate(value) is not None:
        return value
    variable = name if name.isidentifier() else "array"
    if _requires_grad(value):
        is_torch = isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))
        fix = "Use placeops.interop.torch.run_op, or pass" if is_torch else "Pass"
        raise InvalidArgumentError(
            f"{name} requires grad, and the result would not be tracked.\n"
            f"{fix} {variable}.detach()."
        )
    require(
        not _is_dask_collection(value),
        f"{name} is a Dask collection, and would be loaded whole.\n"
        f"Use placeops.interop.dask.run_op, or pass {variable}.compute().",
    )
    for backend in known_backends():
        try:
            adopted = backend.adopt(value)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InvalidArgumentError(f"{name} cannot be read: {reason_of(error)}") from error
        if adopted is not None:
            return adopted
    # `__array__` may copy from a device or load a whole file, so that is left to the caller.
    require(
        not hasattr(value, "__array__"),
        f"{name} is a {type(value).__name__}, which has no DLPack memory that a back end can read."
        f"\nPass numpy.asarray({variable}).",
    )
    raise InvalidArgumentError(
        f"{name} must be an array, a DLPack producer or a nested list of numbers, "
        f"got {brief(value)} ({type(value).__name__})."
    )


def _requires_grad(value: Any) -> bool:
    return getattr(value, "requires_grad", False) is True


def _is_dask_collection(value: Any) -> bool:
    """Asks Dask itself, since xarray's types have Dask's methods even when they hold NumPy data."""
    if not hasattr(type(value), "__dask_graph__") or "dask" not in sys.modules:
        return False
    return bool(sys.modules["dask"].is_dask_collection(value))


def _numbers_in(name: str, value: Any) -> NDArray[Any]:
    try:
        for element in _other_than_numbers(value):
            _require_readable(name, element)
        numbers = np.array(value)
        if numbers.dtype == object and all(type(each) in (int, float) for each in numbers.flat):
            numbers = numbers.astype(np.float64)  # integers beyond 64 bits
    except InvalidArgumentError:
        raise
    except (OverflowError, RecursionError, ValueError):
        numbers = np.array(None)
    except (RuntimeError, TypeError) as error:  # from an array in it, such as one on a device
        raise InvalidArgumentError(
            f"{name} is a list with an element that cannot be read: {reason_of(error)}"
        ) from error
    if not (numbers.dtype == bool or is_integral(numbers.dtype) or is_inexact(numbers.dtype)):
        raise InvalidArgumentError(
            f"{name} must be a nested list of numbers with rows of equal length, "
            f"got {brief(value)}."
        )
    return numbers


def _other_than_numbers(value: Any) -> Iterator[Any]:
    """The arrays and other objects in a nested list."""
    for each in value if isinstance(value, list | tuple) else ():
        if isinstance(each, list | tuple):
            yield from _other_than_numbers(each)
        elif not isinstance(each, int | float | np.generic):
            yield each


def _require_readable(name: str, element: Any) -> None:
    """Refuse what NumPy would read from a list at a cost or a loss, and without a word."""
    require(
        not _is_dask_collection(element),
        f"{name} is a list of Dask collections, and would be loaded whole.\n"
        "Join them with dask.array.stack, and use placeops.interop.dask.run_op.",
    )
    require(
        not _requires_grad(element),
        f"{name} holds a tensor that requires grad, and the result would not be tracked.\n"
        "Call detach() on it.",
    )
    require(
        not isinstance(getattr(type(element), "mask", None), property),  # pandas' is a method
        f"{name} holds a masked array, and no op reads a mask.\nCall filled(value) on it.",
    )


def _natural_dtype(numbers: NDArray[Any]) -> DType:
    return np.dtype(np.complex128 if is_complex(numbers.dtype) else np.float64)


def from_literal(name: str, value: Any, dtype: DType | None) -> NDArray[Any]:
    numbers = _numbers_in(name, value)
    dtype = _natural_dtype(numbers) if dtype is None else dtype
    require(
        not is_complex(numbers.dtype) or is_complex(dtype),
        f"{name} holds complex numbers, but must be {dtype}.",
    )
    with np.errstate(all="ignore"):
        array: NDArray[Any] = rounded(numbers, dtype)
        in_range = (np.isfinite(array) == np.isfinite(numbers)) & ((array == 0) == (numbers == 0))
    kept = in_range if is_inexact(dtype) else array == numbers
    require(np.all(kept), f"{name} holds a value that {dtype} cannot represent: {brief(value)}.")
    return array


def _adopt(name: str, value: Any, named: Place | None) -> tuple[Array, Place]:
    """The value as an array for a call on the place `named`, and where it is."""
    if place := locate(value, named):
        return value, place
    array = as_array(name, value)
    return array, place_of(array)


def adopt_inputs(
    op: OpDef, values: Sequence[Any], named: Place | None = None
) -> tuple[list[Array], list[Place]]:
    """One array or None per input, and the places of those that were given as arrays."""
    arrays, places = list(values), []
    for position, (name, value) in enumerate(zip(op.input_names, values, strict=True)):
        if name in op.shape_only and isinstance(value, TensorMeta):
            continue
        if not (value is None or is_literal(value)):
            arrays[position], place = _adopt(name, value, named)
            places += [] if name in op.shape_only else [place]
    return fill_literals(op, arrays), places


def fill_literals(op: OpDef, values: Sequence[Any]) -> list[Array]:
    """Turn nested lists into host arrays, in the dtypes that go with the other inputs."""
    if not any(map(is_literal, values)):
        return list(values)
    key = _key_dtype(op, values)
    return [
        from_literal(slot.name, value, None if key is None else slot.dtype.allowed(key)[0])
        if is_literal(value)
        else value
        for slot, value in zip(op.inputs, values, strict=True)
    ]


def _key_dtype(op: OpDef, values: Sequence[Any]) -> DType | None:
    """The first dtype that suits the op and every array. If none does, inference says why."""
    pairs = zip(op.inputs, values, strict=True)
    given = [(slot, as_dtype(x.dtype)) for slot, x in pairs if not (x is None or is_literal(x))]
    if op.key_position is None:
        return None
    key = values[op.key_position]
    if not is_literal(key):
        return as_dtype(key.dtype) if as_dtype(key.dtype).name in op.dtypes else None
    natural = _natural_dtype(_numbers_in(op.key, key))
    # The dtype of a mask or of indices says nothing of the key's.
    hints = [dtype.name for slot, dtype in given if is_inexact(dtype) or slot.dtype is SAME]
    for name in (*hints, natural.name, *op.dtypes):
        if name in op.dtypes and (not is_complex(natural) or name in COMPLEX_DTYPES):
            candidate = as_dtype(name)
            if all(dtype in slot.dtype.allowed(candidate) for slot, dtype in given):
                return candidate
    return None


def is_c_array(array: NDArray[Any], *, strided: bool = False) -> bool:
    flags = array.flags
    return flags.aligned and array.dtype.isnative and (strided or flags.c_contiguous)


def as_c_array(array: NDArray[Any]) -> NDArray[Any]:
    """A host array as aligned, native-order, row-major memory."""
    if is_c_array(array):
        return array
    require_host_memory(array.nbytes)  # a broadcast or mapped array takes none until now
    return np.array(array, as_dtype(array.dtype), order="C")


def move(array: Array, source: Place, target: Place, name: str = "an input") -> Array:
    """Copy an array to another place, by way of the host, in the dtype that is stored there."""
    dtype = stored_dtype(target.device, as_dtype(array.dtype))
    if not stores(target.device, dtype):
        raise NotFoundError(storage_limit(target.device, [dtype.name]))

    def copy() -> Array:
        if source != HOST:
            require_host_memory(math.prod(array.shape) * array.dtype.itemsize)
        host = array if source == HOST else get_backend(source.device).to_numpy(array)
        host = in_stored_dtype(name, host, target.device)
        return get_backend(target.device).from_numpy(as_c_array(host), target.index)

    return notify("on_copy", copy, array, source, target)


def _opt_in_accelerator(array: Any) -> Place | None:
    """The place of a device array whose opt-in back end is open; gpu would need CuPy for it."""
    if locate(array) or _requires_grad(array):
        return None
    for name in list(opt_in_backends):
        if is_open(name) and (place := locate(array, Place(name))):
            return None if array.__dlpack_device__()[0] in _DLPACK_HOST else place
    return None


def to_place(array: Any, place: str | Place) -> Array:
    """The array on `place`: itself if it is there, or else a copy."""
    target = parse_place(place)
    open_place(target)
    named = target if target != HOST else _opt_in_accelerator(array)
    own, source = _adopt("the array", array, named)
    if source == target:
        return own
    if target != HOST and (limit := storage_limit(target.device, [as_dtype(own.dtype).name])):
        raise NotFoundError(f"{limit}\nto_place never casts; convert the array yourself.")
    try:
        return move(own, source, target)
    except MemoryError as error:
        raise OutOfMemoryError(f"cannot copy to {target}: {reason_of(error)}") from error


def as_input(array: NDArray[Any], place: str | Place) -> Array:
    """A host array as a Program on the place holds it: there, narrowed, or still on the host."""
    target = parse_place(place)
    open_place(target)
    prepare = preparation(array, target, strided=True)
    return prepare(array) if prepare else array


def to_numpy(array: Any) -> NDArray[Any]:
    """The array on the host: itself if it is there, or else a copy."""
    host: NDArray[Any] = to_place(array, HOST)
    return host


def preparation(
    source: Any,
    target: Place,
    *,
    strided: bool = False,
    named: Place | None = None,
    name: str = "an input",
) -> Callable[[Array], Array] | None:
    """The function that makes arrays like this one fit for a kernel, or None if they already are.

    A Place stands for a contiguous array there. What the target cannot store is for a fallback.
    """
    place = source if isinstance(source, Place) else locate(source, named) or place_of(source)
    if place != target and source is not place:
        target = home(target, stored_dtype(target.device, as_dtype(source.dtype)))
    if place != target:
        return functools.partial(move, source=place, target=target, name=name)
    if source is place:
        return None
    if place == HOST:
        return None if is_c_array(source, strided=strided) else as_c_array
    backend = get_backend(place.device)
    # With `layout_of`, contiguity is part of the signature.
    return (
        None
        if strided or (backend.layout_of and backend.layout_of(source)[3])
        else backend.contiguous
    )
