from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from ..workloads import Workload


def group_norm(x: Any, scale: Any, bias: Any, *, groups: int, data_layout: str = "NCHW") -> Any:
    return torch.group_norm(x, groups, scale, bias)


def cos_sim(x: Any, y: Any) -> Any:
    return functional.cosine_similarity(x, y)[:, None]


def spectral_norm(weight: Any, u: Any, v: Any, *, dim: int) -> Any:
    """As torch.nn.utils.parametrizations.spectral_norm does it, less its second product."""
    matrix = weight.movedim(dim, 0).flatten(1)
    with torch.no_grad():
        v = functional.normalize(torch.mv(matrix.T, u), dim=0)
    product = torch.mv(matrix, v)
    return weight / torch.dot(functional.normalize(product.detach(), dim=0), product)


def eigvalsh(x: Any, *, is_test: bool) -> Any:
    return torch.linalg.eigvalsh(x) if is_test else torch.linalg.eigh(x)[0]


def mul(x: Any, y: Any) -> Any:
    return torch.mm(x, y)


FORMULAS: dict[str, Callable[..., Any]] = {
    **{each.__name__: each for each in (group_norm, cos_sim, spectral_norm, eigvalsh, mul)},
    "layer_norm": lambda x, scale, bias: functional.layer_norm(x, scale.shape, scale, bias),
    "rms_norm": lambda x, scale: functional.rms_norm(x, scale.shape, scale, 1e-5),
    "softmax": lambda x, axis=-1: torch.softmax(x, axis),
    "gelu": lambda x, approximate=False: functional.gelu(
        x, approximate="tanh" if approximate else "none"
    ),
    "silu": functional.silu,
    **{name: getattr(torch, name) for name in ("add", "multiply", "exp", "matmul")},
    "reduce_sum": lambda x, axes: x.sum(axes),
    "reduce_mean": lambda x, axes: x.mean(axes),
    "reduce_max": lambda x, axes: x.amax(axes),
}


def as_tensor(array: Any) -> Any:
    if array.dtype == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).clone()
    return torch.from_numpy(array).clone()


def call_on(
    workload: Workload, tensors: list[Any], formula: Callable[..., Any]
) -> Callable[[], Any]:
    *inputs, cotangent = tensors
    attrs = workload.attrs
    if attrs.get("data_layout") == "NHWC":  # the same memory, as torch's channels_last
        inputs[0], cotangent = inputs[0].movedim(-1, 1), cotangent.movedim(-1, 1)
    if not workload.gradient:
        if formula is group_norm:  # with no Python in between, which a tiny call would show
            x, scale, bias, groups = *inputs, attrs["groups"]
            return lambda: torch.group_norm(x, groups, scale, bias)
        return lambda: formula(*inputs, **attrs)
    leaves = inputs[:1] if workload.op == "spectral_norm" else inputs
    for leaf in leaves:
        leaf.requires_grad_()
    out = formula(*inputs, **attrs)
    return lambda: torch.autograd.grad(out, leaves, cotangent, retain_graph=True)


def prepare(workload: Workload, threads: int) -> Callable[[], Any]:
    torch.set_num_threads(threads)
    return call_on(workload, [as_tensor(each) for each in workload.arrays()], FORMULAS[workload.op])
