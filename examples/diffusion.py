"""Samples pictures from the UNet of google/ddpm-cifar10-32 on any place.

    python examples/exports.py ddpm unet.onnx
    python examples/diffusion.py unet.onnx picture.png --place npu

It needs onnx and pillow. Noise goes to the place, and the finished pictures come back.
"""

import argparse
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from placeops import Model, PlaceopsError, capture, load, to_numpy

SIGNAL = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000))
"""The share of a picture's variance that is left after each step of the model's noise."""


def ddim_step(x: Any, noise: Any, signal: Any, next_signal: Any) -> Any:
    """Estimate the clean picture, and give it the next step's smaller share of the same noise."""
    clean = ((x - (1 - signal).sqrt() * noise) / signal.sqrt()).maximum(-1).minimum(1)
    noise = (x - signal.sqrt() * clean) / (1 - signal).sqrt()
    return next_signal.sqrt() * clean + (1 - next_signal).sqrt() * noise


def sample(model: Model, x: Any, steps: int, place: str) -> Any:
    """From noise, [pictures, 3, 32, 32], to values in [-1, 1]."""
    times, step = np.arange(steps)[::-1] * (len(SIGNAL) // steps), capture(ddim_step, place=place)
    signals = np.append(SIGNAL[times], 1).astype(np.float32)
    for k, time in enumerate(times):
        noise = model.run({"sample": x, "step": [time]}, place=place)["noise"]
        x = step(x, noise, signals[k], signals[k + 1])
    return to_numpy(x)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help="the file from exports.py")
    parser.add_argument("picture", help="the file to write")
    parser.add_argument("--place", default="cpu")
    parser.add_argument("--count", type=int, default=4)
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    if not (1 <= options.steps <= len(SIGNAL) and options.count > 0):
        parser.error(f"--steps must be from 1 to {len(SIGNAL)}, and --count above 0")
    try:
        rng = np.random.default_rng(options.seed)
        noise = rng.standard_normal((options.count, 3, 32, 32), np.float32)
        pictures = sample(load(options.model), noise, options.steps, options.place)
        row = np.hstack(list(pictures.transpose(0, 2, 3, 1)))
        image = Image.fromarray(np.rint((row + 1) * 127.5).astype(np.uint8))
        image.resize((4 * image.width, 4 * image.height)).save(options.picture)
    except (OSError, ValueError, PlaceopsError) as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
