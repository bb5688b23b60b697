"""Numba's disk cache, with storage that is safe to share.

Numba's own storage numbers its files through an index, so two processes that compile different
dtypes at once can take the same number. It also trusts a damaged file, and notices a change only
in the file that defines the function. Here each entry has its own name and a checksum that
covers all the tuned sources.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import uuid
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

_DIGEST_BYTES = hashlib.sha256().digest_size


@functools.cache
def _sources() -> bytes:
    files = sorted(Path(__file__).parent.rglob("*.py"))
    return str(numba.__version__).encode() + b"".join(file.read_bytes() for file in files)


def _checksum(path: Path, payload: bytes) -> bytes:
    """With the name, since another kernel's intact code would be run on the wrong types."""
    return hashlib.sha256(_sources() + path.name.encode() + payload).digest()


class _Entries:
    def __init__(self, folder: str, stem: str) -> None:
        self.folder, self.stem = Path(folder), stem

    def _path(self, key: Any) -> Path:
        signature, machine, _bytecode = key
        variant = hashlib.sha256(f"{signature}{machine}".encode()).hexdigest()[:16]
        return self.folder / f"{self.stem}.{variant}.nbc"

    def load(self, key: Any) -> Any:
        path = self._path(key)
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        checksum, payload = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        return pickle.loads(payload) if checksum == _checksum(path, payload) else None

    def save(self, key: Any, data: Any) -> None:
        path, payload = self._path(key), dumps(data)
        draft = self.folder / f"{uuid.uuid4().hex}.tmp"
        try:
            draft.write_bytes(_checksum(path, payload) + payload)
            os.replace(draft, path)
        finally:
            draft.unlink(missing_ok=True)


class _SharedCache(FunctionCache):  # type: ignore[misc]
    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._cache_file = _Entries(self.cache_path, self._impl.filename_base)

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(OSError):  # a full disk costs a later compile, not this call
            super().save_overload(sig, data)


def enable_disk_cache(dispatcher: Any, source: Any) -> None:
    with contextlib.suppress(RuntimeError):  # no folder is writable: compile in each process
        dispatcher._cache = _SharedCache(source)
