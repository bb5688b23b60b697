"""Writes convnet.json, convnet.pdiparams and convnet.npz beside this file. Needs Paddle 3."""

from pathlib import Path

import numpy as np
import paddle
from paddle import nn


def main() -> None:
    paddle.seed(0)
    rng = np.random.default_rng(0)
    norm = nn.BatchNorm2D(4)
    # At their initial 0 and 1, these four could be exchanged or dropped unnoticed.
    for parameter in (norm.weight, norm.bias, norm._mean, norm._variance):
        parameter.set_value(rng.uniform(0.5, 1.5, 4).astype("float32"))
    conv = nn.Conv2D(3, 4, 3, padding=1)
    net = nn.Sequential(conv, norm, nn.ReLU(), nn.MaxPool2D(2), nn.Flatten(), nn.Linear(64, 5))
    net.eval()
    stem = Path(__file__).with_name("convnet")
    paddle.jit.save(net, str(stem), [paddle.static.InputSpec([None, 3, 8, 8], "float32", "x")])
    stem.with_suffix(".pdiparams.info").unlink(missing_ok=True)
    x = rng.standard_normal((2, 3, 8, 8)).astype("float32")
    np.savez(stem, x=x, y=net(paddle.to_tensor(x)).numpy())


if __name__ == "__main__":
    main()
