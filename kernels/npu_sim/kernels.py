"""The NPU's kernels: each allocates its outputs and queues one instruction."""

import functools
from collections.abc import Callable
from typing import Any

from placeops.registry import Context, Staged, TensorMeta, register_kernel

from .device import current_device
from .runner import INSTRUCTIONS, instruction
from .tensor import NpuTensor

_FLOATS = ["float16", "float32"]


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


def _reshape(ctx: Context, x: NpuTensor, **_: Any) -> NpuTensor:
    return NpuTensor(x.device, x.block, ctx.outputs)


def _can_cast(x: TensorMeta, *, dtype: str) -> bool:
    """The NPU has only float16 and float32."""
    return dtype in _FLOATS


def register_primitives(device: str) -> None:
    register_kernel("reshape", device=device, dtypes=_FLOATS)(_reshape)
    register_kernel("eigvalsh", device=device, dtypes=["float32"])(_eigvalsh)
    for name, op in INSTRUCTIONS.items():
        if op != "eigvalsh":
            register = register_kernel(
                op, device=device, dtypes=_FLOATS, supports=_can_cast if op == "cast" else None
            )
            register(Staged(functools.partial(_stage, name)))
