from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle import _C_ops
from paddle.nn import functional

from ..workloads import Workload
from . import compared, formula_for


def group_norm(x: Any, scale: Any, bias: Any, *, groups: int, data_layout: str = "NCHW") -> Any:
    return _C_ops.group_norm(x, scale, bias, 1e-5, groups, data_layout)


def cos_sim(x: Any, y: Any) -> Any:
    return functional.cosine_similarity(x, y)[:, None]


def spectral_norm(weight: Any, u: Any, v: Any, *, dim: int) -> Any:
    return _C_ops.spectral_norm(weight, u, v, dim, 1, 1e-12)


def eigvalsh(x: Any, *, is_test: bool) -> Any:
    return _C_ops.eigvalsh(x, "L", is_test)


def mul(x: Any, y: Any) -> Any:
    return _C_ops.matmul(x, y, False, False)


def conv2d(x: Any, w: Any, *, strides: Any, paddings: Any, groups: int, data_format: str) -> Any:
    return functional.conv2d(x, w, None, strides, paddings, 1, groups, data_format)


def pool2d(x: Any, *, pooling_type: str, kernel_size: Any, data_format: str, **attrs: Any) -> Any:
    window = kernel_size, attrs.get("strides", (1, 1)), attrs.get("paddings", (0, 0))
    adaptive = attrs.get("adaptive", False)
    return _C_ops.pool2d(
        x, *window, False, True, data_format, pooling_type, False, adaptive, "EXPLICIT"
    )


FORMULAS: dict[str, Callable[..., Any]] = {
    **{each.__name__: each for each in (group_norm, cos_sim, spectral_norm, eigvalsh, mul)},
    **{name: getattr(_C_ops, name) for name in ("add", "multiply", "exp", "erf")},
    "matmul": mul,
    "conv2d": conv2d,
    "pool2d": pool2d,
    "scaled_dot_product_attention": functional.scaled_dot_product_attention,
    "layer_norm": lambda x, scale, bias: _C_ops.layer_norm(x, scale, bias, 1e-5, 1),
    "softmax": lambda x, axis=-1: _C_ops.softmax(x, axis),
    "gelu": lambda x, approximate=False: _C_ops.gelu(x, approximate),
    "silu": functional.silu,
    "reduce_sum": lambda x, axes: paddle.sum(x, axes),
    "reduce_mean": lambda x, axes: paddle.mean(x, axes),
    "reduce_max": lambda x, axes: paddle.max(x, axes),
    "transpose": lambda x, perm: paddle.transpose(x, perm).contiguous(),
    "concat": lambda *inputs, axis: paddle.concat(inputs, axis),
    "cast": paddle.cast,
}


def prepare(workload: Workload, threads: int) -> Callable[[], Any]:
    formula, attrs = formula_for(workload, FORMULAS), workload.attrs
    paddle.base.core.set_num_threads(threads)
    *inputs, cotangent = (
        paddle.to_tensor(array.astype(np.float32)).astype(workload.dtype)
        for array in workload.arrays()
    )
    try:
        formula(*inputs, **attrs)
    except RuntimeError as error:
        if "is not registered" in str(error):
            raise NotImplementedError(workload.dtype) from None
        raise
    if not workload.gradient:
        return lambda: formula(*inputs, **attrs)
    leaves = workload.leaves(inputs)
    for leaf in leaves:
        leaf.stop_gradient = False
    out = formula(*inputs, **attrs)
    first = out[0] if isinstance(out, list | tuple) else out
    return lambda: paddle.grad([first], leaves, [cotangent], retain_graph=True)


def as_arrays(workload: Workload, result: Any) -> list[Any]:
    return [x.astype("float32").numpy() for x in compared(workload, result)]
