"""onnxruntime on a file that its own optimizer for transformers has rewritten."""

import functools

from . import as_arrays as as_arrays
from . import onnxruntime

prepare = functools.partial(onnxruntime.prepare, suffix=".fused.onnx")
load = functools.partial(onnxruntime.load, suffix=".fused.onnx")
