"""A failing call as an .npz file, with no pickle.

Format 2: "about" is a JSON string. "inputs/NAME" are the op's inputs and, for a grad op,
"origin/NAME" those of its forward call. bfloat16 and float8 are stored as unsigned integers, and
"about" has every dtype. The tensors of a list x are x0, x1 and so on, and "about" has its length.
"""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from placeops.opdefs.common.windows import migrated_attrs
from placeops.registry import InvalidArgumentError, as_dtype, numpy_carrier, reason_of
from placeops.registry.internal import find_op

from ..files import migrated_name, require_format, require_size
from ..samples import Sample

FORMAT_VERSION = 2
_MAX_TENSORS = 10_000


class SavedCase(NamedTuple):
    id: str
    place: str
    variant: str
    kind: str
    sample: Sample
    usual: Mapping[str, float] = MappingProxyType({})
    """See `Limits`."""


def save_case(case: SavedCase, folder: str | os.PathLike[str]) -> Path:
    sample = case.sample.canonical()
    groups = {"inputs": sample.inputs, "origin": sample.origin.inputs if sample.origin else {}}
    arrays = {
        f"{group}/{name}": x for group, inputs in groups.items() for name, x in inputs.items()
    }
    about = {
        "format": FORMAT_VERSION,
        **case._asdict(),
        "op": sample.op.full_name,
        "lengths": sample.op.lengths,
        "attrs": sample.attrs,
        "usual": dict(case.usual),
    }
    del about["sample"]
    about["dtypes"] = {key: x.dtype.name for key, x in arrays.items()}
    stored: dict[str, Any] = {key: x.view(numpy_carrier(x.dtype)) for key, x in arrays.items()}
    # Ids hold users' names, so only safe characters reach the file system; a hash keeps them apart.
    label = f"{case.place}/{case.id}"
    stem = re.sub(r"[^A-Za-z0-9_]+", "-", label)[:120]
    path = Path(folder) / f"{stem}-{hashlib.sha256(label.encode()).hexdigest()[:6]}.npz"
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(path, about=json.dumps(about), **stored)
    return path


def restored(key: str, array: Any, name: str) -> Any:
    """A stored array in its true dtype. The stored dtype is checked: the file may be edited."""
    dtype = as_dtype(name)
    carrier = numpy_carrier(dtype)
    if as_dtype(array.dtype) != carrier:
        raise ValueError(f"{key} is stored as {array.dtype.name}, but 'about' says {name}")
    return array.astype(carrier, copy=False).view(dtype)


def load_case(path: str | os.PathLike[str]) -> SavedCase:
    try:
        with open(path, "rb") as file:
            if file.read(2) != b"PK":
                raise ValueError("it is not an .npz file")
            file.seek(0)
            with np.load(file, allow_pickle=False) as stored:
                require_size(path, sum(each.file_size for each in stored.zip.infolist()))
                about = json.loads(str(stored["about"]).removeprefix("\ufeff"))
                require_format(path, about, FORMAT_VERSION)
                arrays = {
                    key: restored(key, stored[key], dtype) for key, dtype in about["dtypes"].items()
                }
        fields = [str(about[key]) for key in ("id", "place", "variant", "kind")]
        name, attrs = migrated_name(about["op"], about["format"]), dict(about["attrs"])
        usual = {str(key): float(size) for key, size in about.get("usual", {}).items()}
        lengths = {str(key): int(count) for key, count in about.get("lengths", {}).items()}
        if any(not 0 < count <= _MAX_TENSORS for count in lengths.values()):
            raise ValueError("a list of tensors has an impossible length")
    except InvalidArgumentError:
        raise
    except Exception as error:  # a damaged archive can fail in zipfile, zlib, NumPy or json
        raise InvalidArgumentError(
            f"{path} is not a readable saved case.\n{reason_of(error)}"
        ) from error

    def inputs(group: str) -> dict[str, Any]:
        return {key.removeprefix(group): x for key, x in arrays.items() if key.startswith(group)}

    op = find_op(name, lengths)
    attrs = attrs if about["kind"] == "invalid" else migrated_attrs(op, attrs)
    origin = (
        Sample(op.forward, inputs("origin/"), attrs) if op.forward and inputs("origin/") else None
    )
    sample = Sample(op, inputs("inputs/"), attrs, origin).canonical()
    return SavedCase(fields[0], fields[1], fields[2], fields[3], sample, usual)
