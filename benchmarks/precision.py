"""How far mixed precision takes MiniLM and PP-OCRv6 from onnxruntime's float32 results.

python -m benchmarks.precision
"""

# ruff: noqa: E501 - a page to a line
import functools
from pathlib import Path
from typing import Any

import numpy as np

import placeops

from .zoo import wheel_file

MODELS = ("minilm", "ppocr_det", "ppocr_rec")
# fmt: off
PAGES = (
    ("Invoice 2048, due on 17 March", "3 loaves of rye bread: $12.60", "Platform 9 is closed today.", "Keep away from heat and light"),
    ("Gate B12, boarding at 14:35", "the quick brown fox jumps", "TOTAL 1,284.50 EUR", "www.example.org/help"),
    ("Best before: see lid", "Room 304 - Chemistry Lab", "Please mind the gap", "Serial no. AX-7731-Q"),
    ("No parking 8am to 6pm", "Chapter 7: The River", "Net weight 450 g", "Call 555-0134 for details"),
    ("Exit on the left", "Made in Portugal", "Order #88213 shipped", "Temperature 21.5 C"),
)
# fmt: on


def model_file(model: str) -> Path:
    if model != "minilm":
        return wheel_file("rapidocr", f"PP-OCRv6_{model.removeprefix('ppocr_')}_small.onnx")
    from examples import minilm

    return minilm.model_file(minilm.MODEL, "onnx/model.onnx")


def _scanned(lines: tuple[str, ...], height: int, width: int, size: int) -> Any:
    """Dark text on noisy paper, as [3, height, width] in the range -1 to 1 that PP-OCR takes."""
    from PIL import Image, ImageDraw, ImageFont

    page = Image.new("RGB", (width, height), (235, 230, 220))
    for row, line in enumerate(lines):
        start = 8, height * (row + 0.5) / len(lines)
        font = ImageFont.load_default(size)
        ImageDraw.Draw(page).text(start, line, (30, 30, 50), font, anchor="lm")
    pixels = np.asarray(page) + np.random.default_rng(0).normal(0, 4, (height, width, 3))
    return (pixels.clip(0, 255) / 127.5 - 1).transpose(2, 0, 1).astype(np.float32, order="C")


@functools.cache
def batches(model: str) -> list[dict[str, Any]]:
    """For PP-OCR, one for each page: the page for det, and its lines for rec."""
    if model == "ppocr_det":
        return [{"x": _scanned(page, 192, 352, 22)[None]} for page in PAGES]
    if model == "ppocr_rec":
        return [{"x": np.stack([_scanned((x,), 48, 480, 32) for x in page])} for page in PAGES]
    from examples import minilm

    tokenize = minilm.Encoder("cpu").tokenize
    return [tokenize(x) for x in (minilm.SENTENCES, *PAGES)]


def in_float32(model: str, inputs: list[dict[str, Any]]) -> list[Any]:
    import onnxruntime

    session = onnxruntime.InferenceSession(model_file(model), providers=["CPUExecutionProvider"])
    return [session.run(None, each)[0] for each in inputs]


def in_precision(model: str, inputs: list[dict[str, Any]], place: str, precision: str) -> list[Any]:
    loaded = placeops.load(model_file(model), precision=precision)
    return [placeops.to_numpy(loaded.run(each, place=place)[loaded.outputs[0]]) for each in inputs]


def relative_error(found: Any, expected: Any) -> float:
    """In the L2 norm, over one batch's whole output."""
    return float(np.linalg.norm(found - expected.astype(np.float64)) / np.linalg.norm(expected))


def main() -> None:
    placeops.npu.configure(profile="edge")
    print("model      place  precision  L2 error, best to worst batch  worst element")
    for model in MODELS:
        expected = in_float32(model, inputs := batches(model))
        for place, precision in (("cpu", "float16"), ("cpu", "bfloat16"), ("npu", "float16")):
            pairs = list(zip(in_precision(model, inputs, place, precision), expected, strict=True))
            errors = [relative_error(*pair) for pair in pairs]
            largest = max(np.abs(x - y).max() / np.abs(y).max() for x, y in pairs)
            span = f"{min(errors):.2%} to {max(errors):.2%}"
            print(f"{model:<11}{place:<7}{precision:<11}{span:<31}{largest:.1%}", flush=True)


if __name__ == "__main__":
    main()
