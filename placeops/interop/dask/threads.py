"""Keeps a piece on one core, since Dask already runs as many tasks as it has cores for."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

from placeops.kernels.cpu.threads import calling_thread_only
from placeops.registry.internal import cached_property

T = TypeVar("T")


class _SerialBlas:
    """Limits BLAS to one thread. The count is the process's, so the last piece restores it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: set[object] = set()
        self._original: Any = None

    @cached_property
    def _blas(self) -> Any:
        return ThreadpoolController().select(user_api="blas")

    def run(self, call: Callable[[], T]) -> T:
        piece = object()
        try:
            try:
                self._start(piece)
                return call()
            finally:
                self._finish(piece)
        except KeyboardInterrupt:  # which may have stopped that
            self._finish(piece)
            raise

    def _start(self, piece: object) -> None:
        with self._lock:
            self._running.add(piece)
            self._original = self._original or self._blas.limit()
            self._blas.limit(limits=1)  # each time: some builds count per thread
            # threadpoolctl ignores other threads until this one has left a `with` block.
            with self._blas.limit():
                pass

    def _finish(self, piece: object) -> None:
        with self._lock:
            self._running.discard(piece)
            if self._original and not self._running:
                with self._original:  # leaving it restores the counts
                    pass
                self._original = None


_serial_blas = _SerialBlas()


def on_one_core(call: Callable[[], T]) -> T:
    with calling_thread_only():
        return _serial_blas.run(call)
