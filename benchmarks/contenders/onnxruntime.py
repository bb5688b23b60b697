"""Each op as a graph of its own. Weights are inputs, as they are to `run_op`, so none is packed."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..onnx_graphs import Builder, conv2d, element_type, plain, pool2d
from ..runtimes.onnxruntime import session
from ..workloads import Workload
from . import compared, formula_for


def group_norm(g: Builder, x: str, scale: str, bias: str, *, groups: int) -> str:
    """As torch exports it, since only InstanceNormalization has a kernel."""
    ones = np.ones(groups, np.float32)
    normal = g("InstanceNormalization", g("Reshape", x, [0, groups, -1]), ones, 0 * ones)
    by_channel = g("Reshape", normal, g("Concat", g("Shape", x, end=2), [-1], axis=0))
    return g("Add", g("Mul", by_channel, g("Unsqueeze", scale, [1])), g("Unsqueeze", bias, [1]))


def reduction(kind: str) -> Callable[..., str]:
    return lambda g, x, axes: g(kind, x, axes, keepdims=0)


FORMULAS: dict[str, Callable[..., str]] = {
    **{kind.lower(): plain(kind) for kind in ("Add", "Exp", "Erf", "MatMul")},
    **{f"reduce_{kind.lower()}": reduction(f"Reduce{kind}") for kind in ("Sum", "Mean", "Max")},
    **{each.__name__: each for each in (group_norm, conv2d, pool2d)},
    "multiply": plain("Mul"),
    "mul": plain("MatMul"),
    "layer_norm": plain("LayerNormalization"),
    "rms_norm": plain("RMSNormalization"),
    "softmax": lambda g, x, axis=-1: g("Softmax", x, axis=axis),
    "gelu": lambda g, x, approximate=False: g(
        "Gelu", x, approximate="tanh" if approximate else "none"
    ),
    "silu": lambda g, x: g("QuickGelu", x, alpha=1.0, domain="com.microsoft"),
    "scaled_dot_product_attention": lambda g, *inputs, is_causal, heads: g(
        "MultiHeadAttention",
        *inputs,
        num_heads=heads,
        unidirectional=is_causal,
        domain="com.microsoft",
    ),
    "transpose": lambda g, x, perm: g("Transpose", x, perm=perm),
    "concat": lambda g, *inputs, axis: g("Concat", *inputs, axis=axis),
    "cast": lambda g, x, dtype: g("Cast", x, to=element_type(dtype)),
}


def prepare(workload: Workload, threads: int) -> Callable[[], Any]:
    formula, attrs, g = formula_for(workload, FORMULAS), workload.attrs, Builder()
    if workload.gradient or workload.is_nhwc or workload.dtype != "float32":
        raise NotImplementedError("its kernels are for inference, in NCHW and float32")
    *arrays, _ = workload.arrays()
    if workload.op == "scaled_dot_product_attention":  # the same memory, with the heads merged
        attrs = attrs | {"heads": arrays[0].shape[2]}
        arrays = [x.reshape(*x.shape[:2], -1) for x in arrays]
    inputs = {f"x{k}": x for k, x in enumerate(arrays)}
    output = formula(g, *inputs, **attrs)
    model = g.model({name: (x.dtype, x.shape) for name, x in inputs.items()}, [output])
    made = session(model.SerializeToString(), threads, {})
    return lambda: made.run(None, inputs)


as_arrays = compared
