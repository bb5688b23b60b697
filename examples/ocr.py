"""Reads the text in a picture with PP-OCR on any place, and draws a box around each line.

    python examples/ocr.py page.jpg boxes.png --detector det.onnx --recognizer rec.onnx --place npu

A model is an .onnx, .pdmodel or .json file, or OWNER/REPOSITORY/FILE on Hugging Face. It needs
pillow. The networks run on the place, and the geometry on the host.
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from placeops import Model, PlaceopsError, load, to_numpy

# PP-OCR's own settings. The detector marks only the core of a line, which UNCLIP grows back.
TEXT_PIXEL, TEXT_BOX, UNCLIP, LEGIBLE = 0.3, 0.5, 1.6, 0.5
LINE_HEIGHT, CLASSIFIER_WIDTH, LEAST_WIDTH = 48, 192, 320
SURE = 0.95  # below this confidence, a line is also read the other way up


class Line(NamedTuple):
    text: str
    confidence: float
    corners: Any
    """As x + iy, clockwise from the top left of the text."""


def model_file(name: str) -> Path:
    if Path(name).exists() or name.startswith(("/", ".")) or name.count("/") < 2:
        return Path(name)
    from huggingface_hub import hf_hub_download

    owner, repository, file = name.split("/", 2)
    if file.endswith((".pdmodel", ".json")):  # Paddle's weights are beside the program
        hf_hub_download(f"{owner}/{repository}", Path(file).with_suffix(".pdiparams").as_posix())
    return Path(hf_hub_download(f"{owner}/{repository}", file))


def characters_of(recognizer: Path, listing: Path | None) -> list[str]:
    """The recognizer's classes: CTC's blank, its dictionary, and a space."""
    text = listing.read_text("utf-8-sig") if listing else ""
    if not listing and recognizer.suffix == ".onnx":
        import onnx

        metadata = onnx.load(recognizer, load_external_data=False).metadata_props
        text = next((x.value for x in metadata if x.key == "character"), "")
    if not text:
        raise ValueError("the recognizer needs its dictionary: give it with --characters.")
    return ["", *text.removesuffix("\n").split("\n"), " "]


def open_picture(path: Path) -> Image.Image:
    """Upright and in RGB. What is transparent gets a colour that contrasts with the rest."""
    with Image.open(path) as file:
        picture = ImageOps.exif_transpose(file)
    if picture.mode.startswith(("I", "F")):  # `convert` would clip these at 255
        values = np.asarray(picture, np.float32)
        picture = Image.fromarray((values - values.min()) * (255 / (np.ptp(values) or 1)))
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    picture = picture.convert("RGBA")
    shades = picture.convert("L").histogram(picture.getchannel("A"))
    paper = "black" if sum(shades[128:]) > sum(shades[:128]) else "white"
    return Image.alpha_composite(Image.new("RGBA", picture.size, paper), picture).convert("RGB")


def regions(mask: Any) -> Iterator[Any]:
    """Each connected region, as the (row, start, end) of its runs of pixels. By union-find."""
    rows, edges = np.nonzero(np.diff(mask, axis=1, prepend=False, append=False))
    runs = np.stack([rows[::2], edges[::2], edges[1::2]], 1)
    parent = list(range(len(runs)))

    def root(k: int) -> int:
        while parent[k] != k:
            parent[k] = parent[parent[k]]
            k = parent[k]
        return k

    stride = mask.shape[1] + 2
    starts, ends = (runs[:, 0] * stride + runs[:, k] for k in (1, 2))
    above = np.searchsorted(ends, starts - stride), np.searchsorted(starts, ends - stride, "right")
    for k, (first, last) in enumerate(zip(*above, strict=True)):
        for other in range(first, last):
            parent[root(other)] = root(k)
    labels = np.array([root(k) for k in range(len(runs))])
    return (runs[labels == label] for label in np.unique(labels))


def box_around(runs: Any) -> Any:
    """The corners of the least rectangle around a region, grown to the whole line."""
    points = (runs[:, 1:] + 1j * (runs[:, :1] + 0.5)).ravel()
    directions = np.exp(1j * np.radians(np.arange(-45, 45, 0.25)))
    turned = points / directions[:, None]
    widths, heights = np.ptp(turned.real, axis=1), np.ptp(turned.imag, axis=1) + 1
    k = np.argmin(widths * heights)
    width, height = widths[k], heights[k]
    centre = complex(turned[k].real.min() + width / 2, turned[k].imag.min() + (height - 1) / 2)
    margin = UNCLIP * width * height / (2 * (width + height))
    x, y = width / 2 + margin, 1j * (height / 2 + margin)
    corners = (centre + np.array([-x - y, x - y, x + y, -x + y])) * directions[k]
    return np.roll(corners, -1) if abs(y) >= 1.5 * x else corners  # a tall box reads downward


def cut_out(picture: Image.Image, corners: Any) -> Image.Image:
    width, height = (max(round(abs(corners[k] - corners[0])), 1) for k in (1, 3))
    quad = [part for z in corners[[0, 3, 2, 1]] for part in (z.real, z.imag)]
    line = picture.transform((width, height), Image.Transform.QUAD, quad, Image.Resampling.BICUBIC)
    return line.resize((max(round(width * LINE_HEIGHT / height), 1), LINE_HEIGHT))


def in_reading_order(lines: list[Line]) -> list[Line]:
    """Row by row, in the direction that most of the text has."""
    edges = np.array([x.corners[1] - x.corners[0] for x in lines])
    alike = (edges[abs(np.angle(edges / edge)) < 0.1].sum() for edge in edges)
    angle = np.angle(max(alike, key=abs, default=1))
    boxes = [x.corners * np.exp(-1j * angle) for x in lines]
    keys, row = {}, -np.inf
    for k in np.argsort([box.mean().imag for box in boxes]):
        if (centre := boxes[k].mean()).imag - row > abs(boxes[k][3] - boxes[k][0]) / 2:
            row = centre.imag
        keys[k] = row, centre.real
    return [lines[k] for k in sorted(keys, key=keys.__getitem__)]


class Reader(NamedTuple):
    place: str
    detector: Model
    classifier: Model | None
    recognizer: Model
    characters: Sequence[str]

    def run(self, model: Model, picture: Image.Image, width: int = 0) -> Any:
        """The networks take BGR from -1 to 1, padded on the right with 0."""
        x = np.asarray(picture, np.float32)[..., ::-1].transpose(2, 0, 1) / 127.5 - 1
        x = np.pad(x[None], [(0, 0), (0, 0), (0, 0), (0, max(width - picture.width, 0))])
        return to_numpy(model.run([x], place=self.place)[model.outputs[0]])[0]

    def boxes(self, picture: Image.Image, side: int) -> Iterator[Any]:
        scale = min(side / max(picture.size), 1)
        width, height = (32 * max(round(n * scale / 32), 1) for n in picture.size)
        scores = self.run(self.detector, picture.resize((width, height)))
        if scores.shape != (1, height, width):
            raise ValueError("the detector does not give a score for each pixel.")
        for runs in regions(scores[0] > TEXT_PIXEL):
            inside = np.concatenate([scores[0, row, start:end] for row, start, end in runs])
            if len(runs) >= 3 and inside.mean() > TEXT_BOX:
                box = box_around(runs)
                yield box.real * picture.width / width + 1j * box.imag * picture.height / height

    def is_upside_down(self, line: Image.Image) -> bool:
        if self.classifier is None:
            return False
        line = line.resize((min(line.width, CLASSIFIER_WIDTH), LINE_HEIGHT))
        scores = self.run(self.classifier, line, CLASSIFIER_WIDTH)
        if scores.shape != (2,):
            raise ValueError("the classifier does not give two scores.")
        return bool(scores[1] > scores[0])

    def recognize(self, line: Image.Image, corners: Any) -> Line:
        scores = self.run(self.recognizer, line, LEAST_WIDTH)
        if scores.shape[1:] != (len(self.characters),):
            raise ValueError(
                f"the recognizer gives scores of shape {scores.shape}, "
                f"where the dictionary makes {len(self.characters)} classes."
            )
        best = scores.argmax(1)
        kept = (best != 0) & (np.diff(best, prepend=0) != 0)  # CTC drops blanks and repeats
        text = "".join(self.characters[k] for k in best[kept]).strip()
        return Line(text, float(scores.max(1)[kept].mean()) if text else 0, corners)

    def line(self, picture: Image.Image, corners: Any) -> Line:
        line = cut_out(picture, corners)
        ways = [(line, corners), (line.rotate(180), np.roll(corners, 2))]
        likely, other = ways[::-1] if self.is_upside_down(line) else ways
        if (first := self.recognize(*likely)).confidence > SURE:
            return first
        return max(first, self.recognize(*other), key=lambda x: x.confidence)

    def read(self, picture: Image.Image, side: int) -> list[Line]:
        lines = [self.line(picture, corners) for corners in self.boxes(picture, side)]
        return in_reading_order([x for x in lines if x.confidence > LEGIBLE])


def draw(picture: Image.Image, lines: Sequence[Line]) -> None:
    pen, width = ImageDraw.Draw(picture), max(2, max(picture.size) // 500)
    for line in lines:
        outline = [(z.real, z.imag) for z in line.corners[[0, 1, 2, 3, 0]]]
        pen.line(outline, "red", width, "curve")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("picture", type=Path)
    add("output", type=Path, help="the picture with its boxes, such as boxes.png")
    add("--detector", required=True)
    add("--recognizer", required=True)
    add("--classifier", help="says which way up to read a line first")
    add("--characters", help="the recognizer's dictionary, one to a line, if its file has none")
    add("--side", type=int, default=1280, help="the longest side that the detector sees")
    add("--place", default="cpu")
    options = parser.parse_args(argv)
    if options.side < 32:
        parser.error("--side must be at least 32")
    if Image.registered_extensions().get(options.output.suffix.lower()) not in Image.SAVE:
        parser.error(f"{options.output} is not a picture's name, such as boxes.png")
    if not options.output.parent.is_dir():
        parser.error(f"there is no folder {options.output.parent}")
    try:
        picture = open_picture(options.picture)
        if options.output.exists() and options.output.samefile(options.picture):
            parser.error("the output would overwrite the picture")
        detector, classifier, recognizer, listing = (
            model_file(name) if name else None
            for name in (
                options.detector,
                options.classifier,
                options.recognizer,
                options.characters,
            )
        )
        models = load(detector), classifier and load(classifier), load(recognizer)
        reader = Reader(options.place, *models, characters_of(recognizer, listing))
        lines = reader.read(picture, options.side)
        print("\n".join(f"{x.confidence:.2f}  {x.text}" for x in lines) or "No text was found.")
        draw(picture, lines)
        picture.save(options.output)
    except (OSError, ValueError, PlaceopsError, Image.DecompressionBombError) as error:
        parser.exit(2, f"Cannot read {options.picture} on {options.place}: {error}\n")


if __name__ == "__main__":
    main()
