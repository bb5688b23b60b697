"""Each op written once in primitives, for any device that has them.

What a composite calls may shrink in a later release but never grow, or a device would lose an op.
"""

from placeops.kernels.discovery import kernels_in
from placeops.registry import register_composite

_MOVING = ("embedding", "nearest_interp", "pad")
"""These only move values. A lookup must not widen the whole table of a 16-bit model."""


def register_composites() -> None:
    for op, path in kernels_in(__name__):
        if op.name != "eigvalsh":  # a device brings its own eigensolver
            register_composite(op, widen=op.name not in _MOVING)(path)
