"""Reads TensorProtos as arrays. Each size is checked against the file before any allocation."""

import hashlib
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, numpy_helper

from placeops.program.storage import mapped
from placeops.registry import DType, NotFoundError, as_dtype, require, require_host_memory
from placeops.registry.internal import brief

from ..graph import text
from ..lfs import refuse_lfs_pointer
from .entries import ELEMENT_TYPES
from .quantization import INT4_TYPES

MAX_RANK = 32


def dtype_of(code: int) -> DType:
    if code not in ELEMENT_TYPES:
        is_known = code in TensorProto.DataType.values()
        name = TensorProto.DataType.Name(code).lower() if is_known else f"number {code}"
        raise NotFoundError(f"dtype {name}")
    return as_dtype(ELEMENT_TYPES[code])


def _shape_of(proto: TensorProto) -> tuple[int, ...]:
    shape = tuple(proto.dims)
    require(
        len(shape) <= MAX_RANK and min(shape, default=0) >= 0,
        f"the tensor {text(proto.name)} has the shape {brief(shape)}.\n"
        f"No size may be negative, and the limit is {MAX_RANK} axes.",
    )
    return shape


class TensorReader:
    def __init__(self, model: Path) -> None:
        self._folder = Path(os.path.realpath(model.parent))
        self._store = Path(os.path.realpath(model)).parent
        """In a hub's cache, the model and its data are both links into one other folder."""
        self._shared: dict[tuple[Any, ...], NDArray[Any]] = {}
        self._bytes_read: dict[tuple[int, int], int] = {}
        self._digests: dict[Path, str] = {}

    def __call__(self, proto: TensorProto) -> NDArray[Any]:
        return self._read(proto, dtype_of(proto.data_type), _shape_of(proto))

    def packed(self, proto: TensorProto) -> NDArray[Any]:
        """The bytes of a 4-bit tensor: in rows if those have an even length, and otherwise flat."""
        shape = _shape_of(proto)
        *rows, length = shape if shape and shape[-1] % 2 == 0 else [math.prod(shape)]
        return self._read(proto, as_dtype("uint8"), (*rows, (length + 1) // 2))

    def _read(self, proto: TensorProto, dtype: DType, shape: tuple[int, ...]) -> NDArray[Any]:
        label = text(proto.name)
        if proto.data_location == TensorProto.EXTERNAL:
            return self._external(proto, dtype, shape)
        size = math.prod(shape)
        if proto.HasField("raw_data"):
            raw = proto.raw_data
            require(
                len(raw) == size * dtype.itemsize,
                f"the tensor {label} is {dtype}{brief(list(shape))}, but has {len(raw):,} bytes.",
            )
            return self._keep(np.ndarray(shape, dtype, raw))
        fields = proto.float_data, proto.double_data, proto.int32_data, proto.int64_data
        held = sum(map(len, fields))
        require(
            held == size,
            f"the tensor {label} is {dtype}{brief(list(shape))}, but has {held:,} values.",
        )
        if proto.data_type in INT4_TYPES:
            return self._keep(np.array(proto.int32_data).astype(dtype).reshape(shape))
        return self._keep(numpy_helper.to_array(proto))

    def _external(self, proto: TensorProto, dtype: DType, shape: tuple[int, ...]) -> NDArray[Any]:
        entries = {entry.key: entry.value for entry in proto.external_data}
        location, needed = entries.get("location", ""), math.prod(shape) * dtype.itemsize
        label = f"the data of the tensor {text(proto.name)}, in {text(location)},"
        path = Path(os.path.realpath(self._folder / location))
        is_linked = path.parent == self._store and ".." not in Path(location).parts
        require(
            not Path(location).is_absolute() and (is_linked or path.is_relative_to(self._folder)),
            f"{label} is outside the model's folder, or behind a link that leaves it.\n"
            "Copy the model and its data into one folder.",
        )
        require(path.is_file(), f"{label} is missing or is not a regular file.")
        refuse_lfs_pointer(path, label)
        status, offset = path.stat(), int(entries.get("offset", 0))
        require(
            int(entries.get("length", needed)) == needed and 0 <= offset <= status.st_size - needed,
            f"{label} does not fit.\n{dtype}{brief(list(shape))} takes {brief(needed)} bytes; the "
            f"offset is {brief(offset)}, the length {text(entries.get('length', 'not given'))}, "
            f"and the file has {status.st_size:,} bytes.",
        )
        if stated := entries.get("checksum"):
            require(
                stated.lower() == self._digest(path),
                f"{label} does not match its checksum: it is damaged, or another model's.\n"
                f"The model states {text(stated)}, and the file's SHA-1 is {self._digest(path)}.",
            )
        file = status.st_dev, status.st_ino
        if (key := (file, offset, dtype, shape)) not in self._shared:
            # Otherwise a small model could have one file read into memory any number of times.
            self._bytes_read[file] = self._bytes_read.get(file, 0) + needed
            require(self._bytes_read[file] <= status.st_size, f"{label} overlaps another tensor's.")
            require_host_memory(needed)
            array = np.empty(shape, dtype)
            with path.open("rb") as stream:
                stream.seek(offset)
                count = stream.readinto(array.reshape(-1).view(np.uint8).data)
            require(count == needed, f"{label} was cut short while it was read.")
            self._shared[key] = self._keep(array)
        return self._shared[key]

    def _digest(self, path: Path) -> str:
        """ONNX's checksum is of the whole file, however many tensors it holds."""
        if path not in self._digests:
            with path.open("rb") as stream:
                self._digests[path] = hashlib.file_digest(stream, "sha1").hexdigest()
        return self._digests[path]

    def _keep(self, array: NDArray[Any]) -> NDArray[Any]:
        """Store a weight. Bools are normalized, because kernels take them to be 0 or 1."""
        return mapped(array.view(np.uint8) != 0 if array.dtype == bool else array)
