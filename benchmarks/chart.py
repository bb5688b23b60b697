"""The benchmark's rows as an SVG chart, on a logarithmic scale."""

import math
import statistics
from collections.abc import Sequence
from html import escape
from pathlib import Path

from .workloads import Row

_WIDTH, _ROW_HEIGHT, _TOP = 760, 22, 56
_TICKS = (0.25, 0.5, 1, 2, 4, 8, 16, 32)


def _x(ratio: float) -> float:
    return round(220 + 70 * math.log2(min(max(ratio, 0.22), 45) / _TICKS[0]), 1)


def save_chart(results: Sequence[tuple[Row, list[float]]], path: str) -> None:
    height = _TOP + _ROW_HEIGHT * len(results) + 10
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" '
        'font-family="sans-serif" font-size="12">',
        f'<rect width="{_WIDTH}" height="{height}" fill="white"/>',
        '<text x="10" y="18">The fastest peer\'s time over ours. '
        "Bar: geometric mean. Dots: shapes. Red mark: target.</text>",
    ]
    for tick in _TICKS:
        colour = "#555" if tick == 1 else "#ddd"
        parts.append(f'<path d="M{_x(tick)} {_TOP - 8}V{height - 6}" stroke="{colour}"/>')
        parts.append(f'<text x="{_x(tick)}" y="{_TOP - 14}" text-anchor="middle">{tick}</text>')
    for number, (row, ratios) in enumerate(results):
        y, mean = _TOP + _ROW_HEIGHT * number + 8, statistics.geometric_mean(ratios)
        parts.append(f'<text x="10" y="{y + 4}">{escape(row.name)}</text>')
        parts.append(f'<path d="M{_x(1)} {y}H{_x(mean)}" stroke="#8ab4e8" stroke-width="14"/>')
        parts.append(f'<path d="M{_x(row.target)} {y - 9}v18" stroke="#c62828" stroke-width="2"/>')
        parts += [f'<circle cx="{_x(ratio)}" cy="{y}" r="2.5" fill="#123"/>' for ratio in ratios]
    Path(path).write_text("\n".join([*parts, "</svg>\n"]), encoding="utf-8")
