"""Decodes the types and attributes in Paddle's JSON, and validates every field that it reads.

A NotFoundError names a thing that is not supported, for the reader to list with the others.
"""

import json
import math
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from placeops.registry import (
    DTYPES,
    DType,
    InvalidArgumentError,
    NotFoundError,
    TensorMeta,
    as_dtype,
    reason_of,
    require,
)

from ..graph import text

T = TypeVar("T")

MAX_BYTES = 32 * 2**20
MAX_DEPTH = 64
MAX_CONTAINERS = 2_000_000
MAX_RANK = 9  # Paddle's own

_BY_TAG = {f"0.{each.paddle}": name for name, each in DTYPES.items()}
_SCALAR_TAGS = {"0.a_bool": bool, "0.a_i32": int, "0.a_i64": int, "0.a_str": str, "1.a_dtype": str}
_NOT_FINITE = {"INF": math.inf, "-INF": -math.inf, "NaN": math.nan}


def program_bytes(path: Path) -> bytes:
    require(path.is_file(), "there is no such file.")
    size = path.stat().st_size
    require(size <= MAX_BYTES, f"it has {size:,} bytes; the limit for a program is {MAX_BYTES:,}.")
    return path.read_bytes()


def parse(path: Path) -> Any:
    data = program_bytes(path)
    _limit_nesting(data)
    try:
        return json.loads(data.decode())
    except ValueError as error:
        raise InvalidArgumentError(f"it is cut short, or not JSON.\n{reason_of(error)}") from error


def _limit_nesting(data: bytes) -> None:
    """Check depth and size first: the parser recurses, and uses 60 bytes or more for each list."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    others = bytes(set(range(256)) - set(b'"[]{}'))
    marks = np.frombuffer(unescaped.translate(bytes.maketrans(b"{}", b"[]"), others), np.uint8)
    is_quote = marks == ord('"')
    opens = marks[~(np.logical_xor.accumulate(is_quote) | is_quote)] == ord("[")
    require(opens.size <= 2 * MAX_CONTAINERS, f"it has over {MAX_CONTAINERS:,} lists and objects.")
    depth = np.cumsum(2 * opens.astype(np.int8) - 1, dtype=np.int32).max(initial=0)
    require(depth <= MAX_DEPTH, f"it nests {depth:,} levels deep; the limit is {MAX_DEPTH}.")


def field(parent: Any, key: str | int, kind: type[T]) -> T:
    try:
        value = parent[key]
    except (LookupError, TypeError):
        value = None
    if type(value) is not kind:
        raise InvalidArgumentError(
            f"it is not a valid Paddle program: {key!r} is missing, or is no {kind.__name__}."
        )
    return value


def items(parent: Any, key: str | int, kind: type[T]) -> list[T]:
    values = field(parent, key, list)
    return [field(values, k, kind) for k in range(len(values))]


def dtype_named(name: str) -> DType:
    if name not in DTYPES:
        raise NotFoundError(f"the dtype {text(name)}")
    return as_dtype(name)


def type_of(result: Any) -> TensorMeta | None:
    """Return the type of an op's result, or None if it is a list of tensors."""
    encoded = field(result, "TT", dict)
    if (kind := field(encoded, "#", str)) == "0.t_vec":
        return None
    if kind != "0.t_dtensor":
        raise NotFoundError(f"values of the type {text(kind)}")
    parts = field(encoded, "D", list)
    tag, shape = field(field(parts, 0, dict), "#", str), items(parts, 1, int)
    return tensor_meta(shape, _BY_TAG.get(tag, tag.removeprefix("0.t_")))


def tensor_meta(shape: list[int], dtype: str) -> TensorMeta:
    require(len(shape) <= MAX_RANK, f"a tensor has {len(shape):,} axes; the limit is {MAX_RANK}.")
    require(all(abs(size) < 2**63 for size in shape), "a tensor's size does not fit in 64 bits.")
    # With unknown sizes, Paddle's shape inference can arrive at any negative number.
    shape = [max(size, -1) for size in shape]
    return TensorMeta(shape, dtype_named(dtype))


def attribute(name: str, encoded: Any) -> Any:
    tag = field(encoded, "#", str)
    if tag in _SCALAR_TAGS:
        return field(encoded, "D", _SCALAR_TAGS[tag])
    if tag in ("0.a_f32", "0.a_f64"):
        special = _NOT_FINITE.get(str(encoded.get("VD")))
        return field(encoded, "D", float) if special is None else special
    if tag == "0.a_array":
        return [attribute(name, each) for each in field(encoded, "D", list)]
    if tag == "1.a_intarray":
        return items(encoded, "D", int)
    raise NotFoundError(f"the attribute {text(name)} of the type {text(tag)}")
