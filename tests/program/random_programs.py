"""Seeded functions of two [batch, length, 4] tensors, whose steps compute with the sizes."""

import math
import random

import numpy as np

from placeops import run_op

WIDTH = 4
_rng = np.random.default_rng(0)
MATRIX, TABLE = (_rng.standard_normal((n, WIDTH), np.float32) / 2 for n in (WIDTH, 8))
FILTERS = _rng.standard_normal((WIDTH, WIDTH, 1, 3), np.float32) / 3


def attention(x, y, k):
    scores = x @ y.mT * 0.5
    if k % 2:
        seen = run_op("tril", scores.full(1, scores.shape[1:]), diagonal=y.shape[1] - x.shape[1])
        scores = scores.where(seen == 1, -math.inf if x.shape[1] <= y.shape[1] else -9)
    return run_op("softmax", scores) @ y


def convolution(x, y, k):
    images = x.transpose(0, 2, 1)[:, :, None]
    images = run_op("conv2d", images, FILTERS, strides=[1, 1 + k % 2], paddings=[0, 1])
    return run_op("relu", images + 0.5)[:, :, 0].transpose(0, 2, 1)


def pooled(x, y, k):
    images = x.transpose(0, 2, 1)[:, :, None]
    attrs = {"kernel_size": [1, 2], "strides": [1, 2], "ceil_mode": bool(k % 2)}
    return run_op("pool2d", images, pooling_type="avg", **attrs)[:, :, 0].transpose(0, 2, 1)


def heads(x, y, k):
    batch, length, _ = x.shape
    split = x.reshape(batch, length, 2, 2).transpose(0, 2, 1, 3)
    return (split * 2).transpose(0, 2, 1, 3).reshape(batch, length, WIDTH)


def positions(x, y, k):
    return x + x.arange(y.shape[1], y.shape[1] + x.shape[1]).sin()[:, None]


STEPS = [
    *(attention, convolution, pooled, heads, positions),
    lambda x, y, k: x + y,
    lambda x, y, k: x * y.mean(1, keepdims=True).where(y.sum(1, keepdims=True) != 0, 1),
    lambda x, y, k: x + y.sum((0, 1)),
    lambda x, y, k: run_op("gelu", x @ MATRIX + TABLE[0]),
    lambda x, y, k: x * run_op("sigmoid", x),
    lambda x, y, k: run_op("layer_norm", x + x.tanh(), begin_norm_axis=2, epsilon=0.1).y,
    lambda x, y, k: run_op("concat", [x, y], axis=k % 2),
    lambda x, y, k: run_op("cumsum", x, axis=1),
    lambda x, y, k: run_op("tile", x, repeat_times=[1, 2, 1]),
    lambda x, y, k: run_op("pad", x, paddings=[0, 0, k, x.shape[1] % 3, 0, 0]),
    lambda x, y, k: run_op("split", x, num_or_sections=[x.shape[1] // 2, -1], axis=1)[k % 2],
    lambda x, y, k: x[:, k - 2 :: 1 + k % 3],
    lambda x, y, k: x[:, : y.shape[1] - k],
    lambda x, y, k: x[:, y.shape[1] :: -1 - k % 2],
    lambda x, y, k: x[:, k - 2][:, None],
    lambda x, y, k: x.transpose(1, 0, 2),
    lambda x, y, k: x.reshape(1, -1, WIDTH),
    lambda x, y, k: x.reshape(x.shape[1], x.shape[0], WIDTH),
    lambda x, y, k: x[:, :1].broadcast_to((x.shape[0], y.shape[1], WIDTH)),
    lambda x, y, k: x + x.constant(TABLE)[: x.shape[1]],
    lambda x, y, k: x / (x.shape[1] + 1) - y.shape[0],
    lambda x, y, k: x * 2 if x.shape[1] > k + 1 else x - 1,
    lambda x, y, k: x * 2 if x.shape[k % 2] == y.shape[1] else x - 1,
    lambda x, y, k: x * (x.shape[1] + 1) ** -0.5 if k == 0 else x,
    lambda x, y, k: x + np.ones((x.shape[1], 1), "f") if k == 0 else x,
]


def random_function(seed):
    def function(x, y):
        rng, values = random.Random(seed), [x, y]
        for _ in range(rng.randint(2, 6)):
            other = rng.choice([values[-1], rng.choice(values)])
            values.append(rng.choice(STEPS)(values[-1], other, rng.randrange(5)))
        return values[-1], rng.choice(values)

    return function


def random_arguments(seed, count):
    """Sizes of 0 and 1, sizes that are equal by accident, and shapes that come again."""
    rng, values = random.Random(seed), np.random.default_rng(seed)
    for _ in range(count):
        batch, length = rng.choice([0, 1, 2, 2, 3, 3, 4]), rng.choice([0, 1, *range(2, 11), 4, 4])
        other = rng.choice([batch] * 5 + [1, 2]), rng.choice([length, length, rng.randrange(9)])
        yield [values.standard_normal((*x, WIDTH), np.float32) for x in [(batch, length), other]]
