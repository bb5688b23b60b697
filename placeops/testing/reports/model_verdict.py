"""What a whole model's outputs lost on a place. An error is None where it is not finite."""

import math
from dataclasses import dataclass, field
from typing import Any

from placeops.models.graph import text

HEADERS = "output", "on", "error", "cosine", "a sound device's error", "its cosine", "limit", ""


def _finite(x: float | None) -> float | None:
    return None if x is None or not math.isfinite(x) else float(x)


def error_text(error: float | None) -> str:
    return "not finite" if error is None else f"{error:.1e}" if error else "0"


@dataclass
class OutputError:
    """One output against float64, at its worst in a group of the model's calls."""

    output: str
    calls: str
    """ "first call", "later calls" or "second shape"."""
    error: float | None
    """‖output - exact‖ / ‖exact‖; or for integers, the share of elements that differ."""
    cosine: float | None
    sound_error: float | None
    sound_cosine: float | None
    limit: float | None
    passed: bool

    def __post_init__(self) -> None:
        for name in ("error", "cosine", "sound_error", "sound_cosine", "limit"):
            setattr(self, name, _finite(getattr(self, name)))

    def cells(self) -> list[str]:
        own, sound = ("" if x is None else f"{x:.8f}" for x in (self.cosine, self.sound_cosine))
        errors = error_text(self.error), own, error_text(self.sound_error), sound
        ending = error_text(self.limit), "ok" if self.passed else "FAILED"
        return [text(self.output), str(self.calls), *errors, *ending]


@dataclass
class CallError:
    """The error in a call's first output, when the model runs op by op."""

    op: str
    node: str
    error: float | None
    sound_error: float | None

    def __post_init__(self) -> None:
        self.error, self.sound_error = _finite(self.error), _finite(self.sound_error)


@dataclass
class ModelVerdict:
    shapes: str = ""
    second_shapes: str = ""
    outputs: list[OutputError] = field(default_factory=list)
    along: list[CallError] = field(default_factory=list)
    """An entry for each of the cases call-0, call-1 and so on."""
    miscompiled: str = ""
    """The node at which a fault of `compile_program` first shows."""

    @classmethod
    def from_json(cls, *, outputs: list[Any], along: list[Any], **fields: Any) -> "ModelVerdict":
        rows, calls = [OutputError(**x) for x in outputs], [CallError(**x) for x in along]
        return cls(outputs=rows, along=calls, **fields)

    def title(self) -> str:
        second = f"; second shape {self.second_shapes}" if self.second_shapes else ""
        return f"The whole model against float64, at {self.shapes or 'no input'}{second}"

    def rows(self, most: int) -> list[list[str]]:
        """The cells under HEADERS. If there are too many rows, the worst are kept."""

        def badness(row: OutputError) -> tuple[bool, float]:
            return not row.passed, math.inf if row.error is None else row.error

        kept = {id(each) for each in sorted(self.outputs, key=badness, reverse=True)[:most]}
        rows = [each.cells() for each in self.outputs if id(each) in kept]
        if rest := len(self.outputs) - len(rows):
            rows.append([f"and {rest} more", *[""] * (len(HEADERS) - 1)])
        return rows

    def lines(self, most: int) -> list[str]:
        """The title and the table, as plain text."""
        table = [list(HEADERS), *self.rows(most)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
        return [f"{self.title()}:", *(f"  {line}" for line in lines)] if self.outputs else []
