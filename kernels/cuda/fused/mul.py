import math
from collections.abc import Callable
from typing import Any

from placeops.registry import Array, Context, TensorMeta

from ..blas import gemm
from .launch import staged_on_device


def _sizes(x: TensorMeta, y: TensorMeta, x_num_col_dims: int, y_num_col_dims: int) -> list[int]:
    axes = x.shape[:x_num_col_dims], y.shape[:y_num_col_dims], y.shape[y_num_col_dims:]
    return [math.prod(each) for each in axes]


@staged_on_device
def mul(ctx: Context, x: TensorMeta, y: TensorMeta, **attrs: int) -> Callable[..., Any]:
    m, k, n = _sizes(x, y, **attrs)
    return lambda x, y: gemm(x.reshape(m, k), y.reshape(k, n)).reshape(ctx.outputs.shape)


@staged_on_device
def mul_grad(
    ctx: Context, x: TensorMeta, y: TensorMeta, _: TensorMeta, **attrs: int
) -> Callable[..., Any]:
    m, k, n = _sizes(x, y, **attrs)

    def run(x: Array, y: Array, out_grad: Array) -> Any:
        out_grad, (x_grad, y_grad) = out_grad.reshape(m, n), ctx.outputs
        return (
            x_grad and gemm(out_grad, y.reshape(k, n), adjoint_b=True).reshape(x.shape),
            y_grad and gemm(x.reshape(m, k), out_grad, adjoint_a=True).reshape(y.shape),
        )

    return run
