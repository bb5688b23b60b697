"""Keeps compiled code on disk, where processes can share it safely."""

import contextlib
import hashlib
import os
import uuid
from collections.abc import Callable
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "placeops")


def cached(folder: Path, key: object, build: Callable[[], bytes]) -> bytes:
    """`build()`, or what it gave for a key with this repr.

    A file starts with a checksum of the key and the code, since a loader would trust a damaged one.
    """
    name = hashlib.sha256(repr(key).encode()).hexdigest()
    path, draft = folder / f"placeops-{name}.bin", folder / f"{uuid.uuid4().hex}.tmp"

    def signed(binary: bytes) -> bytes:
        return hashlib.sha256(name.encode() + binary).digest() + binary

    with contextlib.suppress(OSError):
        if (stored := path.read_bytes()) == signed(stored[_DIGEST_BYTES:]):
            return stored[_DIGEST_BYTES:]
    binary = build()
    with contextlib.suppress(OSError):  # a full or read-only disk costs only a later compile
        try:
            folder.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(signed(binary))
            os.replace(draft, path)
        finally:
            draft.unlink(missing_ok=True)
    return binary
