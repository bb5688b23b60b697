"""Reads NAME.pdiparams, which has one unnamed record for each parameter, sorted by name."""

import math
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from placeops.program.storage import mapped
from placeops.registry import InvalidArgumentError, OutOfMemoryError, TensorMeta, require

from ..graph import text
from ..lfs import refuse_lfs_pointer
from .encoding import MAX_RANK
from .program_desc import tensor_desc
from .wire import Message

_HEADER = struct.Struct("<IQII")  # version, levels of detail, version, size of the TensorDesc
_MAX_DESC_BYTES = 11 * (1 + MAX_RANK)  # a tag and a varint, for the dtype and for each size
_MISMATCH = "It is damaged, or belongs to another model."


def read_weights(path: Path, parameters: Mapping[str, TensorMeta]) -> dict[str, NDArray[Any]]:
    if not parameters and not path.exists():  # Paddle writes none then
        return {}
    require(path.is_file(), f"its weights should be in {text(path.name)}, which is not a file.")
    refuse_lfs_pointer(path, f"its weights file {text(path.name)}")
    with path.open("rb") as file:
        size, starts = path.stat().st_size, {}
        # Every record is checked against the program and the file's size before any is read.
        for name, meta in sorted(parameters.items()):
            _check_record(file, name, meta)
            starts[name] = file.tell()
            length = math.prod(meta.shape) * meta.dtype.itemsize
            require(
                length <= size - starts[name],
                f"the weights file is cut short.\n{text(name)} needs {length:,} bytes, "
                f"and {size - starts[name]:,} are left.",
            )
            file.seek(length, 1)
        extra = size - file.tell()
        require(
            not extra,
            f"the weights file has {extra:,} bytes after the last parameter.\n{_MISMATCH}",
        )
        return {
            name: mapped(_array(file, at, name, parameters[name])) for name, at in starts.items()
        }


def _check_record(file: BinaryIO, name: str, meta: TensorMeta) -> None:
    def take(count: int) -> bytes:
        data = file.read(count)
        require(len(data) == count, f"the weights file ends before {text(name)}.\n{_MISMATCH}")
        return data

    invalid = f"the weights file has no valid record for {text(name)}.\n{_MISMATCH}"
    *zeros, length = _HEADER.unpack(take(_HEADER.size))
    require(not any(zeros) and length <= _MAX_DESC_BYTES, invalid)
    described = take(length)
    try:
        dtype, shape = tensor_desc(Message(described))
    except InvalidArgumentError:
        raise InvalidArgumentError(invalid) from None
    require(
        (dtype, tuple(shape)) == (meta.dtype.name, meta.shape),
        f"{text(name)} is {meta.dtype}{list(meta.shape)} in the program, "
        f"but {dtype}{shape} in the weights file.\n{_MISMATCH}",
    )


def _array(file: Any, start: int, name: str, meta: TensorMeta) -> NDArray[Any]:
    try:
        array = np.empty(meta.shape, meta.dtype)
    except MemoryError as error:
        raise OutOfMemoryError(f"the host has no room for {text(name)}: {error}") from error
    except ValueError as error:  # no elements, but other sizes whose product overflows
        raise InvalidArgumentError(
            f"{text(name)} has the impossible shape {meta.shape}."
        ) from error
    raw = array.reshape(-1).view(np.uint8)
    file.seek(start)
    require(file.readinto(raw) == raw.size, "the weights file changed while it was read.")
    require(meta.dtype != bool or raw.max(initial=0) <= 1, f"{text(name)} holds invalid bools.")
    return array
