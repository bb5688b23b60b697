"""Stands in for the calls into cuSOLVER, following its documented conventions."""

import contextlib
from types import SimpleNamespace

import numpy as np

from .arrays import lifted

solver = SimpleNamespace(on_failure="ignore", fails_on=lambda matrix: False)


@contextlib.contextmanager
def errstate(*, linalg):
    solver.on_failure = linalg
    try:
        yield
    finally:
        solver.on_failure = "ignore"


def _solving(function):
    def solve(matrix, uplo):
        assert matrix.ndim == 2
        assert np.isfinite(matrix).all()
        if solver.fails_on(matrix) and solver.on_failure == "raise":
            raise np.linalg.LinAlgError("devInfo = 1")
        return function(matrix, uplo)

    return lifted(solve)


linalg = SimpleNamespace(eigh=_solving(np.linalg.eigh), eigvalsh=_solving(np.linalg.eigvalsh))


def install(cupy, backend):
    """Put the stand-in where `backend`, the emulator's copy of kernels/cuda, looks for cuSOLVER."""
    cupy.linalg = linalg
