"""Trains a small network with group_norm on any place. No gradient is written by hand.

python examples/train.py --place npu
"""

import argparse
from collections.abc import Iterator
from typing import Any

import numpy as np

from placeops import Tensor, capture, run_op, to_numpy, to_place, value_and_grad

WIDTH, GROUPS, CLASSES, POINTS = 32, 4, 3, 192


def spirals() -> tuple[Any, Any]:
    """Points on three arms, and each one's arm as a row of 0 and 1."""
    rng = np.random.default_rng(0)
    arm, radius = np.arange(POINTS) % CLASSES, rng.uniform(0.2, 1, POINTS)
    angle = 2 * np.pi * arm / CLASSES + 4 * radius + rng.normal(0, 0.1, POINTS)
    points = radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], 1)
    return np.float32(points), np.eye(CLASSES, dtype=np.float32)[arm]


def initial_parameters() -> dict[str, Any]:
    rng = np.random.default_rng(1)
    shapes = {"w1": (2, WIDTH), "b1": (1, WIDTH), "w2": (WIDTH, WIDTH), "w3": (WIDTH, CLASSES)}
    values = {name: rng.normal(0, shape[0] ** -0.5, shape) for name, shape in shapes.items()}
    values |= {"scale": np.ones(WIDTH), "bias": np.zeros(WIDTH)}
    return {name: np.float32(value) for name, value in values.items()}


def loss(p: dict[str, Tensor], points: Tensor, targets: Tensor) -> Tensor:
    hidden = run_op("silu", points @ p["w1"] + p["b1"]) @ p["w2"]
    hidden = run_op("group_norm", hidden, p["scale"], p["bias"], groups=GROUPS).y
    error: Tensor = run_op("softmax", run_op("gelu", hidden) @ p["w3"]) - targets
    return (error**2).sum(1).mean()


@capture
def step(p: dict[str, Tensor], points: Tensor, targets: Tensor, rate: Tensor) -> Any:
    value, gradients = value_and_grad(loss)(p, points, targets)
    return value, {name: p[name] - rate * gradients[name] for name in p}


def rate_at(number: int) -> float:
    return 0.5 * 0.99**number


def train(place: str, steps: int) -> Iterator[float]:
    """The loss before each step."""
    parameters = {name: to_place(x, place) for name, x in initial_parameters().items()}
    data = [to_place(each, place) for each in spirals()]
    for number in range(steps):
        # As an array, a rate that changes is no part of the signature, so nothing is traced again.
        rate = to_place(np.float32(rate_at(number)), place)
        value, parameters = step(parameters, *data, rate)
        yield float(to_numpy(value))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--place", default="cpu")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    for number, value in enumerate(train(options.place, options.steps)):
        if number % 20 == 0 or number == options.steps - 1:
            print(f"step {number:4}  loss {value:.5f}")


if __name__ == "__main__":
    main()
