"""Networks with random weights, written once for placeops and for torch.

A machine with a GPU may have no network to fetch a published model from.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import placeops
from placeops import run_op
from placeops.registry import Shape, as_dtype

from .fusion import row_formula

LEARNING_RATE = 0.01
_VOCABULARY, _CLASSES = 30_522, 1000


class Layers:
    """Ours. Each layer takes its weights from `weights`, in turn, or makes them if that is None."""

    def __init__(self, weights: Iterator[Any] | None, dtype: str = "float32") -> None:
        self._weights, self._dtype, self.made = weights, as_dtype(dtype), list[Any]()

    def weight(self, *shape: int, mean: float = 0) -> Any:
        if self._weights is not None:
            return next(self._weights)
        spread = 1 / math.sqrt(math.prod(shape[1:])) if shape[1:] else 0.1
        noise = np.random.default_rng(len(self.made)).standard_normal(shape, np.float32)
        self.made.append((mean + spread * noise).astype(self._dtype))
        return self.made[-1]

    def affine(self, size: int) -> tuple[Any, Any]:
        return self.weight(size, mean=1), self.weight(size)

    def call(self, op: str, *inputs: Any, **attrs: Any) -> Any:
        result = run_op(op, *inputs, **attrs)
        return result[op == "cross_entropy_with_softmax"] if isinstance(result, tuple) else result

    def conv(self, x: Any, filters: int, size: int, stride: int = 1, has_bias: bool = True) -> Any:
        filter = self.weight(filters, x.shape[1], size, size)
        window = {"strides": (stride,) * 2, "paddings": (size // 2,) * 2, "groups": 1}
        out = self.call("conv2d", x, filter, **window)
        return out + self.weight(filters).reshape(-1, 1, 1) if has_bias else out

    def linear(self, x: Any, size: int) -> Any:
        weight, bias = self.weight(size, x.shape[-1]), self.weight(size)
        return run_op("matmul", x, weight, transpose_y=True) + bias

    def batch_norm(self, x: Any, is_test: bool) -> Any:
        channels = x.shape[1]
        scale, bias = self.affine(channels)
        if is_test:
            variance, mean = self.affine(channels)
        else:  # the running statistics are not kept
            mean = variance = np.ones(channels, np.float32)
        return self.call("batch_norm", x, mean, variance, scale, bias, is_test=is_test)

    def permute(self, x: Any, *axes: int) -> Any:
        return x.transpose(*axes)

    def cast(self, x: Any, dtype: Any) -> Any:
        return x.astype(dtype)


def _resnet(layers: Layers, x: Any, depths: Shape, is_wide: bool, is_test: bool) -> Any:
    def unit(x: Any, filters: int, size: int, stride: int = 1) -> Any:
        return layers.batch_norm(layers.conv(x, filters, size, stride, has_bias=False), is_test)

    def relu(x: Any) -> Any:
        return layers.call("relu", x)

    window = {"kernel_size": (3, 3), "strides": (2, 2), "paddings": (1, 1)}
    x = layers.call("pool2d", relu(unit(x, 64, 7, 2)), pooling_type="max", **window)
    for stage, depth in enumerate(depths):
        for block in range(depth):
            width, stride = 64 << stage, 2 if stage and not block else 1
            if is_wide:
                y = unit(relu(unit(relu(unit(x, width, 1)), width, 3, stride)), 4 * width, 1)
            else:
                y = unit(relu(unit(x, width, 3, stride)), width, 3)
            x = relu(y + (x if x.shape == y.shape else unit(x, y.shape[1], 1, stride)))
    x = layers.call("pool2d", x, pooling_type="avg", kernel_size=(1, 1), adaptive=True)
    return layers.linear(x.reshape(x.shape[0], -1), _CLASSES)


def resnet50(layers: Layers, x: Any) -> Any:
    return _resnet(layers, x, (3, 4, 6, 3), is_wide=True, is_test=True)


def resnet18_loss(layers: Layers, x: Any, labels: Any) -> Any:
    logits = _resnet(layers, x, (2, 2, 2, 2), is_wide=False, is_test=False)
    return layers.call("cross_entropy_with_softmax", logits, labels).mean()


def _attention(layers: Layers, x: Any, heads: int) -> Any:
    size = x.shape[-1]
    inputs = [layers.linear(x, size).reshape(*x.shape[:2], heads, -1) for _ in range(3)]
    out = layers.call("scaled_dot_product_attention", *inputs, is_causal=False)
    return layers.linear(out.reshape(x.shape), size)


def minilm(layers: Layers, ids: Any) -> Any:
    """The layers and sizes of all-MiniLM-L6-v2."""

    def norm(x: Any) -> Any:
        return layers.call("layer_norm", x, *layers.affine(384), begin_norm_axis=2)

    words = layers.call("embedding", ids, layers.weight(_VOCABULARY, 384))
    x = norm(words + layers.weight(ids.shape[1], 384))
    for _ in range(6):
        x = norm(x + _attention(layers, x, 12))
        x = norm(x + layers.linear(layers.call("gelu", layers.linear(x, 1536)), 384))
    return x


def unet(layers: Layers, x: Any, time: Any) -> Any:
    """The layers and sizes of ddpm-cifar10-32, given the embedding of its time step."""

    def norm(x: Any) -> Any:
        return layers.call("group_norm", x, *layers.affine(x.shape[1]), groups=32)

    def block(x: Any, width: int, attends: bool) -> Any:
        y = layers.conv(layers.call("silu", norm(x)), width, 3)
        y = y + layers.linear(layers.call("silu", time), width).reshape(-1, width, 1, 1)
        y = layers.conv(layers.call("silu", norm(y)), width, 3)
        x = y + (x if x.shape == y.shape else layers.conv(x, width, 1))
        if not attends:
            return x
        tokens = layers.permute(norm(x).reshape(*x.shape[:2], -1), 0, 2, 1)
        return x + layers.permute(_attention(layers, tokens, 1), 0, 2, 1).reshape(x.shape)

    widths, skips = (128, 256, 256, 256), [x := layers.conv(x, 128, 3)]
    for level, width in enumerate(widths):
        skips += [x := block(x, width, level == 1) for _ in range(2)]
        if level < 3:
            skips.append(x := layers.conv(x, width, 3, 2))
    x = block(block(x, 256, True), 256, False)
    for level, width in reversed(list(enumerate(widths))):
        for _ in range(3):
            x = block(layers.call("concat", [x, skips.pop()], axis=1), width, level == 1)
        if level:
            x = layers.conv(
                layers.call("nearest_interp", x, scale=2, align_corners=False), width, 3
            )
    return layers.conv(layers.call("silu", norm(x)), 3, 3)


FORMULAS: dict[str, Callable[..., Any]] = {
    "row formula": lambda layers, x: row_formula(x, layers.weight(x.shape[-1]), layers.cast),
    "log_softmax": lambda layers, x: layers.call("log_softmax", x, axis=-1),
    "batch_norm": lambda layers, x: layers.batch_norm(x, is_test=True),
}


@dataclass(frozen=True)
class Network:
    """A workload that placeops captures."""

    label: str
    function: Callable[..., Any]
    inputs: tuple[tuple[Shape, str], ...]
    """The shape and dtype of each. Integers are below the number of classes."""
    precision: str | None = None
    is_trained: bool = False
    """If so the function gives a loss, and a call is a step of gradient descent on it."""

    def traffic(self) -> int:
        """Twice the inputs' bytes, which is the floor of a formula."""
        return 2 * sum(math.prod(shape) * as_dtype(x).itemsize for shape, x in self.inputs)

    def arrays(self) -> list[Any]:
        rng = np.random.default_rng(0)
        return [
            rng.integers(_CLASSES, size=shape)
            if dtype == "int64"
            else np.resize(
                rng.standard_normal(min(math.prod(shape), 2**21 + 1)).astype(as_dtype(dtype)), shape
            )
            for shape, dtype in self.inputs
        ]

    def stand_ins(self) -> list[Any]:
        """Arrays to trace it with, which take no memory."""
        return [np.broadcast_to(np.zeros((), as_dtype(x)), shape) for shape, x in self.inputs]

    def weights(self) -> list[Any]:
        dtype, made = self.inputs[0][1].replace("int64", "float32"), []

        def record(*inputs: Any) -> Any:
            out = self.function(layers := Layers(None, dtype), *inputs)
            made[:] = layers.made
            return out

        placeops.capture(record).program(*self.stand_ins())
        return made

    def captured(self, weights: list[Any], place: str | None = None) -> Any:
        """If it is trained, this takes the weights first, and gives the loss and the new ones."""

        def forward(weights: list[Any], *inputs: Any) -> Any:
            return self.function(Layers(iter(weights)), *inputs)

        def step(weights: list[Any], *inputs: Any) -> Any:
            loss, grads = placeops.value_and_grad(forward)(weights, *inputs)
            return loss, [x - LEARNING_RATE * g for x, g in zip(weights, grads, strict=True)]

        function = step if self.is_trained else lambda *inputs: forward(weights, *inputs)
        return placeops.capture(function, place=place, precision=self.precision)

    def call_on(self, place: str) -> Callable[[], Any]:
        """Each call gives the output, or the loss."""
        weights, inputs = self.weights(), [placeops.to_place(x, place) for x in self.arrays()]
        function = self.captured(weights)
        if not self.is_trained:
            return lambda: function(*inputs)
        state = [placeops.to_place(x, place) for x in weights]

        def step() -> Any:
            loss, state[:] = function(state, *inputs)
            return loss

        return step
