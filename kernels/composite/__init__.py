"""Each op written once in primitives, for any device that has them.

What a composite needs may shrink in a later release but never grow, or a device would lose an op.
"""

import importlib

from placeops.kernels.discovery import kernels_in
from placeops.registry import register_composite


def register_composites() -> None:
    for op, path in kernels_in(__name__):
        module = importlib.import_module(path.partition(":")[0])
        if kernel := getattr(module, op.name, None):  # eigvalsh has only its gradient
            for dtype in op.dtypes:
                register_composite(op.name, dtypes=[dtype], needs=kernel.needs(dtype))(kernel)
