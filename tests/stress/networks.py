"""Networks of any depth on tiny tensors. Each is `network(weights, x)`, and also runs eagerly."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from placeops import run_op

WIDTH = 8


class Network(NamedTuple):
    forward: Callable
    input_shape: tuple
    weight_shapes: tuple
    """Of one block."""
    ops_per_block: int

    def arguments(self, blocks, seed=0):
        rng = np.random.default_rng(seed)
        weights = [
            [rng.uniform(0.01, 0.1, shape).astype(np.float32) for shape in self.weight_shapes]
            for _ in range(blocks)
        ]
        return weights, rng.standard_normal(self.input_shape, np.float32)


def chain(weights, x):
    for scale, shift in weights:
        x = x + run_op("tanh", x * scale + shift)
    return x


def resnet(weights, x):
    def conv_bn(x, filters, scale, bias):
        x = run_op("conv2d", x, filters, paddings=[1, 1])
        mean, variance = np.zeros(WIDTH, np.float32), np.ones(WIDTH, np.float32)
        return run_op("batch_norm", x, mean, variance, scale, bias, is_test=True)[0]

    for block in weights:
        x = run_op("relu", x + conv_bn(run_op("relu", conv_bn(x, *block[:3])), *block[3:]))
    return x


def transformer(weights, x):
    def heads(x):
        return x.reshape(1, -1, 2, WIDTH // 2).transpose(0, 2, 1, 3)

    for scale, bias, query, key, value, up, down in weights:
        y = run_op("layer_norm", x, scale, bias, begin_norm_axis=2)[0]
        scores = heads(y @ query) @ heads(y @ key).transpose(0, 1, 3, 2) * 0.5
        x = x + (run_op("softmax", scores) @ heads(y @ value)).transpose(0, 2, 1, 3).reshape(
            x.shape
        )
        x = x + run_op("gelu", x @ up + bias) @ down
    return x


def recurrent(weights, x):
    """Every step reads the first weight and the input, and one concat reads every step."""
    state, states = x, []
    for _, bias in weights:
        state = run_op("tanh", state @ weights[0][0] + x * bias)
        states.append(state)
    return run_op("concat", states)


_VECTOR, _MATRIX = (WIDTH,), (WIDTH, WIDTH)
NETWORKS = {
    "chain": Network(chain, (2, WIDTH), (_VECTOR,) * 2, 4),
    "resnet": Network(resnet, (1, WIDTH, 3, 3), ((*_MATRIX, 3, 3), _VECTOR, _VECTOR) * 2, 7),
    "transformer": Network(transformer, (1, 3, WIDTH), (_VECTOR,) * 2 + (_MATRIX,) * 5, 23),
    "recurrent": Network(recurrent, (2, WIDTH), (_MATRIX, _VECTOR), 4),
}


def _mean_square(forward, weights, x):
    return (forward(weights, x) ** 2).mean()


def loss_of(forward):
    return functools.partial(_mean_square, forward)  # which pickles, unlike a closure
