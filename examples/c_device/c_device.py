"""A whole placeops back end on the system's C compiler. Its place is "c".

placeops writes the kernels and fuses them. This file only holds memory, compiles and launches.
"""

import ctypes
import functools
import os
import platform
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from placeops.loops import C, CompilerBackend

COMPILER = os.environ.get("CC", "cc")
# Without contraction, a fused kernel rounds as its ops do one by one.
FLAGS = ["-O3", "-march=native", "-ffp-contract=off", "-fno-math-errno"]


def run(*command: str, text: str = "") -> str:
    done = subprocess.run(command, input=text, capture_output=True, encoding="utf-8")
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout


@functools.cache
def load(binary: bytes) -> Any:
    with tempfile.NamedTemporaryFile(suffix=".so") as library:
        library.write(binary)
        library.flush()
        kernel = ctypes.CDLL(library.name).run
    kernel.argtypes, kernel.restype = [ctypes.c_void_p, ctypes.c_longlong], None
    return kernel


@functools.cache
def workers(process: int) -> ThreadPoolExecutor:
    """A forked child has none of its parent's threads, so each process has its own."""
    return ThreadPoolExecutor()


class CBackend(CompilerBackend):
    name = "c"
    dialect = C
    allows_threads = True

    def probe(self) -> str:
        """The cache goes by this, and code for one machine's CPU may not run on another's."""
        return f"{run(COMPILER, '--version').splitlines()[0]}, as {COMPILER} on {platform.node()}"

    def allocate(self, size: int) -> Any:
        return np.empty(size, np.uint8)

    def copy_in(self, buffer: Any, data: Any) -> None:
        buffer[: data.size] = data

    def copy_out(self, buffer: Any, data: Any) -> None:
        data[:] = buffer[: data.size]

    def compile(self, source: str) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "kernel.so")
            run(
                COMPILER, *FLAGS, "-shared", "-fPIC", "-xc", "-", "-lm", f"-o{library}", text=source
            )
            return library.read_bytes()

    def launch(self, binary: bytes, buffers: Sequence[Any], groups: int) -> None:
        kernel = load(binary)
        addresses = (ctypes.c_void_p * len(buffers))(*(each.ctypes.data for each in buffers))

        def run_group(group: int, keep: Any = buffers) -> None:
            """It holds the buffers, since after Ctrl-C a worker outlives this call."""
            kernel(addresses, group)

        has_workers = groups > 1 and threading.main_thread().is_alive()  # none is left at exit
        list((workers(os.getpid()).map if has_workers else map)(run_group, range(groups)))
