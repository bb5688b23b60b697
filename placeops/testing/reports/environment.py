"""The versions and hardware behind a report."""

import contextlib
import functools
import importlib.metadata
import os
import platform
import sys

_PACKAGES = ("numpy", "numba", "ml_dtypes", "pyopencl", "cupy-cuda12x", "cupy-cuda13x", "torch")


@functools.cache
def _versions() -> dict[str, str]:
    """The packages' versions.

    They are cached: the search is slow, and opens archives whose finalizers would swallow a Ctrl-C.
    """
    found = {"placeops": sys.modules["placeops"].__version__, "python": platform.python_version()}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def describe_environment() -> dict[str, str]:
    return _versions() | {"system": platform.platform(), "cores": str(os.cpu_count())}
