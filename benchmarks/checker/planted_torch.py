"""Torch functions and modules with planted faults, and their sound twins."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .entry import Draw, Entry, Subject, family

ENTRIES: list[Entry] = []


def leaf(draw: Draw, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.from_numpy(draw.normal(*shape)).to(dtype).requires_grad_()


def plain_rms_norm(x: Tensor, w: Tensor, eps: float = 1e-6) -> Tensor:
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps) * w


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, fault: str) -> Tensor:
        scale = ((x * x).sum(-1, keepdim=True) / x.shape[-1] + 1e-6) ** -0.5
        ctx.save_for_backward(x, w, scale)
        ctx.fault = fault
        return x * scale * w

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        (x, w, scale), fault = ctx.saved_tensors, ctx.fault
        if fault == "backward_ignores_strides":
            dy = dy.as_strided(dy.shape, (dy.shape[1], 1))
        if fault == "backward_has_no_eps":
            scale = (x * x).mean(-1, keepdim=True) ** -0.5
        unit, weighted = x * scale, dy if fault == "backward_ignores_weight" else dy * w
        dw = (dy * unit)[: 64 if fault == "backward_sums_64_rows" else None].sum(0)
        dx = (weighted - unit * (weighted * unit).mean(-1, keepdim=True)) * scale
        return dy.copy_(dx) if fault == "clobbers_cotangent" else dx, dw, None


def rms_norm(x: Tensor, w: Tensor, *, fault: str) -> Tensor:
    return RMSNorm.apply(x, w, fault)


def new_layer(draw: Draw) -> tuple[Tensor, Tensor]:
    return leaf(draw, 6, 48), torch.ones(48, requires_grad=True)


ENTRIES += family(
    "torch_rms_norm",
    rms_norm,
    plain_rms_norm,
    new_layer,
    [
        *("backward_ignores_strides", "backward_has_no_eps", "backward_ignores_weight"),
        *("backward_sums_64_rows", "clobbers_cotangent"),
    ],
)
ENTRIES += family(
    "torch_rms_norm_reusing_cotangent",
    lambda x, w: rms_norm(x, w, fault="clobbers_cotangent"),
    plain_rms_norm,
    new_layer,
    writes=["out.cotangent"],
)


def llama_rms_norm(x: Tensor, w: Tensor, *, fault: str) -> Tensor:
    wide = x.float()
    eps = 1e-5 if fault == "other_eps" else 1e-6
    return w * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


ENTRIES += family(
    "llama_rms_norm",
    llama_rms_norm,
    plain_rms_norm,
    lambda draw: (leaf(draw, 6, 48, dtype=torch.bfloat16), leaf(draw, 48, dtype=torch.bfloat16)),
    ["other_eps"],
    rounds_intermediates=True,
)


def flash_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Rounds the weights before their product with v, as tensor cores need."""
    scores = q.float() @ k.float().T * q.shape[-1] ** -0.5
    terms = (scores - scores.amax(-1, keepdim=True)).exp()
    return (terms.to(v.dtype).float() @ v.float() / terms.sum(-1, keepdim=True)).to(v.dtype)


ENTRIES += family(
    "bfloat16_attention",
    flash_attention,
    lambda q, k, v: (q @ k.T * q.shape[-1] ** -0.5).softmax(-1) @ v,
    lambda draw: tuple(leaf(draw, n, 16, dtype=torch.bfloat16).detach() for n in (5, 9, 9)),
    rounds_intermediates=True,
)
ENTRIES += family(
    "times_mask",
    lambda x, mask: mask.to(x.dtype) * x,
    lambda x, mask: x * mask,
    lambda draw: (leaf(draw, 4, 30), torch.from_numpy(draw.normal(4, 30) > 0)),
)


class Sigmoid(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, fault: str) -> Tensor:
        ctx.save_for_backward(x)
        ctx.fault = fault
        return 1 / (1 + (-x).exp())

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        term = (-x if ctx.fault == "backward_overflows" else -x.abs()).exp()
        return dy * term / (1 + term) ** 2, None


ENTRIES += family(
    "torch_sigmoid",
    lambda x, *, fault: Sigmoid.apply(x, fault),
    lambda x: x.sigmoid(),
    lambda draw: (leaf(draw, 4, 30),),
    ["backward_overflows"],
)


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor, fault: str) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.shape, ctx.adds = table.shape, fault != "backward_overwrites_repeats"
        return table[ids]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        return dy.new_zeros(ctx.shape).index_put_(ctx.saved_tensors, dy, ctx.adds), None, None


ENTRIES += family(
    "torch_embedding",
    lambda table, ids, *, fault: Gather.apply(table, ids, fault),
    lambda table, ids: functional.embedding(ids, table),
    lambda draw: (leaf(draw, 30, 6), torch.tensor([4, 17, 0, 29, 8])),
    ["backward_overwrites_repeats"],
)


class LayerNorm(nn.LayerNorm):
    fault = ""

    def forward(self, x: Tensor) -> Tensor:
        centred = x - x.mean(-1, keepdim=True)
        unit = centred * torch.rsqrt((centred * centred).mean(-1, keepdim=True) + self.eps)
        if self.fault == "adds_bias_before_weight":
            return (unit + self.bias) * self.weight
        return unit * self.weight + self.bias


class BatchNorm(nn.BatchNorm1d):
    fault = ""

    def forward(self, x: Tensor) -> Tensor:
        mean = 0 if self.fault == "ignores_running_mean" else self.running_mean
        variance = self.running_var
        if self.fault == "ignores_running_var":
            variance = torch.ones_like(variance)
        return (x - mean) * (self.weight * torch.rsqrt(variance + self.eps)) + self.bias


class PReLU(nn.PReLU):
    fault = ""

    def forward(self, x: Tensor) -> Tensor:
        slope = 0.25 if self.fault == "ignores_weight" else self.weight
        return torch.where(x > 0, x, x * slope)


class Linear(nn.Linear):
    fault = ""
    packed: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.packed is None or self.fault != "packs_weight_once":
            self.packed = self.weight.T.contiguous()
        return x @ self.packed + self.bias


def module(kind: type[nn.Module], fault: str, sizes: tuple[int, ...], trains: bool) -> Subject:
    """The subclass `kind` against the module of torch's that it replaces."""
    torch.manual_seed(0)
    kernel, reference = (
        each(*sizes).eval().requires_grad_(trains) for each in (kind, kind.__base__)
    )
    kernel.load_state_dict(reference.state_dict())
    kernel.fault = fault
    return Subject(kernel, reference, (leaf(Draw(), 6, 20).requires_grad_(trains),), {})


ENTRIES += [
    Entry(
        f"module_{kind.__name__}/{fault}".rstrip("/"),
        partial(module, kind, fault, sizes, trains),
        is_wrong=bool(fault),
    )
    for kind, sizes, trains, faults in [
        (LayerNorm, (20,), False, ["adds_bias_before_weight"]),
        (BatchNorm, (20,), True, ["ignores_running_mean", "ignores_running_var"]),
        (PReLU, (20,), False, ["ignores_weight"]),
        (Linear, (20, 7), False, ["packs_weight_once"]),
    ]
    for fault in ["", *faults]
]
