import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..zoo import ModelRun
from . import as_arrays as as_arrays

with warnings.catch_warnings(action="ignore"):
    from paddle import inference


def predictor(path: Path, threads: int) -> Any:
    """With oneDNN's kernels, and all of the passes that fuse ops for them."""
    weights = path.with_suffix(".pdiparams")
    config = inference.Config(str(path), str(weights) if weights.exists() else "")
    config.disable_gpu()
    config.disable_glog_info()
    config.enable_onednn()
    config.set_cpu_math_library_num_threads(threads)
    config.enable_new_ir()
    config.enable_new_executor()
    config.set_optimization_level(3)
    if not config.onednn_enabled():
        raise RuntimeError("this build of Paddle has no oneDNN")
    return inference.create_predictor(config)


def prepare(run: ModelRun, threads: int) -> Callable[[], Any]:
    made = predictor(run.file(".json"), threads)
    feeds = [(made.get_input_handle(name), x) for name, x in run.inputs().items()]
    outputs = list(map(made.get_output_handle, made.get_output_names()))

    def call() -> list[Any]:
        for handle, x in feeds:
            handle.copy_from_cpu(x)
        made.run()
        return [handle.copy_to_cpu() for handle in outputs]

    return call
