"""The error that a kernel declares, beyond the rounding of its arithmetic."""

import math
from dataclasses import dataclass, fields
from numbers import Real

from .errors import brief, listed, require

PRECISIONS = {"tf32": 2.0**-10, "float16": 2.0**-10, "bfloat16": 2.0**-7}
"""The machine epsilon of each format that a kernel may round its operands to."""


@dataclass(frozen=True, kw_only=True)
class Tolerance:
    """`register_kernel` documents the fields. It prints as the keywords that were given."""

    rtol: float | None = None
    atol: float | None = None
    precision: str | None = None
    rounds_intermediates: bool = False

    def __post_init__(self) -> None:
        for name, value in {"rtol": self.rtol, "atol": self.atol}.items():
            is_number = isinstance(value, Real) and not isinstance(value, bool)
            require(
                value is None or (is_number and 0 <= value < math.inf),
                f"{name} must be a finite number >= 0, got {brief(value)}.",
            )
        require(
            self.precision in (None, *PRECISIONS),
            f"precision must be one of {listed(PRECISIONS)}, got {brief(self.precision)}.",
        )

    @property
    def is_lossy(self) -> bool:
        """Does it allow more than no declaration does? rtol=0 allows less."""
        return bool(self.rtol or self.atol or self.precision or self.rounds_intermediates)

    def __str__(self) -> str:
        values = ((each.name, getattr(self, each.name)) for each in fields(self))
        return ", ".join(
            f"{name}={value:g}" if name.endswith("tol") else f"{name}={value!r}"
            for name, value in values
            if value is not None and value is not False
        )
