import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import onnxruntime

from ..zoo import ModelRun
from . import as_arrays as as_arrays


def session(model: Path | bytes, threads: int, sizes: Mapping[str, int]) -> Any:
    """With every optimization, which is the default, and with the named sizes known to it."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    for name, size in sizes.items():
        options.add_free_dimension_override_by_name(name, size)
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def prepare(run: ModelRun, threads: int, suffix: str = ".onnx") -> Callable[[], Any]:
    sizes = dict.fromkeys(["batch", "batch_size", "DynamicDimension.0"], run.batch)
    sizes |= dict.fromkeys(["tokens", "sequence_length", "DynamicDimension.1"], run.size)
    made, inputs = session(run.file(suffix), threads, sizes), run.inputs()
    return lambda: made.run(None, inputs)


def load(run: ModelRun, threads: int, suffix: str = ".onnx") -> Callable[[Any], list[Any]]:
    return functools.partial(session(run.file(suffix), threads, {}).run, None)
