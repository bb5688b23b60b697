"""The networks in torch, as they run fastest: channels last, and weights in 16 bits."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from ..networks import LEARNING_RATE, Layers, Network
from .torch import FORMULAS, as_tensor

_CALLS = FORMULAS | {
    "relu": functional.relu,
    "embedding": functional.embedding,
    "layer_norm": lambda x, scale, bias, **_: functional.layer_norm(x, scale.shape, scale, bias),
    "log_softmax": lambda x, axis: torch.log_softmax(x, axis),
    "concat": lambda inputs, axis: torch.cat(inputs, axis),
    "nearest_interp": lambda x, scale, **_: functional.interpolate(x, scale_factor=scale),
    "cross_entropy_with_softmax": lambda x, y: functional.cross_entropy(x, y, reduction="none"),
}


class TorchLayers(Layers):
    def __init__(self, weights: list[Any]) -> None:
        self._weights = iter(weights)

    def call(self, op: str, *inputs: Any, **attrs: Any) -> Any:
        return _CALLS[op](*inputs, **attrs)

    def conv(self, x: Any, filters: int, size: int, stride: int = 1, has_bias: bool = True) -> Any:
        filter, bias = self.weight(), self.weight() if has_bias else None
        return functional.conv2d(x, filter, bias, stride, size // 2)

    def linear(self, x: Any, size: int) -> Any:
        return functional.linear(x, self.weight(), self.weight())

    def batch_norm(self, x: Any, is_test: bool) -> Any:
        scale, bias = self.affine(0)
        variance, mean = self.affine(0) if is_test else (None, None)
        return functional.batch_norm(x, mean, variance, scale, bias, training=not is_test)

    def permute(self, x: Any, *axes: int) -> Any:
        return x.permute(axes)

    def cast(self, x: Any, dtype: Any) -> Any:
        return x.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)


def call_on(
    network: Network, device: str, compile: Callable[[Any], Any] = lambda x: x
) -> Callable[[], Any]:
    """A trained network keeps float32 weights, and runs under autocast."""
    narrow = network.precision and getattr(torch, network.precision)

    def placed(array: Any) -> Any:
        x = as_tensor(array).to(device)
        x = x.to(narrow) if narrow and x.is_floating_point() and not network.is_trained else x
        is_image = x.ndim == 4 and network.precision
        return x.contiguous(memory_format=torch.channels_last) if is_image else x

    weights = [torch.nn.Parameter(placed(x), network.is_trained) for x in network.weights()]
    inputs, function = list(map(placed, network.arrays())), network.function
    forward = compile(lambda *inputs: function(TorchLayers(weights), *inputs))

    def step() -> Any:
        with torch.autocast(device, narrow, enabled=bool(narrow)):
            loss = forward(*inputs)
        grads = torch.autograd.grad(loss, weights)
        with torch.no_grad():
            torch._foreach_add_(weights, grads, alpha=-LEARNING_RATE)
        return loss.detach()

    return step if network.is_trained else lambda: forward(*inputs)
