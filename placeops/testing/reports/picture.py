"""An error map as HTML: a PNG with one pixel for each cell, which the browser stretches."""

import base64
import math
import struct
import zlib
from typing import Any

from .error_map import COLUMNS, LEVELS, ROWS

_COLORS = "e3efe6 fdc04e fb9332 f1602b d62f27 a80f35 740b4b 3a0a45 1769e0".split()  # noqa: SIM905
_LABELS = ["within the limit", *(f"≤10{x}" for x in ["", *"²³⁴⁵⁶"]), "more", "NaN or inf"]
_MAX_RANK = 64

STYLE = """figure { margin: .6em 0; font-size: 12px; color: #555 }
.plot { display: grid; grid-template-columns: auto minmax(0, 1fr); gap: 3px 6px; max-width: 44em }
.map { background-size: 100% 100%; image-rendering: pixelated; outline: 1px solid #bbb }
.x, .y { display: flex; justify-content: space-between; gap: 0 1em }
.x { grid-column: 2 }
.y { flex-direction: column; text-align: right }
figcaption { display: flex; flex-wrap: wrap; gap: 0 .9em; margin-top: .3em }
figcaption i { display: inline-block; width: .9em; height: .9em; margin-right: .3em }
""" + "".join(f".level{k} {{ background: #{color} }}\n" for k, color in enumerate(_COLORS))


def _is_list(value: Any, kind: type, most: int) -> bool:
    return isinstance(value, list) and len(value) <= most and all(type(x) is kind for x in value)


def _png(rows: list[str]) -> str:
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", len(rows[0]), len(rows), 8, 3, 0, 0, 0),
        b"PLTE": bytes.fromhex("".join(_COLORS)),
        b"IDAT": zlib.compress(b"".join(bytes([0, *map(LEVELS.index, row)]) for row in rows)),
        b"IEND": b"",
    }
    data = b"\x89PNG\r\n\x1a\n" + b"".join(
        len(body).to_bytes(4) + kind + body + zlib.crc32(kind + body).to_bytes(4)
        for kind, body in chunks.items()
    )
    return base64.b64encode(data).decode()


def _axes(shape: Any) -> tuple[str, str]:
    """The labels beside and below the map."""
    if not (_is_list(shape, int, _MAX_RANK) and shape and all(0 < x < 2**63 for x in shape)):
        return "", ""
    *leading, last = shape
    below = f"<span>0</span><span>axis {len(leading)} of {shape}</span><span>{last - 1}</span>"
    if not leading:
        return "", below
    name = "axis 0" if len(leading) == 1 else f"axes 0–{len(leading) - 1}"
    return f"<span>0</span><span>{name}</span><span>{math.prod(leading) - 1}</span>", below


def figure(rows: Any, shape: Any) -> str:
    """The map with its axes and legend. Both may be from a file; a malformed one is left out."""
    if not (_is_list(rows, str, ROWS) and rows and 0 < len(rows[0]) <= COLUMNS):
        return ""
    present = set("".join(rows))
    if present - set(LEVELS) or len(set(map(len, rows))) > 1:
        return ""
    beside, below = _axes(shape)
    height = min(max(24, 14 * len(rows)), 192)
    legend = "".join(
        f'<span><i class="level{k}"></i>{_LABELS[k]}</span>'
        for k, level in enumerate(LEVELS)
        if level in present
    )
    return (
        f'<figure><div class="plot"><div class="y">{beside}</div>'
        '<div class="map" role="img" aria-label="Where the output is wrong" style="'
        f'min-height: {height}px; background-image: url(data:image/png;base64,{_png(rows)})"></div>'
        f'<div class="x">{below}</div></div>'
        f"<figcaption><span>Worst error / limit:</span>{legend}</figcaption></figure>"
    )
