"""Saved models as Programs.

A reader (`paddle`, `onnx`, `exported`) turns a file into a `graph.Graph`. A `Model` traces that
with a symbol for each open size, and replays it. `tracer` works out the shapes that it computes.
"""

import importlib
import importlib.util
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from placeops.program.fusion import check_optimize
from placeops.program.precision import check_precision
from placeops.registry import InvalidArgumentError, NotFoundError, delay_fork, reason_of, require

from .graph import Graph, text
from .lfs import refuse_lfs_pointer
from .model import Model

if TYPE_CHECKING:
    from torch.export import ExportedProgram

__all__ = ["Model", "load"]

_READERS = {".json": "paddle", ".pdmodel": "paddle", ".onnx": "onnx", ".pt2": "exported.serialized"}
_EXPORT = 'Save the model with torch.export.save(torch.export.export(model, inputs), "model.pt2").'
_REFUSED = {
    ".pdparams": "it is a pickle of weights alone, which is never opened.\n"
    "Save the layer with paddle.jit.save, and load the .json or .pdmodel file.",
    ".pdiparams": "it holds only weights.\nLoad the .json or .pdmodel file beside it.",
    **dict.fromkeys([".pt", ".pth"], f"it is a pickle, which is never opened.\n{_EXPORT}"),
}
_OTHER = (
    "it is neither Paddle's .json or .pdmodel program, an .onnx file nor torch's .pt2.\n"
    "Give the whole name, such as model.json, or export the model to one of those."
)


def load(
    path: "str | os.PathLike[str] | ExportedProgram",
    *,
    optimize: bool = True,
    precision: str | None = None,
) -> Model:
    """Read an .onnx or a .pt2 file, a `torch.export.ExportedProgram`, or a Paddle program.

    The last is NAME.json or NAME.pdmodel, with NAME.pdiparams beside it. No code in a file is run.
    Unless `optimize` is False, passes fold, fuse and choose the layout for each place. With a
    `precision` of "float16" or "bfloat16", float32 products run in that dtype, while inputs and
    outputs keep theirs.
    """
    check_optimize(optimize)
    check_precision(precision)
    if not isinstance(path, str | os.PathLike):
        export = sys.modules.get("torch.export")
        require(
            export and isinstance(path, export.ExportedProgram),
            f"load takes a path or a torch.export.ExportedProgram, got {type(path).__name__}.\n"
            "For a torch module, pass torch.export.export(module, inputs).",
        )
        return Model(_reader("exported.in_memory").read(path), optimize, precision)
    file = Path(path)
    suffix = file.suffix.lower()
    if suffix not in _READERS:
        raise InvalidArgumentError(f"cannot load {text(file)}: {_REFUSED.get(suffix, _OTHER)}")
    try:
        refuse_lfs_pointer(file, f"cannot load {text(file)}: it")
        graph: Graph = _reader(_READERS[suffix]).read(file)
    except OSError as error:
        raise InvalidArgumentError(f"cannot load {text(file)}: {reason_of(error)}") from error
    return Model(graph, optimize, precision)


def _reader(name: str) -> Any:
    if name.startswith("exported") and not importlib.util.find_spec("torch"):
        raise NotFoundError("reading a .pt2 file needs torch.\nInstall it with: pip install torch")
    with delay_fork():
        return importlib.import_module(f"{__name__}.{name}")
