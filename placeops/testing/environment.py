"""The versions and hardware behind a report."""

import contextlib
import importlib.metadata
import os
import platform
import sys

_PACKAGES = ("numpy", "numba", "ml_dtypes", "pyopencl", "cupy-cuda12x", "cupy-cuda13x", "torch")


def describe_environment() -> dict[str, str]:
    facts = {"placeops": sys.modules["placeops"].__version__, "python": platform.python_version()}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            facts[name] = importlib.metadata.version(name)
    return facts | {"system": platform.platform(), "cores": str(os.cpu_count())}
