"""Reads ONNX files. Only `reader` and `tensors` import onnx, so a Model unpickles without it."""

import importlib
from pathlib import Path

from placeops.registry import NotFoundError, delay_fork, reason_of

from ..graph import Graph
from . import (  # noqa: F401
    attention,
    elementwise,
    layers,
    movement,
    noise,
    quantization,
    recurrent,
    reductions,
    resize,
    scatter,
    selection,
    windows,
)


def read(path: Path) -> Graph:
    try:
        with delay_fork():
            importlib.import_module("onnx")
            from .reader import read_graph
    except ImportError as error:
        raise NotFoundError(
            f"reading an .onnx file needs the onnx package: {reason_of(error)}\n"
            "Install it with: pip install onnx"
        ) from error
    return read_graph(path)
