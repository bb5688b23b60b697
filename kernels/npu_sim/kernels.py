"""The NPU's kernels: each allocates its outputs and queues one instruction."""

import functools
from collections.abc import Callable
from typing import Any

from placeops.registry import Context, Staged, TensorMeta, get_op, register_kernel

from .device import current_device, current_profile
from .runner import INSTRUCTIONS, instruction
from .tables import TABLE_RTOL
from .tensor import NpuTensor


def _stage(name: str, ctx: Context, /, *inputs: TensorMeta, **attrs: Any) -> Callable[..., Any]:
    device = current_device()
    queue = instruction(name, device, inputs, [ctx.outputs], attrs=attrs)

    def run(*tensors: NpuTensor) -> NpuTensor:
        device.require_usable()
        out = device.empty(ctx.outputs)
        queue(device, *tensors, out)
        return out

    return run


@Staged
def _concat(ctx: Context, x: tuple[TensorMeta, ...], *, axis: int) -> Callable[..., Any]:
    run = _stage("ConcatD", ctx, *x, axis=axis)
    return lambda tensors: run(*tensors)


@Staged
def _eigvalsh(ctx: Context, x: TensorMeta, *, uplo: str, is_test: bool) -> Callable[..., Any]:
    device, values_only = current_device(), ctx.outputs.eigenvectors is None
    metas = [TensorMeta(x.shape[:-1], x.dtype), *([] if values_only else [x])]
    queue = instruction(
        "SelfAdjointEig", device, [x], metas, attrs={"uplo": uplo, "is_test": values_only}
    )

    def run(x: NpuTensor) -> Any:
        device.require_usable()
        outputs = [device.empty(meta) for meta in metas]
        queue(device, x, *outputs)
        return outputs[0], None if values_only else outputs[1]

    return run


@Staged
def _expand(ctx: Context, x: TensorMeta, **_: Any) -> Callable[..., Any]:
    """No instruction only broadcasts, so this selects x by a mask with the sizes that x lacks."""
    device, shape = current_device(), ctx.outputs.shape
    pairs = zip((1,) * (len(shape) - x.ndim) + x.shape, shape, strict=True)
    meta = TensorMeta([size if own == 1 else 1 for own, size in pairs], "bool")
    fill = instruction("Fills", device, [meta], [meta], attrs={"value": 1})
    select = _stage("SelectV2", ctx, meta, x, x)

    def run(x: NpuTensor) -> Any:
        device.require_usable()
        mask = device.empty(meta)
        fill(device, mask, mask)
        return select(mask, x, x)

    return run


def _reshape(ctx: Context, x: NpuTensor, **_: Any) -> NpuTensor:
    return NpuTensor(x.device, x.block, ctx.outputs)


def _can_cast(x: TensorMeta, *, dtype: str) -> bool:
    """The NPU casts only to the dtypes that it stores."""
    return dtype in current_profile().dtypes


def register_primitives(device: str) -> None:
    profile = current_profile()
    kernels: dict[str, Callable[..., Any]] = {
        op: Staged(functools.partial(_stage, name)) for name, op in INSTRUCTIONS.items()
    }
    kernels |= {"reshape": _reshape, "expand": _expand, "concat": _concat, "eigvalsh": _eigvalsh}
    for op, kernel in kernels.items():
        definition = get_op(f"placeops::{op}")
        register = register_kernel(
            definition,
            device=device,
            dtypes=profile.dtypes_of(definition),
            supports=_can_cast if op == "cast" else None,
            rtol=TABLE_RTOL if op in profile.table_ops else None,
            atol=0 if op in profile.table_ops else None,
        )
        register(kernel)
