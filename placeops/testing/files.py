"""Reading the files that users keep: text as editors save it, and known failures."""

import codecs
import os
import re
from pathlib import Path
from typing import Any

from placeops.registry import InvalidArgumentError, reason_of, require


def read_text(path: str | os.PathLike[str]) -> str:
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {path}: {reason_of(error)}") from error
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


def read_known_failures(path: str | os.PathLike[str] | None) -> list[str]:
    """Format 1: one id or pattern to a line, and comments from # on."""
    patterns = []
    for number, line in enumerate([] if path is None else read_text(path).splitlines(), 1):
        # Joining two files leaves the second one's byte-order mark at the start of a line.
        text = line.removeprefix("\ufeff").partition("#")[0].strip()
        if pattern := re.sub(r"\s*([/@])\s*", r"\1", text):
            require(
                pattern.count("/") >= 3 or "*" in pattern,
                f"{path}, line {number}: {pattern!r} is neither an id, op/dtype/variant/case, "
                "nor a pattern with *.\nStart a comment with #.",
            )
            patterns.append(pattern)
    return patterns
