"""Keeps damaged cache files away from PoCL, which would abort the process on reading one.

PoCL gets a folder of ours. Each file that it has compiled there is sealed with a checksum, and one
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


def _compiled(folder: Path) -> Iterator[tuple[Path, Path]]:
    """Each file and its seal. Those at the top of the folder are PoCL's drafts."""
    for pattern in ("*/*/program.bc", "*/*/*/*/*.so"):
        yield from ((file, file.with_suffix(".sha256")) for file in folder.glob(pattern))


def _checksum(file: Path) -> bytes:
    return hashlib.sha256(file.read_bytes()).digest()


def _remove_unproven(folder: Path, started: float) -> None:
    for file, seal in _compiled(folder):
        with contextlib.suppress(OSError):  # removed by another process
            if seal.exists():
                sound = seal.read_bytes() == _checksum(file)
            else:  # its writer was killed, or is still at work and about to load it
                sound = file.stat().st_size > 0 and started - file.stat().st_mtime < _GRACE_SECONDS
            if not sound:
                file.unlink()
                seal.unlink()


def _seal(folder: Path, started: float) -> None:
    """Only what was written during this process's life: of older files nothing is known."""
    for file, seal in _compiled(folder):
        with contextlib.suppress(OSError):
            if not seal.exists() and file.stat().st_mtime >= started:
                draft = file.with_name(f"{uuid.uuid4().hex}.tmp")
                draft.write_bytes(_checksum(file))
                draft.replace(seal)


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
    """For loading pyopencl and PoCL, which read these settings once. A user's own settings win.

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
    _remove_unproven(folder, started)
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
    _seal(folder, started)
    at_exit(lambda: _seal(folder, started))  # a kernel is compiled at its first launch
