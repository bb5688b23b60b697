"""Paddle's CPU kernels as the place "paddle", so that the checker can be pointed at them.

    placeops check --import examples/peer_backends/paddle_backend.py --place paddle

Outputs that Paddle does not return come from cpu, so that only Paddle's own are judged.
"""

from typing import Any

import paddle
from paddle import _C_ops, _legacy_C_ops

from placeops import Backend, Context, register_backend, register_kernel, run_op


class Held:
    def __init__(self, array: Any) -> None:
        self.array, self.shape, self.dtype = array, array.shape, array.dtype


class PaddleBackend(Backend):
    name = "paddle"

    def owns(self, array: Any) -> bool:
        return isinstance(array, Held)

    def probe(self) -> str:
        return f"Paddle {paddle.__version__}"

    def from_numpy(self, array: Any, index: int) -> Held:
        return Held(array.copy())

    def to_numpy(self, array: Held) -> Any:
        return array.array.copy()


register_backend(PaddleBackend())


def kernel(supports: Any = None) -> Any:
    def register(function: Any) -> Any:
        op = f"placeops::{function.__name__}"

        def run(ctx: Context, *inputs: Held | None, **attrs: Any) -> Any:
            arrays = [each and each.array for each in inputs]
            tensors = [
                None if x is None else paddle.to_tensor(x, stop_gradient=False) for x in arrays
            ]
            theirs = [None if x is None else Held(x.numpy()) for x in function(*tensors, **attrs)]
            if not isinstance(ctx.outputs, tuple):
                return theirs[0]
            if len(theirs) < len(ctx.outputs):
                theirs += map(
                    Held, run_op(op, *arrays, **attrs, variant="reference")[len(theirs) :]
                )
            return tuple(theirs)

        register_kernel(op, device="paddle", dtypes=["float32", "float64"], supports=supports)(run)
        return function

    return register


def gradients(forward: Any, inputs: list[Any], cotangent: Any) -> list[Any]:
    forward.backward(cotangent)
    return [None if each is None else each.grad for each in inputs]


def first_two_axes(*inputs: Any, dim: int, **attrs: Any) -> bool:
    """Paddle takes only dim 0 or 1."""
    return dim <= 1


@kernel()
def group_norm(
    x: Any, scale: Any, bias: Any, *, groups: int, epsilon: float, data_layout: str
) -> Any:
    return [_C_ops.group_norm(x, scale, bias, epsilon, groups, data_layout)]


@kernel()
def group_norm_grad(
    x: Any, scale: Any, bias: Any, mean: Any, variance: Any, y_grad: Any, **attrs: Any
) -> Any:
    return gradients(group_norm(x, scale, bias, **attrs)[0], [x, scale, bias], y_grad)


@kernel(first_two_axes)
def spectral_norm(weight: Any, u: Any, v: Any, *, dim: int, power_iters: int, eps: float) -> Any:
    return [_C_ops.spectral_norm(weight, u.detach(), v.detach(), dim, power_iters, eps)]


@kernel(first_two_axes)
def spectral_norm_grad(weight: Any, u: Any, v: Any, out_grad: Any, **attrs: Any) -> Any:
    return gradients(spectral_norm(weight, u, v, **attrs)[0], [weight], out_grad)


@kernel()
def eigvalsh(x: Any, *, uplo: str, is_test: bool) -> Any:
    values, vectors = _C_ops.eigvalsh(x, uplo, is_test)
    return [values, None if is_test else vectors]


@kernel()
def eigvalsh_grad(eigenvectors: Any, eigenvalues_grad: Any, *, uplo: str, is_test: bool) -> Any:
    return [_C_ops.eigvalsh_grad(eigenvectors.detach(), eigenvalues_grad.detach(), uplo, is_test)]


@kernel()
def mul(x: Any, y: Any, **attrs: int) -> Any:
    return [_legacy_C_ops.mul(x, y, *(item for pair in attrs.items() for item in pair))]


@kernel()
def mul_grad(x: Any, y: Any, out_grad: Any, **attrs: int) -> Any:
    return gradients(mul(x, y, **attrs)[0], [x, y], out_grad)
