"""Reads ONNX files. Only `reader` and `tensors` import onnx, so a Model unpickles without it."""

import importlib
from pathlib import Path

from placeops.registry import NotFoundError, reason_of

from ..graph import Graph


def read(path: Path) -> Graph:
    try:
        importlib.import_module("onnx")
    except ImportError as error:
        raise NotFoundError(
            f"reading an .onnx file needs the onnx package: {reason_of(error)}\n"
            "Install it with: pip install onnx"
        ) from error
    from .reader import read_graph

    return read_graph(path)
