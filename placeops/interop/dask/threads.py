"""Keeps a piece on one core, since Dask already runs as many tasks as it has cores for."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from threadpoolctl import ThreadpoolController

from placeops.kernels.cpu.threads import calling_thread_only
from placeops.registry.internal import cached_property


class _SerialBlas:
    """Limits BLAS to one thread. The count is the process's, so the last piece restores it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running = 0
        self._original: Any = None

    @cached_property
    def _blas(self) -> Any:
        return ThreadpoolController().select(user_api="blas")

    def __enter__(self) -> None:
        with self._lock:
            limiter = self._blas.limit(limits=1)  # each time: some builds count per thread
            # threadpoolctl ignores other threads until this one has left a `with` block.
            with self._blas.limit():
                pass
            if self._running == 0:
                self._original = limiter
            self._running += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._running -= 1
            if self._running == 0:
                with self._original:  # leaving it restores the counts
                    pass


_serial_blas = _SerialBlas()


@contextlib.contextmanager
def one_core() -> Iterator[None]:
    with calling_thread_only(), _serial_blas:
        yield
