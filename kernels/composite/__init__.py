"""Each op written once in primitives, for any device that has them.

Two modules are not composites. `array_primitives` computes the primitives themselves in NumPy, with
`erf` as its helper. They are here because several back ends use them, and none may import another.
"""

from placeops.kernels.discovery import kernels_in
from placeops.registry import register_composite

_NOT_WIDENED = ("embedding", "nearest_interp", "pad")
"""Ops that only copy values: a lookup must not copy a whole 16-bit table."""


def register_composites() -> None:
    for op, path in kernels_in(__name__):
        if op.name != "eigvalsh":  # a device brings its own eigensolver
            register_composite(op, widen=op.name not in _NOT_WIDENED)(path)
