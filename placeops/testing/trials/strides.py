"""The layouts in memory that an input is tried in."""

from placeops.registry import Shape

CONTIGUOUS, MISALIGNED = "contiguous", "misaligned"
STRIDED = ("stepped", "transposed", "padded")
"""Every second element; the axes in reverse order; and rows with a gap between them."""


def strides_for(layout: str, shape: Shape, itemsize: int, order: Shape = ()) -> tuple[Shape, int]:
    """The strides, and the bytes that they span if every gap is counted.

    `order` lists the axes from the outermost in memory to the innermost; by default, row-major.
    """
    order = order or tuple(range(len(shape)))
    strides, step = [0] * len(shape), itemsize * (2 if layout == "stepped" else 1)
    for depth, axis in enumerate(order if layout == "transposed" else order[::-1]):
        strides[axis] = step
        step *= shape[axis] + (3 if layout == "padded" and not depth else 0)
    return tuple(strides), step
