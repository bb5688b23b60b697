"""Liger Kernel's ops in Triton's interpreter, against plain torch. All are presumed sound.

DyT is left out: its autotuner and its backward need a GPU.
"""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from . import interpreter
from .entry import Draw, Entry, Function, family
from .planted_torch import leaf, plain_rms_norm

interpreter.prepare()
liger = importlib.import_module("liger_kernel.transformers.functional")

ENTRIES: list[Entry] = []
_EPS = 1e-6


def add(
    name: str,
    kernel: Function,
    reference: Function,
    example: Callable[[Draw], tuple[Any, ...]] | list[tuple[int, ...]],
    **options: Any,
) -> None:
    """`example` may be just the shapes of tensors that require grad."""
    make = example if callable(example) else lambda draw: tuple(leaf(draw, *x) for x in example)
    ENTRIES.extend(family(f"liger_{name}", kernel, reference, make, quick=True, **options))


def unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + _EPS)


def sparsemax(x: Tensor) -> Tensor:
    ordered = x.sort(-1, descending=True).values
    thresholds = (ordered.cumsum(-1) - 1) / torch.arange(1, x.shape[-1] + 1)
    kept = (ordered > thresholds).sum(-1, keepdim=True).clamp(min=1)
    return (x - thresholds.gather(-1, kept - 1)).relu()


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """Liger reads only the first half of each table, which repeats."""
    cos, sin = (x[:, None, :, : x.shape[-1] // 2] for x in (cos, sin))
    halves = [x.unflatten(-1, (2, -1)).unbind(-2) for x in (q, k)]
    return tuple(torch.cat([a * cos - b * sin, b * cos + a * sin], -1) for a, b in halves)


def rope_example(draw: Draw) -> tuple[Tensor, ...]:
    angles = torch.from_numpy(draw.normal(2, 5, 8)).repeat(1, 1, 2)
    return leaf(draw, 2, 4, 5, 16), leaf(draw, 2, 3, 5, 16), angles.cos(), angles.sin()


def jsd(log_q: Tensor, log_p: Tensor) -> Tensor:
    log_mean = torch.logaddexp(log_q, log_p) - torch.tensor(2, dtype=log_q.dtype).log()
    # A probability of 0 adds nothing, where the plain product would be NaN.
    terms = [x.exp() * (x - log_mean).masked_fill(x.isneginf(), 0) for x in (log_q, log_p)]
    return sum(terms).sum() / 2 / len(log_q)


def of_logits(loss: Function, first: Function, second: Function) -> Function:
    """These losses take distributions, which any logits give and varied values would not be."""
    return lambda x, target: loss(first(x, -1), second(target, -1))


def logits(draw: Draw) -> tuple[Tensor, Tensor]:
    return leaf(draw, 5, 24), leaf(draw, 5, 24).detach()


def labelled(draw: Draw) -> tuple[Tensor, Tensor]:
    return leaf(draw, 5, 24), torch.from_numpy(draw.integers(5, high=24))


_ROWS, _WEIGHT = (5, 24), (24,)
# By default these norms store the input's gradient in the output's, as their docstrings say.
_IN_PLACE = {"writes": ["out.cotangent"]}

add(
    "rms_norm",
    lambda x, w: liger.liger_rms_norm(x, w, _EPS),
    plain_rms_norm,
    [_ROWS, _WEIGHT],
    **_IN_PLACE,
)
add(
    "rms_norm_gemma",
    lambda x, w: liger.liger_rms_norm(x, w, _EPS, 1.0, "gemma", in_place=False),
    lambda x, w: unit(x) * (1 + w),
    [_ROWS, _WEIGHT],
)
add(
    "fused_add_rms_norm",
    lambda x, residual, w: liger.liger_fused_add_rms_norm(x, residual, w, _EPS),
    lambda x, residual, w: (unit(x + residual) * w, x + residual),
    [_ROWS, _ROWS, _WEIGHT],
    writes=["out[0].cotangent"],
)
add(
    "modulated_rms_norm",
    lambda x, w, scale, shift: liger.liger_modulated_rms_norm(x, w, scale, shift, _EPS),
    lambda x, w, scale, shift: unit(x) * w * (1 + scale) + shift,
    [_ROWS, _WEIGHT, _ROWS, _ROWS],
    **_IN_PLACE,
)
add(
    "poly_norm",
    lambda x, w, b: liger.liger_poly_norm(x, w, b, _EPS),
    lambda x, w, b: sum(each * unit(x**n) for each, n in zip(w, (3, 2, 1), strict=True)) + b,
    [_ROWS, (3,), ()],
    **_IN_PLACE,
)
add(
    "layer_norm",
    lambda x, w, b: liger.liger_layer_norm(x, w, b, _EPS),
    lambda x, w, b: functional.layer_norm(x, x.shape[-1:], w, b, _EPS),
    [_ROWS, _WEIGHT, _WEIGHT],
)
add(
    "group_norm",
    lambda x, w, b: liger.liger_group_norm(x, w, b, x.shape[1], 3, _EPS),
    lambda x, w, b: functional.group_norm(x, 3, w, b, _EPS),
    [(2, 6, 16), (6,), (6,)],
)
add("softmax", lambda x: liger.liger_softmax(x), lambda x: x.softmax(-1), [_ROWS])
add("sparsemax", lambda x: liger.liger_sparsemax(x), sparsemax, [_ROWS])
add("relu_squared", lambda x: liger.liger_relu_squared(x), lambda x: x.relu() ** 2, [_ROWS])
# Liger's README says that its kernels work in place. These two store gradients in their inputs,
# rope rotates q and k and their gradients where their layout allows, and cross_entropy
# stores its gradient in the logits.
add(
    "swiglu",
    lambda a, b: liger.liger_swiglu(a, b),
    lambda a, b: functional.silu(a) * b,
    [_ROWS, _ROWS],
    writes=["a", "b"],
)
add(
    "geglu",
    lambda a, b: liger.liger_geglu(a, b),
    lambda a, b: functional.gelu(a, approximate="tanh") * b,
    [_ROWS, _ROWS],
    writes=["a", "b"],
)
add(
    "rope",
    lambda q, k, cos, sin: liger.liger_rope(q, k, cos, sin),
    rope,
    rope_example,
    writes=["q", "k", "out[0].cotangent", "out[1].cotangent"],
)
add(
    "cross_entropy",
    lambda x, labels: liger.liger_cross_entropy(x, labels),
    lambda x, labels: functional.cross_entropy(x, labels),
    labelled,
    writes=["x"],
)
add(
    "cross_entropy_smoothed",
    lambda x, labels: liger.liger_cross_entropy(x, labels, reduction="none", label_smoothing=0.1),
    lambda x, labels: functional.cross_entropy(x, labels, reduction="none", label_smoothing=0.1),
    labelled,
    writes=["x"],
)
add(
    "fused_linear_cross_entropy",
    lambda x, w, labels: liger.liger_fused_linear_cross_entropy(x, w, labels),
    lambda x, w, labels: functional.cross_entropy(x @ w.T, labels),
    lambda draw: (leaf(draw, 5, 8), leaf(draw, 24, 8), labelled(draw)[1]),
)
add(
    "kl_div",
    *(
        of_logits(
            lambda x, p, loss=loss: loss(x, p, reduction="batchmean"),
            torch.log_softmax,
            torch.softmax,
        )
        for loss in (liger.liger_kl_div, functional.kl_div)
    ),
    logits,
)
add(
    "jsd",
    *(of_logits(loss, torch.log_softmax, torch.log_softmax) for loss in (liger.liger_jsd, jsd)),
    logits,
)
add(
    "tvd",
    lambda p, q: liger.liger_tvd(p, q, reduction="batchmean"),
    lambda p, q: (p - q).abs().sum() / 2 / len(p),
    lambda draw: tuple(
        x.detach().softmax(-1).requires_grad_(x.requires_grad) for x in logits(draw)
    ),
)
