"""Numba's disk cache, with storage that is safe to share.

Numba's own storage numbers its files through an index, so two processes that compile different
dtypes at once can take the same number. It also trusts a damaged file, and notices a change only
in the file that defines the function. Here each entry has its own name and a checksum that
covers the sources that it was compiled from.
"""

import contextlib
import functools
import hashlib
import importlib.util
import inspect
import os
import pickle
import re
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

_DIGEST_BYTES = hashlib.sha256().digest_size
_TUNED = __name__.partition("runtime.")[0]
_IMPORT = re.compile(r"^from (\.[\w.]*|placeops\.\S*) import (\([^)]*|.*)", re.MULTILINE)


def _imports(name: str) -> set[str]:
    """The modules from which a kernel's module may take code or constants to compile."""
    if not name.startswith(_TUNED):
        return set()
    found = set()
    for path, names in _IMPORT.findall(_text(name).decode()):
        base = importlib.util.resolve_name(path, sys.modules[name].__package__)
        found |= {base, *(f"{base}.{each}" for each in re.findall(r"\w+", names))}
    wanted = (_TUNED, "placeops.opdefs.", "placeops.kernels.loops.transcendental")
    return {each for each in found if each.startswith(wanted) and each in sys.modules}


@functools.cache
def _text(module: str) -> bytes:
    return Path(inspect.getfile(sys.modules[module])).read_bytes()


def _closed_over(function: Any) -> Iterator[str]:
    """The modules of a function, and of the functions that a template made it from."""
    if inspect.isfunction(function := getattr(function, "py_func", function)):
        yield function.__module__
        for cell in function.__closure__ or ():
            yield from _closed_over(cell.cell_contents)


def _sources(functions: Iterable[Any]) -> bytes:
    pending, seen = {name for each in functions for name in _closed_over(each)}, set[str]()
    while pending:
        seen |= pending
        pending = {name for each in pending for name in _imports(each)} - seen
    texts = b"".join(map(_text, sorted(seen)))
    return hashlib.sha256(str(numba.__version__).encode() + texts).digest()


class _Entries:
    def __init__(self, folder: str, stem: str, sources: bytes) -> None:
        self.folder, self.stem, self.sources = Path(folder), stem, sources

    def _checksum(self, path: Path, payload: bytes) -> bytes:
        """It covers the name too, since another kernel's intact code would get the wrong types."""
        return hashlib.sha256(self.sources + path.name.encode() + payload).digest()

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
        return pickle.loads(payload) if checksum == self._checksum(path, payload) else None

    def save(self, key: Any, data: Any) -> None:
        path, payload = self._path(key), dumps(data)
        draft = self.folder / f"{uuid.uuid4().hex}.tmp"
        try:
            draft.write_bytes(self._checksum(path, payload) + payload)
            os.replace(draft, path)
        finally:
            draft.unlink(missing_ok=True)


class _SharedCache(FunctionCache):  # type: ignore[misc]
    _cache_file: Any

    def __init__(self, function: Any, sources: bytes, on_error: Callable[..., None]) -> None:
        super().__init__(function)
        del self._cache_file  # raises if Numba has renamed it, and would go on using its own
        self._cache_file = _Entries(self.cache_path, self._impl.filename_base, sources)
        self.on_error = on_error

    def load_overload(self, *arguments: Any) -> Any:
        try:
            return super().load_overload(*arguments)
        except Exception as error:
            self.on_error(error)

    def save_overload(self, *arguments: Any) -> None:
        try:
            super().save_overload(*arguments)
        except OSError:
            pass  # a full disk costs a later compile, not this call
        except Exception as error:
            self.on_error(error)


def enable_disk_cache(dispatcher: Any, source: Any, on_error: Callable[..., None]) -> None:
    """`on_error` is told if a load or a save fails because Numba has changed."""
    with contextlib.suppress(RuntimeError):  # no folder is writable: compile in each process
        cache = _SharedCache(source, _sources([dispatcher, source]), on_error)
        del dispatcher._cache
        dispatcher._cache = cache
