"""Saved models as Programs.

A reader (`paddle`, `onnx`) turns a file into a `graph.Graph`. A `Model` traces that with a symbol
for each open size, and replays it. `tracer` works out the shapes that the file computes.
"""

import importlib
import os
from pathlib import Path

from placeops.program.fusion import check_optimize
from placeops.program.precision import check_precision
from placeops.registry import InvalidArgumentError, delay_fork, reason_of, require

from .graph import Graph, text
from .lfs import refuse_lfs_pointer
from .model import Model

__all__ = ["Model", "load"]

_READERS = {".json": "paddle", ".pdmodel": "paddle", ".onnx": "onnx"}
_REFUSED = {
    ".pdparams": "it is a pickle of weights alone, which is never opened.\n"
    "Save the layer with paddle.jit.save, and load the .json or .pdmodel file.",
    ".pdiparams": "it holds only weights.\nLoad the .json or .pdmodel file beside it.",
}
_OTHER = (
    "it is neither Paddle's .json or .pdmodel program nor an .onnx file.\n"
    "Give the whole name, such as model.json, or export the model to one of those."
)


def load(
    path: str | os.PathLike[str], *, optimize: bool = True, precision: str | None = None
) -> Model:
    """Read an .onnx file, or Paddle's NAME.json or NAME.pdmodel with NAME.pdiparams beside it.

    Unless `optimize` is False, passes fold, fuse and choose the layout for each place. With a
    `precision` of "float16" or "bfloat16", float32 products run in that dtype, while inputs and
    outputs keep theirs.
    """
    check_optimize(optimize)
    check_precision(precision)
    require(isinstance(path, str | os.PathLike), f"load takes a path, got {type(path).__name__}.")
    file = Path(path)
    suffix = file.suffix.lower()
    if suffix not in _READERS:
        raise InvalidArgumentError(f"cannot load {text(file)}: {_REFUSED.get(suffix, _OTHER)}")
    with delay_fork():
        reader = importlib.import_module(f"{__name__}.{_READERS[suffix]}")
    try:
        refuse_lfs_pointer(file, f"cannot load {text(file)}: it")
        graph: Graph = reader.read(file)
    except OSError as error:
        raise InvalidArgumentError(f"cannot load {text(file)}: {reason_of(error)}") from error
    return Model(graph, optimize, precision)
