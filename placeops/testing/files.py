"""Reading the files that users keep: text as editors save it, and known failures."""

import codecs
import os
import re
from typing import Any

from placeops.registry import InvalidArgumentError, reason_of, require
from placeops.registry.internal import NAMESPACE

from .opsets import OPSET_1

MAX_FILE_BYTES = 256 * 2**20


def require_size(path: str | os.PathLike[str], size: int) -> None:
    require(
        size <= MAX_FILE_BYTES, f"{path} holds more than the limit of {MAX_FILE_BYTES >> 20} MiB."
    )


def read_text(path: str | os.PathLike[str]) -> str:
    try:
        with open(path, "rb") as file:
            require_size(path, os.fstat(file.fileno()).st_size)
            data = file.read(MAX_FILE_BYTES + 1)  # a pipe has no size
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {path}: {reason_of(error)}") from error
    require_size(path, len(data))
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidArgumentError(f"{path} is not UTF-8 text: {reason_of(error)}") from error


def require_format(path: str | os.PathLike[str], document: Any, newest: int) -> None:
    version = document["format"]
    require(type(version) is int, f"{path} has format {version!r}, which is not an integer.")
    require(
        version in range(1, newest + 1),
        f"{path} has format {version!r}, but this placeops reads up to {newest}; upgrade it.",
    )


def migrated_name(op: str, version: int) -> str:
    """A stored op's full name. Format 1 has the built-in ops of set 1 under their bare names."""
    return NAMESPACE + op if version == 1 and op in OPSET_1 else op


def in_format_1(op: str) -> str:
    """The inverse of `migrated_name`."""
    return bare if (bare := op.removeprefix(NAMESPACE)) in OPSET_1 else op


def read_known_failures(path: str | os.PathLike[str] | None) -> list[str]:
    r"""Format 1: one id or pattern to a line, and comments from # on. \# is a # in a name."""
    patterns = []
    for number, line in enumerate([] if path is None else read_text(path).splitlines(), 1):
        # Joining two files leaves the second one's byte-order mark at the start of a line.
        text = re.split(r"(?<!\\)#", line.removeprefix("\ufeff"))[0].strip().replace("\\#", "#")
        if pattern := re.sub(r"\s*([/@])\s*", r"\1", text):
            require(
                pattern.count("/") >= 3 or "*" in pattern,
                f"{path}, line {number}: {pattern!r} is neither an id, op/dtype/variant/case, "
                "nor a pattern with *.\nStart a comment with #.",
            )
            patterns.append(pattern)
    return patterns
