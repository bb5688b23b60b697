"""Reads the zip archive that is a .pt2 file: its JSON, and its raw tensors.

torch.export.load is never called. It unpickles, evaluates strings and loads libraries.
"""

import json
import math
import re
import zipfile
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from placeops.program.storage import mapped
from placeops.registry import DTYPES, NotFoundError, as_dtype, listed, require, require_host_memory
from placeops.registry.internal import brief

from ..graph import text

SCHEMA_VERSION = 8
MAX_RANK = 32
MAX_GROWTH, SLACK_BYTES = 4, 2**26
"""What is unpacked and copied may take that many times the file's bytes, and these."""
SCALAR_TYPES = {
    1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float16", 7: "float32",
    8: "float64", 9: "complex32", 10: "complex64", 11: "complex128", 12: "bool",
    13: "bfloat16", 28: "uint16", 29: "float8_e4m3fn", 30: "float8_e5m2",
    31: "float8_e4m3fnuz", 32: "float8_e5m2fnuz", 33: "float8_e8m0fnu",
    34: "uint32", 35: "uint64",
}  # fmt: skip
_IF_TRUSTED = "If you trust the file, use placeops.load(torch.export.load(path))."


class Stored(NamedTuple):
    """A parameter, a buffer or a constant. Tied ones are one object."""

    array: NDArray[Any]
    strides: tuple[int, ...]
    """Those that it had in torch."""
    storage: Hashable


def dtype_name(code: int) -> str:
    if (name := SCALAR_TYPES.get(code, f"number {brief(code)}")) not in DTYPES:
        raise NotFoundError(f"it uses the dtype {name}, which is not implemented.")
    return name


class Archive:
    def __init__(self, file: zipfile.ZipFile, size: int) -> None:
        self._file, self._limit, self._made = file, MAX_GROWTH * size + SLACK_BYTES, 0
        # With its end cut off, a file reads as the archive of sample inputs that is inside it.
        require(any(x.header_offset == 0 for x in file.infolist()), "it is cut short.")
        # All is in one folder, which has the name that the file was saved under.
        self._members = {x.filename.partition("/")[2]: x for x in file.infolist()}
        old = "an older torch saved it, with the weights in a pickle, which is never opened.\n"
        old += f"{_IF_TRUSTED}\ntorch 2.13, for one, saves them with no pickle."
        require("serialized_exported_program.json" not in file.namelist(), old)
        require(
            "data.pkl" not in self._members,
            "it is a pickle from torch.save or torch.jit.save, which is never opened.\n"
            "Save the model with torch.export.save(torch.export.export(model, inputs), path).",
        )
        require(self._read("archive_format") == b"pt2", "it is not a .pt2 archive.")
        if (version := self._read("archive_version")) != b"0":
            raise NotFoundError(f"its archive has version {brief(version)}, and 0 is implemented.")
        is_little = "byteorder" not in self._members or self._read("byteorder") == b"little"
        require(is_little, "its tensors are not little-endian.")
        names = [x[1] for each in self._members if (x := re.fullmatch(r"models/(.+)\.json", each))]
        require(
            names,
            "it holds no exported program. Code that AOTInductor compiled is never loaded.\n"
            "Save the program with torch.export.save.",
        )
        require(
            "model" in names or len(names) == 1,
            f"it holds the programs {listed(map(text, names))}, and none is named 'model'.",
        )
        self._name = "model" if "model" in names else names[0]
        require(f"data/weights/{self._name}.pt" not in self._members, old)

    def program(self) -> Any:
        program = json.loads(self._read(f"models/{self._name}.json"))
        if (major := program["schema_version"]["major"]) != SCHEMA_VERSION:
            raise NotFoundError(
                f"its schema has version {brief(major)}, and {SCHEMA_VERSION} is implemented.\n"
                f"{_IF_TRUSTED}"
            )
        return program

    def tensors(self) -> dict[str, Stored]:
        """The weights and the constants, by name."""
        storages: dict[str, dict[str, Any]] = {}
        for kind in ("weights", "constants"):
            config = json.loads(self._read(f"data/{kind}/{self._name}_{kind}_config.json"))
            for name, payload in config["config"].items():
                require(
                    not payload["use_pickle"],
                    f"{text(name)} is stored as a pickle, which is never opened.\n"
                    "torch does that for a tensor subclass or a custom object.\n"
                    "Export the model with plain tensors in their place.",
                )
                member = f"data/{kind}/{payload['path_name']}"
                storages.setdefault(member, {})[name] = payload["tensor_meta"]
        return {k: x for each in storages.items() for k, x in self._views(*each).items()}

    def _views(self, member: str, metas: Mapping[str, Any]) -> dict[str, Stored]:
        data, found, distinct = self._read(member), {}, dict[Hashable, Stored]()
        for name, meta in metas.items():
            dtype, offset = as_dtype(dtype_name(meta["dtype"])), meta["storage_offset"]["as_int"]
            shape, strides = (tuple(x["as_int"] for x in meta[k]) for k in ("sizes", "strides"))
            label = f"the tensor {text(name)}, which is {dtype}{brief(list(shape))},"
            require(
                len(shape) == len(strides) <= MAX_RANK
                and all(type(x) is int and 0 <= x < 2**63 for x in (offset, *shape, *strides)),
                f"{label} has a size, a stride or an offset that no tensor can have.",
            )
            if (key := (dtype, shape, strides, offset)) not in distinct:
                array = self._view(label, data, *key)
                distinct[key] = Stored(mapped(array), strides, member)
            found[name] = distinct[key]
        return found

    def _view(
        self,
        label: str,
        data: bytes,
        dtype: Any,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        offset: int,
    ) -> NDArray[Any]:
        if 0 in shape:
            return np.empty(shape, dtype)
        require(data, f"{label} has no values: it was a fake or a meta tensor.")
        width, last = dtype.itemsize, sum((n - 1) * x for n, x in zip(shape, strides, strict=True))
        require(
            (needed := (offset + last + 1) * width) <= len(data),
            f"{label} reaches to byte {brief(needed)} of a storage that has {len(data):,}.",
        )
        self._count(math.prod(shape) * width, label)
        steps = [x * width * (n > 1) for n, x in zip(shape, strides, strict=True)]
        array: NDArray[Any] = np.ndarray(shape, dtype, data, offset * width, steps)
        return np.asarray(array.view(np.uint8) != 0) if dtype.name == "bool" else array  # 0 or 1

    def _read(self, member: str) -> bytes:
        require(member in self._members, f"it is not a whole .pt2 archive: no {text(member)}.")
        info = self._members[member]
        require(  # Python unpacks the other kinds with no bound
            info.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED),
            f"{text(member)} is compressed in a way that torch does not read.",
        )
        self._count(info.file_size, text(member))
        with self._file.open(info) as stream:
            return stream.read(info.file_size)

    def _count(self, size: int, label: str) -> None:
        self._made += size
        require(
            self._made <= self._limit,
            f"{label} takes {brief(size)} bytes, and all that this file holds may take "
            f"{self._limit:,}.\n{_IF_TRUSTED}",
        )
        require_host_memory(size)
