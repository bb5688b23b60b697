from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle import _C_ops

from ..workloads import Workload


def group_norm(x: Any, scale: Any, bias: Any, *, groups: int, data_layout: str = "NCHW") -> Any:
    return _C_ops.group_norm(x, scale, bias, 1e-5, groups, data_layout)


def cos_sim(x: Any, y: Any) -> Any:
    return paddle.nn.functional.cosine_similarity(x, y)[:, None]


def spectral_norm(weight: Any, u: Any, v: Any, *, dim: int) -> Any:
    return _C_ops.spectral_norm(weight, u, v, dim, 1, 1e-12)


def eigvalsh(x: Any, *, is_test: bool) -> Any:
    return _C_ops.eigvalsh(x, "L", is_test)


def mul(x: Any, y: Any) -> Any:
    return _C_ops.matmul(x, y, False, False)


FORMULAS = {each.__name__: each for each in (group_norm, cos_sim, spectral_norm, eigvalsh, mul)}


def prepare(workload: Workload, threads: int) -> Callable[[], Any]:
    paddle.base.core.set_num_threads(threads)
    *inputs, cotangent = (
        paddle.to_tensor(array.astype(np.float32)).astype(workload.dtype)
        for array in workload.arrays()
    )
    formula, attrs = FORMULAS[workload.op], workload.attrs
    if not workload.gradient:
        return lambda: formula(*inputs, **attrs)
    leaves = inputs[:1] if workload.op == "spectral_norm" else inputs
    for leaf in leaves:
        leaf.stop_gradient = False
    out = formula(*inputs, **attrs)
    first = out[0] if isinstance(out, list | tuple) else out
    return lambda: paddle.grad([first], leaves, [cotangent], retain_graph=True)
