"""Writes Paddle's ops as ONNX nodes, so that onnxruntime can run its models and our workloads."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from placeops.models.paddle import read

OPSET, IR_VERSION = 23, 11
"""The first with Attention and RMSNormalization."""


class Builder:
    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self._names = map("v{}".format, itertools.count())

    def __call__(self, kind: str, *inputs: Any, **attrs: Any) -> str:
        """Add a node. An input that is not a name becomes a constant."""
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        self.nodes.append(helper.make_node(kind, names, [output := next(self._names)], **attrs))
        return output

    def _constant(self, x: Any) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(x), name := next(self._names)))
        return name

    def model(
        self, inputs: Mapping[str, tuple[Any, Any]], outputs: Sequence[str], opset: int = OPSET
    ) -> Any:
        """An input has a dtype and a shape."""
        declared = [
            helper.make_tensor_value_info(name, element_type(dtype), shape)
            for name, (dtype, shape) in inputs.items()
        ]
        results = list(map(helper.make_empty_tensor_value_info, outputs))
        graph = helper.make_graph(self.nodes, "graph", declared, results, self.constants)
        opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)


def element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def conv2d(
    g: Builder, x: Any, w: Any, *, strides: Any, paddings: Any, groups: int = 1, **_: Any
) -> str:
    return g("Conv", x, w, strides=strides, pads=2 * paddings, group=groups)


def pool2d(
    g: Builder, x: Any, kernel_size: Any, *, pooling_type: str, adaptive: bool = False, **attrs: Any
) -> str:
    kind = "MaxPool" if pooling_type == "max" else "AveragePool"
    if adaptive:
        if list(kernel_size) != [1, 1]:
            raise NotImplementedError("ONNX has no adaptive pooling")
        return g(f"Global{kind}", x)
    window = {"strides": attrs["strides"], "pads": 2 * attrs["paddings"]}
    return g(kind, x, kernel_shape=kernel_size, **window)


def plain(kind: str) -> Callable[..., str]:
    return lambda g, *inputs, **_: g(kind, *inputs)


# For the attributes that the benchmark's models have. A race compares the results with Paddle's.
_LAYERS: dict[str, Callable[..., Any]] = {
    "conv2d": conv2d,
    "depthwise_conv2d": conv2d,
    "pool2d": pool2d,
    "batch_norm_": lambda g, x, mean, variance, scale, bias, *, epsilon, **_: g(
        "BatchNormalization", x, scale, bias, mean, variance, epsilon=epsilon
    ),
    "relu6": lambda g, x: g("Clip", x, np.float32(0), np.float32(6)),
    "hardsigmoid": lambda g, x, *, slope, offset: g("HardSigmoid", x, alpha=slope, beta=offset),
    "dropout": lambda g, x, *unused, **_: x,
    "full": lambda g, *, value, **_: value,
    "full_int_array": lambda g, *, value, **_: value,
    **{name.lower(): plain(name) for name in ("Add", "Relu", "Reshape", "Flatten", "MatMul")},
    "hardswish": plain("HardSwish"),
    "multiply": plain("Mul"),
}


def convert(source: Path, target: Path) -> None:
    """From a saved Paddle model. paddle2onnx needs an older onnx than placeops does."""
    graph, g = read(source), Builder()
    values: dict[Any, Any] = {None: None, **graph.weights}
    values |= {key: name for name, (key, _) in graph.inputs.items()}
    for node in graph.nodes:
        values[node.outputs[0]] = _LAYERS[node.kind](g, *map(values.get, node.inputs), **node.attrs)
    inputs = {name: (x.dtype, ["batch", *x.shape[1:]]) for name, (_, x) in graph.inputs.items()}
    # onnxruntime's fusions each match a list of versions, and all have this one.
    onnx.save(g.model(inputs, [values[key] for key in graph.outputs.values()], opset=17), target)
