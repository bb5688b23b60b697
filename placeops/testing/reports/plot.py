"""The error along a model, as an inline SVG with a logarithmic scale."""

import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape

from .model_verdict import CallError, ModelVerdict, error_text

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 750, 320, 62, 14, 46, 40
_MOST_TICKS, _MOST_DECADES = 10, 24
_DEVICE, _SOUND, _FAILED, _MISCOMPILED = "#1769e0", "#8a8a8a", "#b3261e", "#b86e00"

STYLE = """svg { width: 100%; height: auto; font-size: 12px; fill: #444 }
svg polyline { fill: none; stroke-linejoin: round; stroke-linecap: round }
svg .call { fill: transparent }
svg .call:hover { fill: #1769e022 }
"""


class _Axes:
    def __init__(self, along: Sequence[CallError]) -> None:
        errors = [x for each in along for x in (each.error, each.sound_error) if x and x > 0]
        self.top = math.floor(math.log10(max(errors, default=1e-7))) + 1
        self.has_nan = any(None in (each.error, each.sound_error) for each in along)
        self.top += self.has_nan  # a line of its own, above every number
        lowest = math.floor(math.log10(min(errors, default=1e-8)))
        self.bottom = max(min(lowest, self.top - 2), self.top - _MOST_DECADES)
        self.pitch = (_WIDTH - _LEFT - _RIGHT) / len(along)

    def x(self, number: float) -> float:
        return round(_LEFT + (number + 0.5) * self.pitch, 1)

    def y(self, error: float | None) -> float:
        """What is not finite lies on the top edge, and what is exact on the bottom one."""
        power = self.top if error is None else math.log10(error) if error > 0 else self.bottom
        return self.y_of_power(max(power, self.bottom))

    def y_of_power(self, power: float) -> float:
        share = (self.top - power) / (self.top - self.bottom)
        return round(_TOP + share * (_HEIGHT - _TOP - _BOTTOM), 1)


def _grid(axes: _Axes, count: int) -> Iterator[str]:
    for power in range(axes.top, axes.bottom - 1, -math.ceil((axes.top - axes.bottom) / 10)):
        y = axes.y_of_power(power)
        yield f'<path d="M{_LEFT} {y}H{_WIDTH - _RIGHT}" stroke="#e4e4e4"/>'
        label = "NaN, ∞" if axes.has_nan and power == axes.top else f"1e{power}"
        yield f'<text x="{_LEFT - 6}" y="{y + 4}" text-anchor="end">{label}</text>'
    steps = (k * 10**power for power in range(9) for k in (1, 2, 5))
    base = _HEIGHT - _BOTTOM
    for number in range(0, count, next(x for x in steps if count <= _MOST_TICKS * x)):
        yield f'<path d="M{axes.x(number)} {base}v4" stroke="#888"/>'
        yield f'<text x="{axes.x(number)}" y="{base + 17}" text-anchor="middle">{number}</text>'
    yield f'<text x="{(_LEFT + _WIDTH) / 2}" y="{_HEIGHT - 4}" text-anchor="middle">call</text>'
    middle = (_TOP + base) / 2
    yield f'<text transform="translate(12 {middle}) rotate(-90)" text-anchor="middle">error</text>'


def _line(axes: _Axes, errors: Sequence[float | None], color: str, width: float) -> str:
    points = [f"{axes.x(k)},{axes.y(x)}" for k, x in enumerate(errors)]
    path = " ".join(points + points[-1:])  # so that a single call shows as a dot
    return f'<polyline points="{path}" stroke="{color}" stroke-width="{width}"/>'


def _legend(entries: Mapping[str, str]) -> Iterator[str]:
    x = _LEFT
    for label, color in entries.items():
        if color == _FAILED:
            yield f'<circle cx="{x + 12}" cy="10" r="4" fill="{color}"/>'
        else:
            yield f'<path d="M{x} 10h16" stroke="{color}" stroke-width="3"/>'
        yield f'<text x="{x + 21}" y="14">{label}</text>'
        x += 40 + 7 * len(label)


def plot(verdict: ModelVerdict, failing: Sequence[int]) -> str:
    """`failing` has the numbers of the calls that failed, the worst first."""
    if not (along := verdict.along):
        return ""
    axes, failing = _Axes(along), [k for k in failing if k < len(along)]
    legend = {"this device, op by op": _DEVICE, "a sound device": _SOUND}
    parts = [*_grid(axes, len(along))]
    parts.append(_line(axes, [each.sound_error for each in along], _SOUND, 3))
    parts.append(_line(axes, [each.error for each in along], _DEVICE, 1.5))
    labelled = failing[:1]
    for k in [k for k, each in enumerate(along) if each.node == verdict.miscompiled][:1]:
        legend["wrong once compiled"], labelled = _MISCOMPILED, labelled or [k]
        style = f'stroke="{_MISCOMPILED}" stroke-width="2"'
        parts.append(f'<path d="M{axes.x(k)} {_TOP}V{_HEIGHT - _BOTTOM}" {style}/>')
    for k in failing:
        legend["failing call"] = _FAILED
        centre = f'cx="{axes.x(k)}" cy="{axes.y(along[k].error)}"'
        parts.append(f'<circle class="failing" {centre} r="4" fill="{_FAILED}"/>')
    for k in labelled:
        x, anchor = axes.x(k), "start" if k < len(along) / 2 else "end"
        label = escape(f"call-{k}: {along[k].op}"[:50])
        parts.append(f'<path d="M{x} {_TOP - 4}V{axes.y(along[k].error) - 5}" stroke="#444"/>')
        parts.append(f'<text x="{x}" y="{_TOP - 9}" text-anchor="{anchor}">{label}</text>')
    for k, each in enumerate(along):
        errors = f"error {error_text(each.error)}; sound {error_text(each.sound_error)}"
        title = escape(f"call-{k}: {each.op}, in {each.node}\n{errors}")
        box = f'x="{axes.x(k - 0.5)}" y="{_TOP}" width="{axes.pitch:.2f}"'
        height = _HEIGHT - _TOP - _BOTTOM
        parts.append(f'<rect class="call" {box} height="{height}"><title>{title}</title></rect>')
    start = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Error along the model">'
    return "\n".join([start, *_legend(legend), *parts, "</svg>"])
