"""torch's CPU kernels on the place "torch", so that the checker can be pointed at them.

placeops check --import examples/peer_backends/torch_backend.py --place torch
"""

from typing import Any

import torch

from placeops import Context, register_kernel


def kernel(function: Any) -> Any:
    op = f"placeops::{function.__name__}"
    register = register_kernel(op, device="torch", dtypes=["float32", "float64"])
    return register(function)


def gradients(ctx: Context, forward: Any, inputs: list[Any], cotangent: Any) -> tuple[Any, ...]:
    """By autograd, for the wanted inputs alone, as in training."""
    pairs = zip(inputs, ctx.outputs, strict=True)
    leaves = [x if x is None else x.detach().requires_grad_(bool(wanted)) for x, wanted in pairs]
    forward(*leaves).backward(cotangent)
    return tuple(None if leaf is None else leaf.grad for leaf in leaves)


def normalize(x: Any, scale: Any, bias: Any, groups: int, epsilon: float, data_layout: str) -> Any:
    axis = 1 if data_layout == "NCHW" else -1  # moving the last axis gives torch's channels_last
    return torch.group_norm(x.movedim(axis, 1), groups, scale, bias, epsilon).movedim(1, axis)


@kernel
def group_norm(ctx: Context, x: Any, scale: Any, bias: Any, **attrs: Any) -> Any:
    # torch returns no variance. It is taken in float64 here, so that only y is judged.
    first = x.movedim(1 if attrs["data_layout"] == "NCHW" else -1, 1).flatten(1)
    rows = first.double().unflatten(1, (attrs["groups"], first.shape[1] // attrs["groups"]))
    statistics = torch.var_mean(rows, -1, correction=0) if rows.numel() else [rows.sum(-1)] * 2
    return normalize(x, scale, bias, **attrs), *(each.to(x.dtype) for each in statistics[::-1])


@kernel
def group_norm_grad(ctx: Context, x: Any, scale: Any, bias: Any, *rest: Any, **attrs: Any) -> Any:
    return gradients(ctx, lambda *leaves: normalize(*leaves, **attrs), [x, scale, bias], rest[-1])


@kernel
def eigvalsh(ctx: Context, x: Any, *, uplo: str, is_test: bool) -> Any:
    if ctx.outputs.eigenvectors is None:
        return torch.linalg.eigvalsh(x, uplo), None
    return tuple(torch.linalg.eigh(x, uplo))


def cosine(x: Any, y: Any) -> Any:
    return torch.cosine_similarity(x.flatten(1), y.flatten(1))[:, None]


@kernel
def cos_sim(ctx: Context, x: Any, y: Any) -> Any:
    return cosine(x, y)


@kernel
def cos_sim_grad(ctx: Context, x: Any, y: Any, out: Any, out_grad: Any) -> Any:
    return gradients(ctx, cosine, [x, y], out_grad)


def product(x: Any, y: Any, x_num_col_dims: int, y_num_col_dims: int) -> Any:
    return torch.tensordot(x.flatten(x_num_col_dims), y.flatten(0, y_num_col_dims - 1), 1)


@kernel
def mul(ctx: Context, x: Any, y: Any, **attrs: int) -> Any:
    return product(x, y, **attrs)


@kernel
def mul_grad(ctx: Context, x: Any, y: Any, out_grad: Any, **attrs: int) -> Any:
    return gradients(ctx, lambda *leaves: product(*leaves, **attrs), [x, y], out_grad)
