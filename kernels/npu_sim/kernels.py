"""The NPU's kernels: each allocates its outputs and queues one instruction."""

import functools
from collections.abc import Callable
from typing import Any

from placeops.registry import Context, Staged, TensorMeta, register_kernel

from .device import DTYPES, current_device
from .runner import INSTRUCTIONS, definition_of, instruction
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
    """The NPU's floats are only float16 and float32."""
    return dtype in DTYPES


def register_primitives(device: str) -> None:
    register_kernel("placeops::reshape", device=device, dtypes=DTYPES)(_reshape)
    register_kernel("placeops::expand", device=device, dtypes=DTYPES)(_expand)
    register_kernel("placeops::eigvalsh", device=device, dtypes=["float32"])(_eigvalsh)
    for name, op in INSTRUCTIONS.items():
        if op != "eigvalsh":
            definition = definition_of(name)
            register = register_kernel(
                definition,
                device=device,
                dtypes=[dtype for dtype in DTYPES if dtype in definition.dtypes],
                supports=_can_cast if op == "cast" else None,
            )
            register(_concat if op == "concat" else Staged(functools.partial(_stage, name)))
