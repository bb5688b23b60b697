from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch._functorch.config
from torch.nn import functional

from ..workloads import Workload
from . import compared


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


def conv2d(x: Any, w: Any, *, strides: Any, paddings: Any, groups: int, **_: Any) -> Any:
    return functional.conv2d(x, w, None, strides, paddings, 1, groups)


def pool2d(
    x: Any, *, pooling_type: str, kernel_size: Any, adaptive: bool = False, **attrs: Any
) -> Any:
    if adaptive:
        return getattr(functional, f"adaptive_{pooling_type}_pool2d")(x, kernel_size)
    window = kernel_size, attrs["strides"], attrs["paddings"]
    if pooling_type == "max":
        return functional.max_pool2d(x, *window)
    return functional.avg_pool2d(x, *window, count_include_pad=False)


def scaled_dot_product_attention(*inputs: Any, is_causal: bool) -> Any:
    by_head = [x.transpose(1, 2) for x in inputs]
    options = {"is_causal": is_causal, "enable_gqa": inputs[0].shape[2] != inputs[1].shape[2]}
    return functional.scaled_dot_product_attention(*by_head, **options).transpose(1, 2)


FORMULAS: dict[str, Callable[..., Any]] = {
    **{each.__name__: each for each in (group_norm, cos_sim, spectral_norm, eigvalsh, mul)},
    **{each.__name__: each for each in (conv2d, pool2d, scaled_dot_product_attention)},
    "layer_norm": lambda x, scale, bias: functional.layer_norm(x, scale.shape, scale, bias),
    "rms_norm": lambda x, scale: functional.rms_norm(x, scale.shape, scale, 1e-5),
    "softmax": lambda x, axis=-1: torch.softmax(x, axis),
    "gelu": lambda x, approximate=False: functional.gelu(
        x, approximate="tanh" if approximate else "none"
    ),
    "silu": functional.silu,
    **{name: getattr(torch, name) for name in ("add", "multiply", "exp", "erf", "matmul")},
    "reduce_sum": lambda x, axes: x.sum(axes),
    "reduce_mean": lambda x, axes: x.mean(axes),
    "reduce_max": lambda x, axes: x.amax(axes),
    "transpose": lambda x, perm: x.permute(perm).contiguous(),
    "concat": lambda *inputs, axis: torch.cat(inputs, axis),
    "cast": lambda x, dtype: x.to(getattr(torch, dtype)),
}


def compiled(formula: Callable[..., Any], mode: str | None = None) -> Callable[..., Any]:
    torch._functorch.config.donated_buffer = False  # the backward pass is run many times
    torch.compiler.reset()  # or, after a few shapes, it would give up and run eagerly
    return torch.compile(formula, dynamic=False, mode=mode)


def as_tensor(array: Any) -> Any:
    if array.dtype == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).clone()
    return torch.from_numpy(array).clone()


def call_on(
    workload: Workload, tensors: list[Any], formula: Callable[..., Any]
) -> Callable[[], Any]:
    *inputs, cotangent = tensors
    attrs = workload.attrs
    if workload.is_nhwc:  # the same memory, as torch's channels_last
        inputs[0], cotangent = inputs[0].movedim(-1, 1), cotangent.movedim(-1, 1)
    if not workload.gradient:
        if formula is group_norm:  # with no Python in between, which a tiny call would show
            x, scale, bias, groups = *inputs, attrs["groups"]
            return lambda: torch.group_norm(x, groups, scale, bias)
        return lambda: formula(*inputs, **attrs)
    leaves = workload.leaves(inputs)
    for leaf in leaves:
        leaf.requires_grad_()
    out = formula(*inputs, **attrs)
    return lambda: torch.autograd.grad(out, leaves, cotangent, retain_graph=True)


def prepare(workload: Workload, threads: int) -> Callable[[], Any]:
    torch.set_num_threads(threads)
    return call_on(workload, [as_tensor(each) for each in workload.arrays()], FORMULAS[workload.op])


def as_arrays(workload: Workload, result: Any) -> list[Any]:
    first, *others = compared(workload, result)
    first = first.movedim(1, -1) if workload.is_nhwc else first
    return [x.detach().float().numpy() for x in (first, *others)]
