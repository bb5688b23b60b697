"""Each op as a saved model of its own, on oneDNN. Tensors go in and come out with no copy."""

import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import paddle

from ..runtimes.paddle_inference import predictor
from ..workloads import Workload
from . import formula_for
from .paddle import FORMULAS
from .paddle import as_arrays as as_arrays

_ON_ONEDNN = (
    *("add", "multiply", "exp", "gelu", "silu", "softmax", "layer_norm", "mul", "matmul"),
    *("conv2d", "pool2d", "reduce_sum", "reduce_mean", "reduce_max", "transpose", "concat"),
)
"""For the other ops it would call the kernel that eager Paddle does."""
_FORMULAS = {name: FORMULAS[name] for name in _ON_ONEDNN} | {
    "transpose": paddle.transpose,  # a graph has no views
    "silu": paddle.nn.functional.swish,  # the name that oneDNN's kernel has
}


def _save(workload: Workload, formula: Callable[..., Any], stem: Path) -> None:
    paddle.enable_static()
    try:
        with paddle.static.program_guard(program := paddle.static.Program()):
            shapes = enumerate(workload.shapes)
            inputs = [paddle.static.data(f"x{k}", shape, workload.dtype) for k, shape in shapes]
            out = formula(*inputs, **workload.attrs)
            first = out[0] if isinstance(out, list | tuple) else out
        executor = paddle.static.Executor(paddle.CPUPlace())
        paddle.static.save_inference_model(str(stem), inputs, [first], executor, program=program)
    finally:
        paddle.disable_static()


def prepare(workload: Workload, threads: int) -> Callable[[], Any]:
    formula = formula_for(workload, _FORMULAS)
    if workload.gradient or workload.dtype != "float32":
        raise NotImplementedError("it is for inference, in float32")
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        _save(workload, formula, Path(folder, "op"))
        made = predictor(Path(folder, "op.json"), threads)
    *inputs, _ = map(paddle.to_tensor, workload.arrays())
    return lambda: made.run(inputs)
