"""ATen, the operators of torch's graphs. The entries import no torch, so a Model unpickles alone.

`decompositions` says what torch must break up first, and `reader` turns FX nodes into ours.
"""

from . import (  # noqa: F401
    attention,
    bags,
    creation,
    elementwise,
    encoder,
    experts,
    indexing,
    layers,
    movement,
    numbers,
    ranking,
    reductions,
    scans,
    strided,
    windows,
)
