"""The engine for a machine without OpenCL. It runs each primitive at once."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from placeops.kernels.composite.array_primitives import run_primitive
from placeops.registry import TensorMeta, compute_dtype, require_host_memory

from .engine import Buffer, Executable
from .tables import look_up


def _view(buffer: Buffer, meta: TensorMeta) -> NDArray[Any]:
    return np.ndarray(meta.shape, meta.dtype, buffer)


def _eigh(x: NDArray[Any], *, uplo: str, is_test: bool) -> list[NDArray[Any]]:
    lower = np.tril(x if uplo == "L" else x.swapaxes(-1, -2))
    one_or_nan = np.where(np.isfinite(lower).all((-2, -1), keepdims=True), 1, np.nan)
    values, vectors = np.linalg.eigh(np.where(one_or_nan == 1, lower, 0))
    return [values * one_or_nan[..., 0], vectors * one_or_nan]


class NumpyEngine:
    name = "numpy"
    description = "NumPy engine"
    memory_bytes = sys.maxsize
    alignment = 128  # as PoCL's, so that the engines have the same tensors

    def allocate(self, size: int) -> Buffer:
        require_host_memory(size)
        return np.empty(size, np.uint8)

    def sub_buffer(self, buffer: Buffer, offset: int, size: int) -> Buffer:
        return buffer[offset : offset + size]

    def upload(self, buffer: Buffer, array: NDArray[Any]) -> None:
        _view(buffer, TensorMeta.of(array))[...] = array

    def download(self, buffer: Buffer, meta: TensorMeta) -> NDArray[Any]:
        return _view(buffer, meta).copy()

    def prepare(
        self,
        op: str,
        inputs: Sequence[TensorMeta],
        outputs: Sequence[TensorMeta],
        attrs: Mapping[str, Any],
    ) -> Executable:
        def execute(allocate_scratch: Any, *buffers: Buffer) -> None:
            views = list(map(_view, buffers, (*inputs, *outputs)))
            given, targets = views[: len(inputs)], views[len(inputs) :]
            with np.errstate(all="ignore"):
                if op == "eigvalsh":
                    results = _eigh(*given, **attrs)
                elif op == "add_scalar":
                    wide = compute_dtype(given[0].dtype)
                    results = [given[0].astype(wide) + wide.type(attrs["value"])]
                elif op.startswith("table_"):
                    results = [look_up(op.removeprefix("table_"), given[0].astype(np.float32))]
                elif op == "concat":
                    results = [run_primitive(op, outputs[0], given, **attrs)]
                else:
                    results = [run_primitive(op, outputs[0], *given, **attrs)]
                for target, result in zip(targets, results, strict=False):
                    target[...] = result

        return execute

    def finish(self) -> None:
        pass
