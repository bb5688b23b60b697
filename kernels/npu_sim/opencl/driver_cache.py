"""Keeps damaged cache files away from PoCL, which would abort the process on reading one.

PoCL gets a folder of ours. Each file that it has compiled there gets a checksum file, and one
that no longer matches is removed, so that PoCL compiles it again.

No library does this job: PoCL writes and reads these files itself, so neither pyopencl's cache nor
a file lock covers them, and platformdirs would replace one line but raise where there is no home.
"""

import contextlib
import hashlib
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from placeops.registry import BackendUnavailableError

from .shutdown import at_exit

_GRACE_SECONDS = 60


def _compiled_files(folder: Path) -> Iterator[tuple[Path, Path]]:
    """Yields each compiled file and its checksum's path. PoCL's temporary files are skipped."""
    for pattern in ("*/*/program.bc", "*/*/*/*/*.so"):
        yield from ((file, file.with_suffix(".sha256")) for file in folder.glob(pattern))


def _checksum(file: Path) -> bytes:
    return hashlib.sha256(file.read_bytes()).digest()


def _remove_unverified(folder: Path, started: float) -> None:
    for file, checksum_file in _compiled_files(folder):
        with contextlib.suppress(OSError):  # removed by another process
            if checksum_file.exists():
                is_intact = checksum_file.read_bytes() == _checksum(file)
            else:  # its writer was killed, or is still at work and about to load it
                is_intact = (
                    file.stat().st_size > 0 and started - file.stat().st_mtime < _GRACE_SECONDS
                )
            if not is_intact:
                file.unlink()
                checksum_file.unlink()


def _write_checksums(folder: Path, started: float) -> None:
    """Writes checksums for the files made since `started`. Older ones may already be damaged."""
    for file, checksum_file in _compiled_files(folder):
        with contextlib.suppress(OSError):
            if not checksum_file.exists() and file.stat().st_mtime >= started:
                draft = file.with_name(f"{uuid.uuid4().hex}.tmp")
                draft.write_bytes(_checksum(file))
                draft.replace(checksum_file)


def _why_unwritable(folder: Path) -> str:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return f"the cache folder {folder} cannot be written ({error.strerror})"
    return ""


def _temporary_folder() -> Path | None:
    try:
        return Path(tempfile.mkdtemp(prefix="placeops-pocl-"))
    except OSError:
        return None


@contextlib.contextmanager
def guarded_caches() -> Iterator[str]:
    """Sets the cache variables while pyopencl and PoCL load and read them. A user's own win.

    Yields what is wrong with the cache folder, if anything. Without one, PoCL lists no device.
    """
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder, chosen = Path(home, "placeops", "pocl"), os.environ.get("POCL_CACHE_DIR")
    problem = _why_unwritable(Path(chosen or folder))
    temporary = _temporary_folder() if problem and not chosen else None
    folder = temporary or folder
    # pyopencl's own cache raises when it is damaged, and saves only milliseconds.
    wanted = {"POCL_CACHE_DIR": str(folder), "PYOPENCL_NO_CACHE": "1"}
    added = {name: value for name, value in wanted.items() if name not in os.environ}
    started = time.time()
    _remove_unverified(folder, started)
    os.environ.update(added)
    try:
        yield problem
    except BackendUnavailableError as error:
        if problem and not temporary:
            raise BackendUnavailableError(
                f"no OpenCL device works: {problem}; set POCL_CACHE_DIR to one that can"
            ) from error
        raise
    finally:
        for name in added:
            del os.environ[name]
        if temporary:
            at_exit(lambda: shutil.rmtree(temporary, ignore_errors=True))
    _write_checksums(folder, started)
    at_exit(lambda: _write_checksums(folder, started))  # a kernel is compiled at its first launch
